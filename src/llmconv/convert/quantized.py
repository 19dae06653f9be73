"""Join each matrix's shards for the quantizers, and split the results among the ranks.

Each matrix is quantized whole. So a per-tensor scale is the same on every rank, and GPTQ can
compensate on one rank for a rounding error on another.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from llmconv.convert.layouts import stage_layers
from llmconv.convert.packing import KV_CACHE_SCALE, PACKINGS
from llmconv.convert.plan import Plan, output_of
from llmconv.convert.rules import ShardContext
from llmconv.convert.scheme_fit import quantized_linears, split_matrices
from llmconv.convert.source_names import as_rules_name_them
from llmconv.convert.transforms import TransformedTensors
from llmconv.quantize.types import LinearGroup, QuantizedLayer
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import ComputedTensor, read_spans
from llmconv.weights.source import TensorSource

_FUSED_WITH = {"mlp.gate": "mlp.fc"}  # TensorRT-LLM's builder fuses these, so they share scales


def checkpoint_groups(plan: Plan) -> list[list[LinearGroup]]:
    """Return each layer's groups of linears, with the matrices under their checkpoint names."""
    spec, shapes = plan.spec, dict[str, dict[str, tuple[int, int]]]()
    for matrix in split_matrices(spec, plan.layout.tp_size):
        shapes.setdefault(_FUSED_WITH.get(matrix.name, matrix.name), {})[matrix.name] = matrix.shape
    linears = quantized_linears(spec)
    groups = [
        LinearGroup(linears[first].module_names(spec.sizes)[0], fused)
        for first, fused in shapes.items()
    ]
    return [groups] * spec.sizes.layers


def quantized_source_tensors(plan: Plan) -> set[str]:
    """Return the names of the model's tensors that the checkpoint stores quantized."""
    spec, linears = plan.spec, quantized_linears(plan.spec) if plan.scheme.stores_codes else {}
    return {
        f"{spec.layer_prefix}.{number}.{module}.weight"
        for number in range(spec.sizes.layers)
        for rule in linears.values()
        for module in rule.module_names(spec.sizes)
    }


def checkpoint_reader(plan: Plan, weights: TensorSource) -> Callable[[int, str], Array]:
    """Return a function that reads a whole matrix. A KV head repeats once per rank holding it."""
    spec, layout, linears = plan.spec, plan.layout, quantized_linears(plan.spec)
    source = TransformedTensors(as_rules_name_them(weights, spec), "F32", plan.operands)

    def read(number: int, name: str) -> Array:
        rule, prefix = linears[name], f"{spec.layer_prefix}.{number}."
        contexts = (
            ShardContext(spec.sizes, prefix, number, layout, rank) for rank in range(layout.tp_size)
        )
        shards = [read_spans(output_of(rule.shard(c, "weight"), "F32"), source) for c in contexts]
        return np.concatenate(shards, rule.split_axis) if len(shards) > 1 else shards[0]

    return read


def rank_tensors(plan: Plan, layers: Iterable[QuantizedLayer]) -> Iterator[list[ComputedTensor]]:
    """Yield each layer's quantized weights and scales, split and packed for every rank."""
    ranks, stages, linears = plan.layout.tp_size, plan.layout.pp_size, quantized_linears(plan.spec)
    places = (
        (stage * ranks, f"transformer.layers.{index}")
        for stage in range(stages)
        for index in range(len(stage_layers(plan.spec.sizes.layers, stages, stage)))
    )
    for (first_rank, prefix), layer in zip(places, layers, strict=True):
        tensors = []
        for name, matrix in layer.matrices.items():
            for rank, shard in enumerate(matrix.split(ranks, linears[name].split_axis), first_rank):
                packed = PACKINGS[plan.scheme.name].pack(shard).items()
                tensors += [ComputedTensor(rank, f"{prefix}.{name}.{k}", v) for k, v in packed]
                if shard.sketches is not None:
                    key = f"{rank}.{prefix}.{name}.weight"
                    tensors.append(ComputedTensor(len(plan.files), key, shard.sketches))
        if (scale := layer.kv_cache_scale) is not None:
            stage = range(first_rank, first_rank + ranks)
            tensors += [ComputedTensor(rank, f"{prefix}.{KV_CACHE_SCALE}", scale) for rank in stage]
        yield tensors
