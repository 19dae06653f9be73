"""Reads the headers of a quantized Hugging Face folder: which modules are quantized, and how.

There are three containers: Model Optimizer's, compressed-tensors, and `quant_method: fp8`. Their
header is config.json's quantization_config. Model Optimizer also writes hf_quant_config.json.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate
from typing import Any, Literal

from pydantic import Field, PositiveInt

from llmconv.errors import InputError
from llmconv.files.documents import Json, parse_as
from llmconv.schemes import FP8, INT4, INT8, NVFP4, Format
from llmconv.trtllm.config import Quantization, Section
from llmconv.validate.stored.decoded import Method

SIDE_FILE = "hf_quant_config.json"
MODELOPT, COMPRESSED_TENSORS, PLAIN_FP8 = "modelopt", "compressed-tensors", "fp8"
USE_A_SERVER = "start a server on the folder, and validate that with --url"
RESCALES = (
    "AWQ and SmoothQuant rescale norms and neighbouring matrices, which then cannot be compared "
    "with the reference's"
)
_FP8_BY_ROW = replace(FP8, scale_per="row")
_FP8_IN_BLOCKS, _FP8_IN_GROUPS = Format("fp", 8, "block", 128), Format("fp", 8, "group", 128)


@dataclass(frozen=True)
class Form:
    """How one linear layer is quantized and stored."""

    container: str
    weights: Format
    inputs: Format | None = None
    has_input_scale: bool = False  # if not, the kernel computes the inputs' scales
    is_packed: bool = False  # integers share 32-bit words
    has_zero_points: bool = False


@dataclass(frozen=True)
class Module:
    """A module, with all that a header may call it."""

    names: tuple[str, ...]  # in the files, and in transformers
    classes: tuple[str, ...] = ("Linear",)


@dataclass(frozen=True)
class Header:
    name: str  # of the algorithm or the container
    # Each rule is a pattern for a module's name or class, and its form. The first match counts.
    rules: Sequence[tuple[re.Pattern[str], Form | None]]
    kv_cache: Format | None = None
    method: Method | None = None

    def form_of(self, module: Module) -> Form | None:
        """Return how a loader expects the module to be stored. None means in floats."""
        called = (*module.names, *module.classes)
        return next((form for rule, form in self.rules if any(map(rule.match, called))), None)


def unreadable(where: str, form: str, cause: str = "") -> InputError:
    return InputError(
        f"{where} has {form}, which validate cannot read",
        cause=cause
        or "it reads FP8, INT8, INT4 and NVFP4, as Model Optimizer, compressed-tensors or "
        "`quant_method: fp8` stores them",
        fix=USE_A_SERVER,
    )


def read_inline(stated: Json, where: str, group_size: int = 128) -> Header:
    """Read a quantization_config. Model Optimizer's leaves `group_size` to its other file."""
    method = stated.get("quant_method") or (MODELOPT if "quant_algo" in stated else None)
    if method == COMPRESSED_TENSORS:
        return _compressed_tensors(parse_as(_Groups, stated, where), where)
    if method == PLAIN_FP8:
        return _plain_fp8(parse_as(_PlainFP8, stated, where), where)
    if method == MODELOPT:
        return _modelopt_inline(parse_as(_Groups, stated, where), where, group_size)
    raise unreadable(where, f"quant_method {method!s:.40}")


def read_side_file(stated: object, where: str) -> Header:
    settings = parse_as(Quantization, stated, where)
    form = _modelopt_form(settings, where)
    return _modelopt(settings, form, where)


def _patterns(
    entries: Sequence[str], as_regex: Callable[[str], str], form: Form | None, where: str
) -> list[tuple[re.Pattern[str], Form | None]]:
    try:
        return [(re.compile(as_regex(entry)), form) for entry in entries]
    except re.error as error:
        raise InputError(
            f"{where} names modules by a pattern that is not valid",
            found=f"{error.pattern!r:.80}: {error.msg}",
            fix="correct it, or fetch it again",
        ) from error


def _all_linears_but(
    ignored: list[str] | None, as_regex: Callable[[str], str], form: Form | None, where: str
) -> list[tuple[re.Pattern[str], Form | None]]:
    rules = _patterns(["lm_head"] if ignored is None else ignored, as_regex, None, where)
    return [*rules, (re.compile(r"Linear\Z"), form)]


