"""The plan of a checkpoint: its config, and each rank's tensors as spans of the source."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from llmconv.convert.families import describe
from llmconv.convert.layouts import as_the_class_splits, check_layout, stage_layers
from llmconv.convert.packing import KV_CACHE_SCALE, ONE_SCALE, quantization_config, stored_tensors
from llmconv.convert.rules import Operand, Shard, ShardContext
from llmconv.convert.scheme_fit import fitted, quantized_rules, with_expert_groups
from llmconv.convert.source_check import check_all_used, check_required_tensors
from llmconv.convert.source_names import as_rules_name_them
from llmconv.convert.spec import ModelSpec
from llmconv.convert.transforms import TransformedTensors
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.hf.model import Model
from llmconv.options import ConvertOptions, Layout
from llmconv.quantize.types import sketch_file
from llmconv.results import RankSummary
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import FLOAT_CODES
from llmconv.weights.plan import OutputFile, OutputTensor, Span
from llmconv.weights.source import TensorInfo, TensorSource, main_dtype


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    layout: Layout
    config: Json
    files: list[OutputFile]  # by rank
    operands: set[Operand]  # what the files' spans refer to
    windows: list[int] | None
    scheme: Scheme

    @property
    def dtype(self) -> str:
        return str(self.config["dtype"])

    def source(self, weights: TensorSource) -> TensorSource:
        """Return the tensors that the files' spans refer to, computed from the model's weights."""
        named = as_rules_name_them(weights, self.spec)
        return TransformedTensors(named, FLOAT_CODES[self.dtype], self.operands)

    @cached_property
    def tensor_files(self) -> list[OutputFile]:
        """The ranks' files, and then the sketches of any quantized matrices."""
        rows = {
            f"{rank}.{name}": self._outputs_on_a_rank[within]
            for rank, file in enumerate(self.files if self.scheme.stores_codes else ())
            for name in file.tensors
            if (within := name.split(".", 3)[-1].removesuffix(".weight")) in self._outputs_on_a_rank
        }
        return [*self.files, sketch_file(rows)] if rows else self.files

    @cached_property
    def _outputs_on_a_rank(self) -> dict[str, int]:
        """By quantized tensor. Those of a stack's experts are counted together."""
        context = ShardContext(self.spec.sizes, layout=self.layout)
        return {
            name: math.prod(dict(rule.shards(context))["weight"].shape[:-1])
            for name, rule in quantized_rules(self.spec).items()
        }

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.tensor_files)

    def summary(self, rank: int) -> RankSummary:
        pp_rank, tp_rank = divmod(rank, self.layout.tp_size)
        layers = stage_layers(self.spec.sizes.layers, self.layout.pp_size, pp_rank)
        heads = self.spec.sizes.heads.per_rank(self.layout.tp_size)
        return RankSummary(
            rank=rank,
            tp_rank=tp_rank,
            pp_rank=pp_rank,
            first_layer=layers[0],
            last_layer=layers[-1],
            query_heads=heads.query_heads,
            kv_heads=heads.kv_heads,
            bytes=self.files[rank].nbytes,
        )


def plan_checkpoint(model: Model, base: Model, options: ConvertOptions) -> Plan:
    """Check the model and options, and plan the checkpoint's config and files.

    `base` is the model without adapters. It decides the dtype "auto".
    """
    dtype = options.dtype
    if dtype == "auto":
        dtype = "bfloat16" if main_dtype(base.weights.tensors) == "BF16" else "float16"
    spec = describe(model.config, model.config_label)
    check_required_tensors(model, spec)
    check_all_used(model, spec)
    layout = as_the_class_splits(spec, options)
    check_layout(spec, layout, model.model_type)
    windows = runtime_windows(spec)
    _check_qk_scale(spec, dtype, model.config_label)
    scheme = fitted(options.scheme, spec, layout, dtype)
    layout = with_expert_groups(scheme, spec, layout)
    ranks = [dict(rank_shards(spec, layout, rank)) for rank in range(layout.world_size)]
    files = [
        OutputFile(f"rank{rank}.safetensors", dict(_outputs(shards, spec, dtype, scheme)))
        for rank, shards in enumerate(ranks)
    ]
    operands = {
        operand for shards in ranks for shard in shards.values() for operand, _ in shard.rows
    }
    config = _config(spec, layout, dtype, windows) | {"quantization": quantization_config(scheme)}
    return Plan(spec, layout, config, files, operands, windows, scheme)


