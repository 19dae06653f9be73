"""Plan and write the merged Hugging Face folder."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from llmconv.errors import InputError
from llmconv.events import note, task, warn
from llmconv.files.documents import Json, json_bytes, parse_json
from llmconv.files.folders import Folder
from llmconv.hf.config import is_classifier
from llmconv.hf.model import Model
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.merge.companions import carried_files
from llmconv.merge.tokens import (
    GENERATION_CONFIG,
    check_vocabulary,
    configs_with_tokens,
    with_pad_token,
)
from llmconv.quantize.types import sketch_file
from llmconv.store.output import Staging
from llmconv.weights.floats import tuned_for_blocks
from llmconv.weights.plan import ComputedTensor, OutputFile, OutputTensor, Span
from llmconv.weights.source import TensorInfo, TensorSource
from llmconv.weights.writer import fill_in, write_files

SHARD_BYTES = 5_000_000_000


@dataclass(frozen=True)
class MergedFolder:
    """The plan of a merged folder. If `tied`, the shards leave out the head."""

    tensors: dict[str, TensorInfo]
    head: str | None  # None if the model's embedding and head are not both known
    tied: bool
    base_config: Json
    companions: dict[str, bytes]  # the tokenizer, the generation config and the like
    computed: frozenset[str] = frozenset()  # the quantized tensors and their scales
    sketched: Mapping[str, int] = field(default_factory=dict)  # each quantized matrix's rows

    @property
    def config(self) -> Json:
        tying = {"tie_word_embeddings": self.tied} if self.head else {}
        # In a wrapper, transformers 4 obeys the text model's setting, and 5 the outer one.
        text = self.base_config.get("text_config")
        inner = {"text_config": text | tying} if isinstance(text, dict) else {}
        return self.base_config | tying | inner

    @cached_property
    def shards(self) -> list[OutputFile]:
        left_out = self.head if self.tied else None
        kept = {name: info for name, info in self.tensors.items() if name != left_out}
        return _shards(kept, self.computed)

    @cached_property
    def homes(self) -> dict[str, int]:
        """The number of each tensor's shard."""
        return {name: number for number, shard in enumerate(self.shards) for name in shard.tensors}

    @property
    def tensor_files(self) -> list[OutputFile]:
        return [*self.shards, sketch_file(self.sketched)] if self.sketched else self.shards

    @cached_property
    def small_files(self) -> dict[str, bytes]:
        files = self.companions | {"config.json": json_bytes(dict(sorted(self.config.items())))}
        if len(self.shards) > 1:
            homes = {name: self.shards[number].name for name, number in self.homes.items()}
            size = sum(self.tensors[name].nbytes for name in homes)
            index = {"metadata": {"total_size": size}, "weight_map": homes}
            files["model.safetensors.index.json"] = json_bytes(index)
        return files

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.small_files.values())) + sum(f.nbytes for f in self.tensor_files)

    def with_tying_settled(self, base: Model, merged: Model) -> "MergedFolder":
        """Return the plan with the head tied only if, as written, it equals the embedding."""
        if not (merged.embedding and merged.head and merged.says_tied):
            return self
        with tuned_for_blocks():  # the writer's BLAS settings, so that the bits are the same
            tied = merged.head_is_embedding or merged.weights.equal(merged.embedding, merged.head)
        if not tied:
            _announce_untying(base)
        return replace(self, tied=tied)

    def write(
        self,
        staging: Staging,
        weights: TensorSource,
        computed: Iterable[ComputedTensor],
        threads: int | None,
    ) -> None:
        """Copy the float tensors from `weights`, and then fill in the computed ones."""
        copied = (t.info.nbytes for shard in self.shards for t in shard.tensors.values() if t.spans)
        with task("merging", sum(copied)) as advance:
            write_files(staging.path, self.tensor_files, weights, advance, threads)
        fill_in(staging.path, self.tensor_files, computed)
        for name, data in self.small_files.items():
            staging.write(name, data)


