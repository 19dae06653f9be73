"""A Hugging Face model folder as it was saved: its config and its weight files.

The converting side and the reference both start from this, and then read it each in its own way.
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.files.kinds import ADAPTER_WEIGHTS, MODEL_WEIGHTS
from llmconv.hf.config import read_config
from llmconv.hf.quantization import find_quantization
from llmconv.text import command
from llmconv.weights.files import WeightFiles, find_entry

_WRAPPED = re.compile(r"\.(base_layer|lora_[ABE]|lora_embedding_A|ia3_l|modules_to_save)\b")
_QUANTIZED_SUFFIX = re.compile(r"[-_](bnb|unsloth|gptq|awq|fp8|[48]bit|int[48])\b.*", re.I)


@dataclass(frozen=True)
class StoredModel:
    folder: Folder
    config: Json
    files: WeightFiles

    @property
    def config_label(self) -> str:
        return self.folder.describe("config.json")


def open_stored_model(
    folder: Folder,
    adapters: Sequence[str] = (),
    model_type_of: Callable[[object], str | None] = lambda architectures: None,
) -> StoredModel:
    """Read a float model's config and headers. `adapters` are those to be overlaid on it."""
    config = read_config(folder, model_type_of)
    _refuse_stowaway_adapter(folder, adapters)
    _refuse_quantized(folder, config, None, adapters)
    files = WeightFiles(folder, find_entry(folder, MODEL_WEIGHTS))
    _refuse_quantized(folder, config, files, adapters)
    if wrapped := next(filter(_WRAPPED.search, files.tensors), None):
        raise InputError(
            f"{folder.label} was saved with its LoRA layers still wrapped, not merged",
            found=f"the tensor {wrapped}",
            fix="save the adapter alone with PeftModel.save_pretrained(ADAPTER), then run\n"
            + command("llmconv", "merge", "--adapter-dir", "ADAPTER"),
        )
    return StoredModel(folder, config, files)


def repair_command(config: Json, adapters: Sequence[str] = ()) -> str:
    """The command that merges the adapters into the float model behind a quantized folder."""
    origin = str(config.get("_name_or_path") or "")
    is_float_hub_id = re.fullmatch(r"[\w-]+/[\w.-]+", origin) and not _QUANTIZED_SUFFIX.search(
        origin
    )
    words = ["--model-dir", origin if is_float_hub_id else "FLOAT_BASE"]
    for adapter in adapters or ["ADAPTER"]:
        words += ["--adapter-dir", adapter]
    return command("llmconv", "merge", *words, "--output-dir", "merged-bf16")


def shard_hint(found: tuple[int, ...], expected: tuple[int, ...]) -> str:
    """A further cause of a wrong shape, where the tensor is a whole fraction of the right one."""
    part, whole = math.prod(found), math.prod(expected)
    if 0 < part < whole and whole % part == 0:
        return f"; or it is one rank's shard of a save from {whole // part}, and must be gathered"
    return ""


def _refuse_stowaway_adapter(folder: Folder, adapters: Sequence[str]) -> None:
    has_adapter = "adapter_config.json" in folder.names and not folder.names.isdisjoint(
        ADAPTER_WEIGHTS
    )
    if has_adapter and os.path.realpath(folder.label) not in map(os.path.realpath, adapters):
        raise InputError(
            f"{folder.label} holds both a model and an adapter",
            cause="transformers would apply the adapter, but the weights may already include it",
            fix=f"to apply it, add {command('--adapter-dir', folder.label)}; "
            "otherwise move its files away",
        )


def _refuse_quantized(
    folder: Folder, config: Json, files: WeightFiles | None, adapters: Sequence[str]
) -> None:
    if files is None and folder.root and not folder.names.isdisjoint(MODEL_WEIGHTS):
        return  # check again once the headers are read, to name a quantized tensor
    if found := find_quantization(config, files.tensors if files else {}):
        raise InputError(
            f"{folder.label} holds {found.kind} weights, "
            "and llmconv does not take a quantized model",
            found=found.evidence,
            cause=found.cause,
            fix="merge the adapter into the original 16-bit model:\n"
            + repair_command(config, adapters),
        )