def _check_qk_scale(spec: ModelSpec, dtype: str, where: str) -> None:
    """Refuse a QK-norm correction that would push Q and K, or their outputs, out of range."""
    factor = 1 / getattr(spec.layer["attention.qkv"], "qk_divisor", 1)
    lowest, highest = (2**-6, 2**4) if dtype == "float16" else (2**-20, 2**20)
    if not lowest <= factor <= highest:
        raise InputError(
            f"the norm epsilon in {where} cannot be expressed in {dtype}",
            cause="TensorRT-LLM fixes the QK norm's epsilon at 1e-05, and making up for that "
            f"would multiply Q and K by {factor:.3g}",
            fix="pass --dtype bfloat16" if dtype == "float16" else "serve it with transformers",
        )


def runtime_windows(spec: ModelSpec) -> list[int] | None:
    """Return the layers' windows as their shortest repeating pattern. None if no layer has one."""
    longest = spec.sizes.positions
    windows = [min(size or longest, longest) for size in spec.windows]
    if min(windows, default=longest) == longest:
        return None
    periods = (windows[:length] for length in range(1, len(windows) + 1))
    return next(period for period in periods if period * (len(windows) // len(period)) == windows)


def rank_shards(spec: ModelSpec, layout: Layout, rank: int) -> Iterator[tuple[str, Shard]]:
    pp_rank, tp_rank = divmod(rank, layout.tp_size)
    outside = ShardContext(spec.sizes, layout=layout, tp_rank=tp_rank)
    groups = [("", spec.first, outside)] if pp_rank == 0 else []
    for index, layer in enumerate(stage_layers(spec.sizes.layers, layout.pp_size, pp_rank)):
        context = ShardContext(spec.sizes, f"{spec.layer_prefix}.{layer}.", layer, layout, tp_rank)
        groups.append((f"transformer.layers.{index}.", spec.layer, context))
    if pp_rank == layout.pp_size - 1:
        groups.append(("", spec.last, outside))
    for prefix, rules, context in groups:
        for name, rule in rules.items():
            for kind, shard in rule.shards(context):
                yield f"{prefix}{name}.{kind}", shard


def _outputs(
    shards: dict[str, Shard], spec: ModelSpec, dtype: str, scheme: Scheme
) -> Iterator[tuple[str, OutputTensor]]:
    """Yield one rank's tensors. Quantized values and scales have no spans: they are computed."""
    matrices = tuple(f".{name}.weight" for name in quantized_rules(spec))
    for name, shard in shards.items():
        if scheme.stores_codes and name.endswith(matrices):
            for kind, info in stored_tensors(scheme, shard.shape).items():
                yield name.removesuffix("weight") + kind, OutputTensor(info, ())
        else:
            yield name, output_of(shard, FLOAT_CODES[dtype])
        if scheme.kv_cache and name.endswith(".attention.qkv.weight"):
            yield name.replace("attention.qkv.weight", KV_CACHE_SCALE), OutputTensor(ONE_SCALE, ())


def output_of(shard: Shard, dtype: str) -> OutputTensor:
    spans = tuple(Span(operand.key, rows, shard.columns) for operand, rows in shard.rows if rows)
    return OutputTensor(TensorInfo("F32" if shard.in_float32 else dtype, shard.shape), spans)


def _config(spec: ModelSpec, layout: Layout, dtype: str, windows: list[int] | None) -> Json:
    sizes = spec.sizes
    mapping = {
        "world_size": layout.world_size,
        "tp_size": layout.tp_size,
        "pp_size": layout.pp_size,
    }
    config = {
        "architecture": spec.pipeline_architecture if layout.pp_size > 1 else spec.architecture,
        "dtype": dtype,
        "logits_dtype": "float32",
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads.query_heads,
        "num_key_value_heads": sizes.heads.kv_heads,
        "head_size": sizes.heads.head_size,
        "max_position_embeddings": sizes.positions,
        "norm_epsilon": 1e-5,
        **spec.config,
        "use_parallel_embedding": layout.use_parallel_embedding,
        "embedding_sharding_dim": layout.embedding_sharding_dim,
        "mapping": mapping,
    }
    if sizes.experts:
        mapping |= {"moe_tp_size": layout.expert_slices, "moe_ep_size": layout.expert_groups}
    if windows:  # trtllm-build would crash if these were under runtime_defaults
        config["llmconv_attention_windows"] = windows
    return config