class _Numbers(Section):
    """compressed-tensors' description of a number format, with its defaults."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[PositiveInt] | None = None
    dynamic: bool | Literal["local"] = False
    actorder: bool | str = False
    observer: str = "minmax"

    def __str__(self) -> str:
        number = f"{'FP' if self.type == 'float' else self.type.upper()}{self.num_bits}"
        size = self.block_structure or self.group_size
        scales = f"scales by {self.strategy or 'tensor'}{f' of {size}' if size else ''}"
        zero_points = "" if self.symmetric else " and zero points"
        return f"{number} with {'dynamic ' if self.dynamic else ''}{scales}{zero_points}"

    @property
    def format(self) -> Format | None:
        """None for a format that has no decoder."""
        size, block = self.group_size or 0, self.block_structure or []
        strategy = self.strategy or ("group" if size > 0 else "channel" if size else "tensor")
        if (self.type, self.num_bits) == ("float", 4):
            return NVFP4 if size == NVFP4.group_size and self.strategy != "group" else None
        known = {("float", 8): FP8, ("int", 8): INT8, ("int", 4): INT4}
        number = known.get((self.type, self.num_bits))
        if number is None or strategy == "tensor":
            return number
        if strategy in ("channel", "token"):
            return replace(number, scale_per="row")
        # FP8 in groups of 32 is MXFP8, whose scales are powers of two.
        if strategy == "group" and size > 0 and not (number.is_float and size == 32):
            return replace(number, scale_per="group", group_size=size)
        if strategy == "block" and len(block) == 2 and block[0] == block[1]:
            return replace(number, scale_per="block", group_size=block[0])
        return None


class _Group(Section):
    targets: list[str] = Field(default_factory=list)
    format: str | None = None
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: Any = None


class _Groups(Section):
    """The header of compressed-tensors. Model Optimizer's inline header borrows its keys."""

    config_groups: dict[str, _Group] = Field(default_factory=dict)
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: _Numbers | str | None = None
    quant_algo: str | None = None


_PACKED = "pack-quantized"
_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized")
_EXTRAS = {"sparsity_config": "sparse weights", "transform_config": "rotated weights"}


def _compressed_tensors(stated: _Groups, where: str) -> Header:
    for key, form in _EXTRAS.items():
        if stated.other(key):
            raise unreadable(where, f"{form} (a {key})")

    def as_regex(entry: str) -> str:
        return entry.removeprefix("re:") if entry.startswith("re:") else re.escape(entry) + r"\Z"

    groups = list(stated.config_groups.values())
    forms = [_group_form(group, group.format or stated.format, where) for group in groups]
    targets = {t: form for group, form in zip(groups, forms, strict=True) for t in group.targets}
    rules = _patterns(stated.ignore or [], as_regex, None, where)
    # A full name wins over a pattern, and a pattern over a class.
    for target in sorted(targets, key=lambda t: (t[:1].isupper(), t.startswith("re:"), t)):
        rules += _patterns([target], as_regex, targets[target], where)
    weights = [group.weights for group in groups if group.weights]
    method: Method | None = None
    if any(each.actorder for each in weights):
        method = "gptq"
    elif any("minmax" not in each.observer for each in weights):
        method = "bounded"
    return Header(COMPRESSED_TENSORS, rules, _cache_format(stated.kv_cache_scheme, where), method)


def _group_form(group: _Group, storage: str | None, where: str) -> Form:
    weights, inputs = group.weights, group.input_activations
    if weights is None or group.output_activations:
        raise unreadable(where, "quantized attention or outputs")
    if weights.actorder in (True, "group", "dynamic"):
        raise unreadable(where, "groups of reordered columns (actorder: group)")
    codes = weights.format
    if codes is None or weights.dynamic or (codes.is_float and not weights.symmetric):
        raise unreadable(where, f"weights in {weights}")
    known = [f"nvfp4-{_PACKED}"] if codes == NVFP4 else [*_UNPACKED, _PACKED]
    if storage not in known or (storage == _PACKED and codes.is_float):
        raise unreadable(where, f"{codes.name.upper()} weights in the format {storage!s:.40}")
    form = Form(COMPRESSED_TENSORS, codes, None, False, storage == _PACKED, not weights.symmetric)
    if inputs is None:
        return form
    rounded, is_static = inputs.format, inputs.dynamic is not True
    is_known = rounded and rounded.name != INT4.name and rounded.scale_per != "block"
    if not (rounded and is_known and inputs.symmetric) or is_static > rounded.has_tensor_scale:
        raise unreadable(where, f"activations in {inputs}")
    return replace(form, inputs=rounded, has_input_scale=is_static)


def _cache_format(stated: _Numbers | str | None, where: str) -> Format | None:
    if stated is None:
        return None
    is_static = isinstance(stated, _Numbers) and stated.format == FP8 and not stated.dynamic
    if not is_static and stated != "FP8":
        raise unreadable(where, f"a KV cache in {stated!s:.80}")
    return FP8


