"""Plans and writes the merged Hugging Face folder."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmconv.artifact import Staging
from llmconv.documents import Json, json_bytes
from llmconv.errors import InputError
from llmconv.events import note, task, warn
from llmconv.folders import Folder
from llmconv.hf.model import Model, says_tied
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.merge.tokens import check_vocabulary, configs_with_tokens
from llmconv.weights.floats import tuned_for_blocks
from llmconv.weights.layout import OutputFile, OutputTensor, Span
from llmconv.weights.source import FLOAT_CODES, Cast, TensorInfo, TensorSource
from llmconv.weights.writer import write_files

SHARD_BYTES = 5_000_000_000
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class MergedFolder:
    source: TensorSource
    shards: list[OutputFile]
    small_files: dict[str, bytes]
    config: Json
    tied: bool

    @property
    def nbytes(self) -> int:
        small = sum(len(data) for data in self.small_files.values())
        return small + sum(shard.nbytes for shard in self.shards)

    def write(self, staging: Staging, threads: int | None = None) -> None:
        with task("merging", sum(shard.nbytes for shard in self.shards)) as advance:
            write_files(staging.path, self.shards, self.source, advance, threads)
        for name, data in self.small_files.items():
            staging.write(name, data)


def plan_folder(base: Model, merged: Model, adapters: Sequence[Folder], dtype: str) -> MergedFolder:
    folders = [base.folder, *adapters]
    tokenizer = tokenizer_files(folders)
    check_vocabulary(merged, tokenizer)
    config, generation = configs_with_tokens(merged.config, folders, tokenizer)
    config = config | {"dtype": dtype, "torch_dtype": dtype}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | {"dtype": dtype, "torch_dtype": dtype}

    source = Cast(merged.weights, FLOAT_CODES[dtype])
    tensors = dict(source.tensors)
    tied = False
    if merged.embedding and merged.head:
        with tuned_for_blocks():  # so that this sees the very bytes that will be written
            same = merged.head_is_embedding or source.equal(merged.embedding, merged.head)
        tied = says_tied(config) and same
        if tied:
            del tensors[merged.head]
        elif says_tied(config):
            _announce_untying(base)
        config["tie_word_embeddings"] = tied

    shards = _shards(tensors)
    files = tokenizer.contents() | _carried_files(base.folder, config)
    files["config.json"] = json_bytes(dict(sorted(config.items())))
    if generation:
        files["generation_config.json"] = json_bytes(generation)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(info.nbytes for info in tensors.values())},
            "weight_map": {name: shard.name for shard in shards for name in shard.tensors},
        }
        files["model.safetensors.index.json"] = json_bytes(index)
    return MergedFolder(source, shards, files, config, tied)


def _announce_untying(base: Model) -> None:
    names = base.config.get("architectures") or ["ForCausalLM"]
    causal = any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    if not base.head_is_embedding:
        warn("the base says that its head is tied, but stores another one; that one is kept")
    elif causal and not base.config.get("is_encoder_decoder"):
        note("the embedding and the output head now differ, so they are no longer tied")
    else:
        raise InputError(
            f"the adapter makes the tied embedding and head of {names[0]} differ",
            cause="llmconv knows how to untie them only in a causal language model",
            fix="train with ensure_weight_tying=True, or leave both out of the adapter",
        )


def _shards(tensors: dict[str, TensorInfo]) -> list[OutputFile]:
    groups: list[dict[str, OutputTensor]] = [{}]
    filled = 0
    for name, info in tensors.items():
        if filled and filled + info.nbytes > SHARD_BYTES:
            groups.append({})
            filled = 0
        groups[-1][name] = OutputTensor(info, (Span(name, range(info.rows)),))
        filled += info.nbytes
    if len(groups) == 1:
        return [OutputFile("model.safetensors", groups[0])]
    return [
        OutputFile(f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ]


def _carried_files(base: Folder, config: Json) -> dict[str, bytes]:
    """Processor settings, and an unfamiliar model's own code. It is copied, and never run."""
    code = [n for n in base.names if n.endswith(".py") and "/" not in n and "auto_map" in config]
    names = [name for name in _PROCESSOR_FILES if name in base.names] + sorted(code)
    return {name: base.path(name).read_bytes() for name in names}
