"""A Hugging Face model folder as it was saved: its config and its weight files.

Both the converter and the reference for validation start from this. Each interprets it separately.
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.files.kinds import ADAPTER_WEIGHTS, MODEL_WEIGHTS, is_trainer_checkpoint
from llmconv.hf.block_fp8 import is_block_fp8
from llmconv.hf.config import read_config
from llmconv.hf.quantization import find_quantization
from llmconv.hf.side_files import check_beside_model, refuse_differing_copies
from llmconv.text import command, listing
from llmconv.weights.files import WeightFiles, find_entry, leaves_folder

_WRAPPED = re.compile(r"\.(base_layer|lora_[ABE]|lora_embedding_A|ia3_l|modules_to_save)\b")
BNB_REPOSITORY = re.compile(r"(.+?)(-unsloth)?-bnb-[48]bit", re.I)
_TORCHTUNE_FILES = {"adapter_model.pt", "adapter_0.pt", "original_repo_id.json", "recipe_state.pt"}
# By quant_method: the config class that can dequantize it, and the library that has that class.
_DEQUANTIZERS = {
    "mxfp4": ("Mxfp4Config", "transformers"),
    "fp8": ("FineGrainedFP8Config", "transformers 5"),
}
_DEQUANTIZED = "base-bf16"
_QUANTIZED_SUFFIX = re.compile(r"[-_](bnb|unsloth|gptq|awq|fp8|[48]bit|int[48])\b.*", re.I)


@dataclass(frozen=True)
class StoredModel:
    folder: Folder
    config: Json
    files: WeightFiles
    is_quantized: bool = False  # only validate opens such a folder

    @property
    def config_label(self) -> str:
        return self.folder.describe("config.json")

    def fetch(self) -> None:
        """Download the weights, and make the checks that need their values."""
        self.files.fetch()
        if "transformers_weights" not in self.config:  # that key says which files count
            refuse_differing_copies(self.folder, self.files)


def open_stored_model(
    folder: Folder,
    adapters: Sequence[str] = (),
    model_type_of: Callable[[object], str | None] = lambda architectures: None,
    is_quantized: bool = False,
) -> StoredModel:
    """Read a model's config and headers. `adapters` are those to be overlaid on it."""
    config = read_config(folder, model_type_of)
    _refuse_stowaway_adapter(folder, adapters)
    _check_inner_adapters(folder, adapters)
    if not is_quantized:
        _refuse_quantized(folder, config, None, adapters)
    files = WeightFiles(folder, weights_entry(folder, config))
    if not is_quantized:
        _refuse_quantized(folder, config, files, adapters)
    if wrapped := next(filter(_WRAPPED.search, files.tensors), None):
        raise InputError(
            f"{folder.label} was saved with its LoRA layers still wrapped, not merged",
            found=f"the tensor {wrapped}",
            fix="save the adapter alone with PeftModel.save_pretrained(ADAPTER), then run\n"
            + command("llmconv", "merge", "--adapter-dir", "ADAPTER"),
        )
    check_beside_model(folder, files)
    return StoredModel(folder, config, files, is_quantized)


def repair_command(config: Json, adapters: Sequence[str] = (), hub_id: str = "") -> str:
    """Return the command that merges the adapters into a quantized folder's float original."""
    words = ["--model-dir", float_original(hub_id, str(config.get("_name_or_path") or ""))]
    for adapter in adapters or ["ADAPTER"]:
        words += ["--adapter-dir", adapter]
    return command("llmconv", "merge", *words, "--output-dir", "merged-bf16")


def float_original(hub_id: str, origin: str = "") -> str:
    """Guess the Hub id of a quantized model's 16-bit original. `origin` is its _name_or_path."""
    ids = [name for name in (hub_id, origin) if re.fullmatch(r"[\w-]+/[\w.-]+", name)]
    twins = [match[1] for name in ids if (match := BNB_REPOSITORY.fullmatch(name))]
    # Unsloth always publishes the id without -bnb-4bit too. For other owners, it is a last resort.
    sure = [name for name in twins if name.startswith("unsloth/")]
    plain = [name for name in ids if name != hub_id and not _QUANTIZED_SUFFIX.search(name)]
    return next(iter(sure + plain + twins), "FLOAT_BASE")


def weights_entry(folder: Folder, config: Json) -> str:
    """Return the weights file or index to read. As in transformers, transformers_weights wins."""
    name = config.get("transformers_weights")
    if name is None:
        return find_entry(folder, MODEL_WEIGHTS)
    is_safetensors = str(name).endswith((".safetensors", ".safetensors.index.json"))
    if not is_safetensors or leaves_folder(name) or not folder.has(name):
        raise InputError(
            f"{folder.describe('config.json')} has a transformers_weights that cannot be read",
            found=f"{name!r:.80}",
            cause="it must name a safetensors file or index inside the folder",
            fix="put that file there, or remove the key to use the usual weight files",
        )
    return str(name)


def shard_hint(found: tuple[int, ...], expected: tuple[int, ...]) -> str:
    """Return an extra cause for a shape error if the tensor could be one rank's shard, or ""."""
    part, whole = math.prod(found), math.prod(expected)
    if 0 < part < whole and whole % part == 0:
        return f"; or this is one rank's shard out of {whole // part}, which must be gathered"
    return ""