def plan_folder(merged: Model, adapters: Sequence[Folder], dtype: str) -> MergedFolder:
    """Plan the folder. `merged` has the tensors as they will be written, mostly in `dtype`."""
    folders = [merged.folder, *adapters]
    tokenizer = tokenizer_files(folders)
    check_vocabulary(merged, tokenizer)
    config, generation = configs_with_tokens(merged.config, folders, tokenizer)
    if is_classifier(config):
        config, generation = with_pad_token(config, folders, tokenizer), {}
    if any(isinstance(value, dict) for value in (config.get("rope_parameters") or {}).values()):
        warn("this model sets rope_parameters by layer type, which only transformers 5 reads")
    config = config | {"dtype": dtype, "torch_dtype": dtype}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | {"dtype": dtype, "torch_dtype": dtype}
    companions = carried_files(folders, config, tokenizer) | tokenizer.contents()
    if generation:
        companions[GENERATION_CONFIG] = json_bytes(generation)
    head = merged.head if merged.embedding else None
    tied = merged.says_tied and merged.head_is_embedding
    return MergedFolder(dict(merged.weights.tensors), head, tied, config, companions)


def files_for_serving(merged: Model, adapters: Sequence[Folder], dtype: str) -> dict[str, bytes]:
    """Return the configs and tokenizer files that a server reads beside an engine."""
    # An engine never runs the model's own code, and a server would refuse a config that names it.
    config = {key: value for key, value in merged.config.items() if key != "auto_map"}
    planned = plan_folder(replace(merged, config=config), adapters, dtype)
    config = {k: v for k, v in sorted(planned.config.items()) if k != "tie_word_embeddings"}
    places = (config.get("text_config") or {}, config)
    keys = ("bos_token_id", "eos_token_id")
    stops = {key: place[key] for place in places for key in keys if place.get(key) is not None}
    generation = parse_json(planned.companions.get(GENERATION_CONFIG, b"{}"), GENERATION_CONFIG)
    return planned.companions | {
        "config.json": json_bytes(config),
        # trtllm-serve reads the end-of-sequence ids only from this file.
        GENERATION_CONFIG: json_bytes(
            stops | {k: v for k, v in generation.items() if v is not None}
        ),
    }


def _announce_untying(base: Model) -> None:
    """Report that the head and the embedding differ, or refuse if they cannot be untied."""
    names = base.config.get("architectures") or ["ForCausalLM"]
    causal = any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    is_wrapper = not base.config.keys().isdisjoint(("text_config", "vision_config"))
    if not base.head_is_embedding:
        # For an unknown family whose config lacks the key, "tied" was only a guess.
        if base.family.is_known or "tie_word_embeddings" in base.config:
            warn(
                "the base's config ties its head to the embedding, but the base stores another "
                "head; the stored head is kept"
            )
    elif (causal or is_wrapper) and not base.config.get("is_encoder_decoder"):
        note("the embedding and the output head now differ, so they are no longer tied")
    else:
        raise InputError(
            f"the adapter makes the tied embedding and head of {names[0]} differ",
            cause="llmconv knows how to untie them only in a causal language model",
            fix="train with ensure_weight_tying=True, or leave both out of the adapter",
        )


def _shards(tensors: dict[str, TensorInfo], computed: Collection[str]) -> list[OutputFile]:
    groups: list[dict[str, OutputTensor]] = [{}]
    filled = 0
    for name, info in tensors.items():
        if filled and filled + info.nbytes > SHARD_BYTES:
            groups.append({})
            filled = 0
        spans = () if name in computed else (Span(name, range(info.rows)),)
        groups[-1][name] = OutputTensor(info, spans)
        filled += info.nbytes
    if len(groups) == 1:
        return [OutputFile("model.safetensors", groups[0])]
    return [
        OutputFile(f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ]
