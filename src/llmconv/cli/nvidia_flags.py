"""Translate the quantization flags of NVIDIA's convert_checkpoint.py and quantize.py."""

import re
from collections.abc import Sequence
from itertools import combinations

from llmconv.errors import InputError
from llmconv.schemes import CHECKPOINT_SCHEMES, FOLDER_SCHEMES

_SWITCHES = {
    "--use-weight-only": ("--quantize", "int8"),
    "--use-fp8": ("--quantize", "fp8"),
    "--use-nvfp4": ("--quantize", "nvfp4"),
    "--fp8-kv-cache": ("--kv-cache-dtype", "fp8"),
}
_RENAMED = {
    "--qformat": "--quantize",
    "--weight-only-precision": "--quantize",
    "--awq-block-size": "--group-size",
}
_FORMATS = {
    "fp8": "fp8",
    "full_prec": "",
    "int4_awq": "int4",
    "int8": "int8",
    "int8_wo": "int8",
    "nvfp4": "nvfp4",
}
_NOT_WRITTEN = re.compile(
    r"-sq|--(disable-weight-only-quant-plugin|smoothquant|per-channel|per-token|int8-kv-cache|"
    r"(\w+-)?quant-ckpt-path|use-(fp8-rowwise|qserve|meta-fp8-rowwise-recipe|int4-awq))"
)
_CALIBRATION = re.compile(r"--calib-[\w-]+")


def in_our_spelling(arguments: Sequence[str]) -> list[str]:
    """Replace NVIDIA's flags with ours. Refuse an unsupported scheme, and suggest the nearest."""
    kept, words = [], list(arguments)
    chosen: dict[str, tuple[str, str]] = {}  # for each flag that was given, our flag and its value
    while words:
        word = words.pop(0)
        spelled, equals, value = word.partition("=")
        flag = spelled.replace("_", "-")
        if flag in _RENAMED or flag in ("--quantize", "--kv-cache-dtype", "--group-size"):
            if not equals and not words:
                raise InputError(f"{spelled} needs a value", fix="llmconv convert --help")
            value = value if equals else words.pop(0)
            chosen[flag] = _RENAMED.get(flag, flag), _our_value(flag, value, f"{spelled} {value}")
        elif flag in _SWITCHES:
            chosen[flag] = _SWITCHES[flag]
        elif _NOT_WRITTEN.fullmatch(flag):
            raise _not_written(spelled)
        elif _CALIBRATION.fullmatch(flag):
            raise InputError(
                f"{spelled} is for NVIDIA's calibration, which fetches a data set",
                fix="leave it out, and put samples in a file for --calibration",
            )
        elif flag != "--per-group":  # int4 always has groups
            kept.append(word)
    if "--weight-only-precision" in chosen:  # NVIDIA reads this only with --use_weight_only
        precision = chosen.pop("--weight-only-precision")
        if "--use-weight-only" in chosen:
            chosen["--use-weight-only"] = precision
    if ("--quantize", "int4") not in chosen.values():  # quantize.py ignores it for other schemes
        chosen.pop("--awq-block-size", None)
    for (first, one), (second, other) in combinations(chosen.items(), 2):
        if one[0] == other[0] and one != other:
            raise InputError(f"{first} and {second} ask for different things", fix="keep one")
    return kept + [word for pair in chosen.values() if pair[1] for word in pair]


def _our_value(flag: str, value: str, asked: str) -> str:
    if flag == "--kv-cache-dtype" and value == "int8":
        raise _not_written(f"an {value} KV cache")
    is_our_scheme = flag == "--quantize" and value in CHECKPOINT_SCHEMES
    if _RENAMED.get(flag, flag) != "--quantize" or is_our_scheme:
        return value
    if value in FOLDER_SCHEMES and value not in CHECKPOINT_SCHEMES:
        raise InputError(
            f"llmconv writes {value} only into a Hugging Face folder, not into a checkpoint",
            fix=f"run `llmconv merge --quantize {value}`, and serve that folder; "
            "for an engine, the nearest is --quantize fp8",
        )
    if value not in _FORMATS:
        raise _not_written(asked, value)
    return _FORMATS[value]


def _not_written(asked: str, scheme: str = "") -> InputError:
    scheme = (scheme or asked).lower()
    if "kv" in scheme:
        nearest = "--kv-cache-dtype fp8"
    elif "fp4" in scheme:
        nearest = "--quantize nvfp4, which needs a Blackwell GPU"
    elif re.search("4|gptq|awq|qserve|ckpt", scheme):
        nearest = "--quantize int4, which rounds the float model's weights in groups, with GPTQ"
    elif re.search("fp8|sq|smooth|per.|w8a8", scheme):
        nearest = "--quantize fp8, which rounds activations too; or on an Ampere GPU, int8"
    else:
        nearest = "--quantize int8"
    return InputError(
        f"llmconv does not write the scheme that {asked} asks for", fix=f"the nearest is {nearest}"
    )