def _refuse_stowaway_adapter(folder: Folder, adapters: Sequence[str]) -> None:
    """Refuse an adapter in the model's own folder, unless it is to be applied."""
    found = sorted(folder.names & {*ADAPTER_WEIGHTS, "adapters.safetensors"})
    if not found:
        return
    if "adapter_config.json" not in folder.names:
        raise InputError(
            f"{folder.label} holds a model, and an adapter's weights without their config",
            found=found[0],
            fix="to apply the adapter, put its weights in a folder with its adapter_config.json, "
            "and pass that as --adapter-dir; if the model already includes the adapter, move "
            f"{found[0]} away",
        )
    if not folder.names.isdisjoint(_TORCHTUNE_FILES):
        raise InputError(
            f"the weights in {folder.label} already include the adapter beside them",
            found=listing(sorted(folder.names & _TORCHTUNE_FILES)),
            cause="torchtune saves the merged model and its adapter together, "
            "so applying the adapter would add it twice",
            fix="pass the original model as --model-dir, and this folder as --adapter-dir; "
            "or move the adapter_* files away, and convert this folder with no adapter",
        )
    if not _is_among(folder.label, adapters):
        raise InputError(
            f"{folder.label} holds both a model and an adapter",
            cause="transformers would apply the adapter, but the weights may already include it",
            fix=f"if the weights are the bare base, add {command('--adapter-dir', folder.label)}; "
            "if they include the adapter, move the adapter_* files away, and do not pass it",
        )


def _check_inner_adapters(folder: Folder, adapters: Sequence[str]) -> None:
    """Refuse an adapter in a subfolder if none was given. Otherwise warn of those left out."""
    inner = folder.subfolders_with("adapter_config.json")
    left_out = [name for name in inner if not _is_among(folder.describe(name), adapters)]
    finals = [name for name in left_out if not is_trainer_checkpoint(name)]
    if finals and not adapters:
        first = command(folder.describe(finals[0]))
        download = "" if folder.root else "download the repository; then, "
        raise InputError(
            f"{folder.label} has an adapter in a subfolder, which its weights may not include",
            found=listing(finals, 3),
            cause="some exporters, such as verl's, save the bare base and put the adapter inside",
            fix=f"{download}to apply it, add --adapter-dir {first}; "
            "to use the weights as they are, move that subfolder away",
        )
    if left_out:
        warn(f"{folder.label} has adapters in {listing(left_out, 3)}, which are not applied")


def _is_among(location: str, adapters: Sequence[str]) -> bool:
    return os.path.realpath(location) in map(os.path.realpath, adapters)


def _refuse_quantized(
    folder: Folder, config: Json, files: WeightFiles | None, adapters: Sequence[str]
) -> None:
    needs_headers = folder.root or "weight_block_size" in _quantization_settings(config)
    if files is None and needs_headers and not folder.names.isdisjoint(MODEL_WEIGHTS):
        return  # check again once the headers are read, to name a quantized tensor and the fix
    if found := find_quantization(config, files.tensors if files else {}):
        raise InputError(
            f"{folder.label} holds {found.kind} weights, "
            "and llmconv does not take a quantized model",
            found=found.evidence,
            cause=found.cause,
            fix=_dequantizing_fix(folder, config, files, adapters)
            or "merge the adapter into the original 16-bit model:\n"
            + repair_command(config, adapters, folder.label if folder.commit else "")
            + _trained_on_hint(config),
        )


def _quantization_settings(config: Json) -> Json:
    settings = config.get("quantization_config")
    return settings if isinstance(settings, dict) else {}


def _dequantizing_fix(
    folder: Folder, config: Json, files: WeightFiles | None, adapters: Sequence[str]
) -> str:
    """Return the commands for a model that may exist only quantized, as gpt-oss and DeepSeek do."""
    settings = _quantization_settings(config)
    revision = f', revision="{folder.commit}"' if folder.commit else ""
    if files and files.entry.startswith("model.") and is_block_fp8(settings, files.tensors):
        how, lines = "", ["import sys, llmconv.hf.block_fp8 as b"]
        lines.append(f"b.dequantize(sys.argv[1], sys.argv[2]{revision})")
    elif dequantizer := _DEQUANTIZERS.get(str(settings.get("quant_method"))):
        kind, needs = dequantizer
        auto = "ImageTextToText" if config.get("vision_config") else "CausalLM"
        how, source = f" with {needs}, which loads it whole", f"sys.argv[1]{revision}"
        lines = [
            "import sys, transformers as t",
            f't.AutoModelFor{auto}.from_pretrained({source}, dtype="bfloat16", '
            f"quantization_config=t.{kind}(dequantize=True)).save_pretrained(sys.argv[2])",
        ]
        if "tokenizer_config.json" in folder.names:
            reader = "Processor" if "preprocessor_config.json" in folder.names else "Tokenizer"
            lines.append(f"t.Auto{reader}.from_pretrained({source}).save_pretrained(sys.argv[2])")
    else:
        return ""
    words = [word for adapter in adapters or ["ADAPTER"] for word in ("--adapter-dir", adapter)]
    return "\n".join(
        [
            f"unless it has a 16-bit original, dequantize it{how}:",
            command("python", "-c", "; ".join(lines), folder.label, _DEQUANTIZED),
            command("llmconv", "merge", "--model-dir", _DEQUANTIZED, *words),
        ]
    )


def _trained_on_hint(config: Json) -> str:
    settings = _quantization_settings(config)
    if settings.get("bnb_4bit_quant_type") != "nf4":
        return ""
    kind = "nf4-double" if settings.get("bnb_4bit_use_double_quant") else "nf4"
    return f"\nadd --trained-on {kind} to round the 16-bit model to NF4 first, like this one"
