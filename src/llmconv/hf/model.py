"""A Hugging Face model folder: its config, and its tensors under their usual names."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.files.kinds import ADAPTER_WEIGHTS, MODEL_WEIGHTS, require_kind
from llmconv.hf.config import portable_config
from llmconv.hf.naming import HEAD_NAMES, NAMINGS, is_old_buffer
from llmconv.hf.quantization import find_quantization
from llmconv.text import command, natural_order
from llmconv.weights.files import WeightFiles, find_entry
from llmconv.weights.source import Renamed, TensorSource

_WRAPPED = re.compile(r"\.(base_layer|lora_[ABE]|lora_embedding_A|ia3_l|modules_to_save)\b")
_EMBEDDINGS = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings?|shared)\.weight"
)
_QUANTIZED_SUFFIX = re.compile(r"[-_](bnb|unsloth|gptq|awq|fp8|[48]bit|int[48])\b.*", re.I)


@dataclass(frozen=True)
class Model:
    """The embedding and the head are both among `weights`, even where they are tied."""

    folder: Folder
    config: Json
    weights: TensorSource
    embedding: str | None  # None where an unfamiliar model gives no clue
    head: str | None
    head_is_embedding: bool  # one stored tensor serves as both
    files: tuple[WeightFiles, ...]

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def config_label(self) -> str:
        return self.folder.describe("config.json")

    @property
    def parameters(self) -> int:
        tensors = self.weights.tensors
        alias = self.head if self.head_is_embedding else None
        return sum(info.elements for name, info in tensors.items() if name != alias)

    def fetch(self) -> None:
        for files in self.files:
            files.fetch()


def open_model(folder: Folder, adapters: Sequence[str] = ()) -> Model:
    """Read a float model's config and headers. `adapters` are those to be laid over it."""
    config = read_config(folder)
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
    names = _usual_names(folder, files, config["model_type"])
    embedding, head = _ends(config, names)
    tied = bool(
        embedding and head and says_tied(config) and (embedding in names) != (head in names)
    )
    if embedding and head and tied:
        names[embedding] = names[head] = names.get(embedding) or names[head]
    ordered = {name: names[name] for name in sorted(names, key=natural_order)}
    return Model(
        folder,
        config,
        Renamed(files, ordered),
        embedding if embedding in names else None,
        head if head in names else None,
        tied,
        (files,),
    )


def tie_stored_copy(model: Model, compare: bool = True) -> Model:
    """`.bin` files store a tied head a second time. One that differs is a head of its own."""
    embedding, head = model.embedding, model.head
    if not (embedding and head and says_tied(model.config)) or model.head_is_embedding:
        return model
    if compare and not model.weights.equal(embedding, head):
        return model
    names = {name: embedding if name == head else name for name in model.weights.tensors}
    return replace(model, weights=Renamed(model.weights, names), head_is_embedding=True)


def read_config(folder: Folder) -> Json:
    require_kind(folder, "model")
    return portable_config(folder.json("config.json"), folder.describe("config.json"))


def says_tied(config: Json) -> bool:
    naming = NAMINGS.get(config["model_type"])
    return bool(config.get("tie_word_embeddings", naming.tied if naming else True))


def repair_command(config: Json, adapters: Sequence[str] = ()) -> str:
    """The merge that makes a float model of what a quantized folder was meant to be."""
    origin = str(config.get("_name_or_path") or "")
    is_float_hub_id = re.fullmatch(r"[\w-]+/[\w.-]+", origin) and not _QUANTIZED_SUFFIX.search(
        origin
    )
    words = ["--model-dir", origin if is_float_hub_id else "FLOAT_BASE"]
    for adapter in adapters or ["ADAPTER"]:
        words += ["--adapter-dir", adapter]
    return command("llmconv", "merge", *words, "--output-dir", "merged-bf16")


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
        return  # the tensors are at hand, and make better evidence
    if found := find_quantization(config, files.tensors if files else {}):
        raise InputError(
            f"{folder.label} holds {found.kind} weights, "
            "and llmconv does not take a quantized model",
            found=found.evidence,
            cause=found.cause,
            fix="merge the adapter into the original 16-bit model:\n"
            + repair_command(config, adapters),
        )


def _usual_names(folder: Folder, files: WeightFiles, model_type: str) -> dict[str, str]:
    naming = NAMINGS.get(model_type)
    names: dict[str, str] = {}
    for stored in files.tensors:
        if is_old_buffer(stored, model_type):
            continue
        name = stored.removeprefix("_orig_mod.")  # left by torch.compile
        first, _, rest = name.partition(".")
        if naming and first in HEAD_NAMES:
            name = f"{naming.head}.{rest}"
        elif naming and first not in (naming.prefix, "score", "classifier"):
            name = f"{naming.prefix}.{name}"
        if name in names:
            raise InputError(
                f"{folder.label} holds one tensor under two names",
                found=f"{names[name]} and {stored}",
                fix="save the model again with save_pretrained()",
            )
        names[name] = stored
    return names


def _ends(config: Json, names: dict[str, str]) -> tuple[str | None, str | None]:
    if naming := NAMINGS.get(config["model_type"]):
        return f"{naming.prefix}.{naming.embedding}.weight", f"{naming.head}.weight"
    embeddings = [name for name in names if _EMBEDDINGS.fullmatch(name)]
    stored_heads = [name for name in names if name.endswith("lm_head.weight")]
    return min(embeddings, key=len, default=None), min(
        stored_heads, key=len, default="lm_head.weight"
    )