# By quant_algo. vLLM and TensorRT-LLM round the inputs of FP8 blocks, whatever that name says.
_MODELOPT_FORMS = {
    "FP8": Form(MODELOPT, FP8, FP8, has_input_scale=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Form(MODELOPT, _FP8_BY_ROW, _FP8_BY_ROW),
    "FP8_PB_WO": Form(MODELOPT, _FP8_IN_BLOCKS, _FP8_IN_GROUPS),
    "NVFP4": Form(MODELOPT, NVFP4, NVFP4, has_input_scale=True),
    "W4A16_NVFP4": Form(MODELOPT, NVFP4),
    "W4A16_AWQ": Form(MODELOPT, replace(INT4, scale_per="group")),
    "W8A16": Form(MODELOPT, replace(INT8, scale_per="row")),
    "W8A8_SQ_PER_CHANNEL": Form(MODELOPT, replace(INT8, scale_per="row"), INT8, True),
}


def _modelopt_form(settings: Quantization, where: str) -> Form | None:
    if settings.quant_algo is None:
        return None
    form = _MODELOPT_FORMS.get(settings.quant_algo.upper())
    if form is None or settings.has_zero_point:
        with_zeros = " with zero points" if settings.has_zero_point else ""
        raise unreadable(where, f"quant_algo {settings.quant_algo:.40}{with_zeros}")
    if form.weights.scale_per != "group":
        return form
    size = settings.group_size if "group_size" in settings.model_fields_set else None
    size = form.weights.group_size or 128 if size is None else size
    if size < 1 or form.weights.group_size not in (None, size):
        raise unreadable(where, f"{settings.quant_algo} in groups of {size}")
    return replace(form, weights=replace(form.weights, group_size=size))


def _modelopt(settings: Quantization, form: Form | None, where: str) -> Header:
    def as_regex(entry: str) -> str:  # a shell pattern, for a module or for one that holds it
        return f"{translate(entry)}|{translate(f'{entry}.*')}"

    rules = _all_linears_but(settings.exclude_modules, as_regex, form, where)
    cache = _cache_format(settings.kv_cache_quant_algo, where)
    return Header(settings.quant_algo or MODELOPT, rules, cache)


def _modelopt_inline(stated: _Groups, where: str, group_size: int) -> Header:
    cache = _cache_format(stated.kv_cache_scheme, where)
    keys: Json = {"quant_algo": stated.quant_algo, "exclude_modules": stated.ignore}
    keys |= {"group_size": group_size} if stated.quant_algo == "W4A16_AWQ" else {}
    keys |= {"kv_cache_quant_algo": "FP8"} if cache else {}
    settings = parse_as(Quantization, keys | (stated.model_extra or {}), where)
    form = _modelopt_form(settings, where)
    for group in stated.config_groups.values():
        if form and group.input_activations is None:  # vLLM then leaves the inputs in floats
            form = replace(form, inputs=None, has_input_scale=False)
        if not (form and _describes(group, form)):
            raise InputError(
                f"the config_groups in {where} do not describe {stated.quant_algo!s:.40}",
                fix="correct it, or quantize the model again",
            )
    return _modelopt(settings, form, where)


def _describes(group: _Group, form: Form) -> bool:
    """Model Optimizer's groups state the number types, but not always what shares a scale."""
    for numbers, own in ((group.weights, form.weights), (group.input_activations, form.inputs)):
        stated = numbers and numbers.format
        if numbers and not (stated and own and stated.name == own.name):
            return False
    is_dynamic = group.input_activations and group.input_activations.dynamic is True
    return not (is_dynamic and form.has_input_scale)


class _PlainFP8(Section):
    activation_scheme: Literal["static", "dynamic"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def _plain_fp8(stated: _PlainFP8, where: str) -> Header:
    for key, usual in {"fmt": "e4m3", "scale_fmt": "float", "expert_dtype": "fp8"}.items():
        if stated.other(key) not in (None, usual):
            raise unreadable(where, f"FP8 with {key} {stated.other(key)!s:.40}")
    is_static, block = stated.activation_scheme == "static", stated.weight_block_size
    form = Form(PLAIN_FP8, FP8, FP8 if is_static else _FP8_BY_ROW, is_static)
    if block and (is_static or block[0] != block[1]):
        scales = f"{stated.activation_scheme} input scales"
        raise unreadable(where, f"FP8 in blocks of {list(block)} with {scales}")
    if block:
        form = Form(
            PLAIN_FP8, Format("fp", 8, "block", block[0]), Format("fp", 8, "group", block[0])
        )

    def as_regex(entry: str) -> str:  # the start of a name, up to a dot, or the end of one
        return rf"(?:{entry})(?:(?<=\.)|(?=\.|\Z))|.*{re.escape(entry)}\Z"

    ignored = stated.modules_to_not_convert or stated.ignored_layers or None
    return Header(PLAIN_FP8, _all_linears_but(ignored, as_regex, form, where))
