"""Join each matrix's shards for the quantizers, and split the results among the ranks.

Each matrix is quantized whole. So a per-tensor scale is the same on every rank, and GPTQ can
compensate on one rank for a rounding error on another. In a mixture, each expert's `fc` and `proj`
are matrices of their own.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from llmconv.convert.experts import ExpertStack, place_of_expert
from llmconv.convert.layouts import stage_layers
from llmconv.convert.packing import KV_CACHE_SCALE, packed
from llmconv.convert.plan import Plan, output_of
from llmconv.convert.rules import Linear, Shard, ShardContext
from llmconv.convert.scheme_fit import quantized_rules
from llmconv.convert.source_names import as_rules_name_them, parts_by_rule_name
from llmconv.convert.transforms import TransformedTensors
from llmconv.quantize.types import EXPERT_ACTIVATION, EXPERT_INPUT, LinearGroup, QuantizedLayer
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import ComputedTensor, read_spans
from llmconv.weights.source import TensorSource

_FUSED_WITH = {"mlp.gate": "mlp.fc"}  # TensorRT-LLM's builder fuses these, so they share scales
_READ_BY_EXPERTS = {"mlp.fc": EXPERT_INPUT, "mlp.proj": EXPERT_ACTIVATION}


@dataclass(frozen=True)
class _Matrix:
    """A matrix that is quantized whole, and where a layer stores it."""

    module: str  # the checkpoint's name for it, or for its stack
    rule: Linear | ExpertStack
    ranks: range  # the tensor-parallel ranks that hold its shards, in order
    expert: int | None = None
    index: int = 0  # in its stack

    def shards(self, plan: Plan, layer: int) -> Iterator[Shard]:
        prefix = f"{plan.spec.layer_prefix}.{layer}."
        for rank in self.ranks:
            context = ShardContext(plan.spec.sizes, prefix, layer, plan.layout, rank)
            if isinstance(self.rule, Linear):
                yield self.rule.shard(context, "weight")
            else:
                assert self.expert is not None
                yield self.rule.slice_of(context, self.expert)

    def shape(self, plan: Plan) -> tuple[int, int]:
        sides = list(next(self.shards(plan, 0)).shape)
        sides[self.rule.split_axis] *= len(self.ranks)
        return sides[0], sides[1]


def _matrices(plan: Plan) -> dict[str, _Matrix]:
    """Return a layer's matrices, by the names that the quantizers use."""
    matrices, sizes = {}, plan.spec.sizes
    for module, rule in quantized_rules(plan.spec).items():
        if isinstance(rule, Linear):
            matrices[module] = _Matrix(module, rule, range(plan.layout.tp_size))
            continue
        for expert in range(sizes.experts):
            ranks, index = place_of_expert(expert, sizes, plan.layout)
            matrices[f"{module} of expert {expert}"] = _Matrix(module, rule, ranks, expert, index)
    return matrices


def checkpoint_groups(plan: Plan) -> list[list[LinearGroup]]:
    """Return each layer's groups of linears, with the matrices under their checkpoint names."""
    matrices, shapes = _matrices(plan), dict[str, dict[str, tuple[int, int]]]()
    for name, matrix in matrices.items():
        shapes.setdefault(_FUSED_WITH.get(name, name), {})[name] = matrix.shape(plan)

    def input_of(matrix: _Matrix) -> str:
        if isinstance(matrix.rule, Linear):
            return matrix.rule.module_names(plan.spec.sizes)[0]
        return _READ_BY_EXPERTS[matrix.module]

    groups = [
        LinearGroup(input_of(matrices[first]), fused, matrices[first].expert)
        for first, fused in shapes.items()
    ]
    return [groups] * plan.spec.sizes.layers


def quantized_source_tensors(plan: Plan, weights: TensorSource) -> set[str]:
    """Return the names of the model's tensors that the checkpoint stores quantized."""
    spec, rules = plan.spec, quantized_rules(plan.spec) if plan.scheme.stores_codes else {}
    prefixes = (f"{spec.layer_prefix}.{number}." for number in range(spec.sizes.layers))
    layers = (ShardContext(spec.sizes, prefix) for prefix in prefixes)
    names = (name for layer in layers for r in rules.values() for name, _ in r.source_shapes(layer))
    parts = parts_by_rule_name(weights, spec)
    return {parts[name].tensor for name in names if name.endswith(".weight")}


def checkpoint_reader(plan: Plan, weights: TensorSource) -> Callable[[int, str], Array]:
    """Return a function that reads a whole matrix. A KV head repeats once per rank holding it."""
    source = TransformedTensors(as_rules_name_them(weights, plan.spec), "F32", plan.operands)
    matrices = _matrices(plan)

    def read(number: int, name: str) -> Array:
        matrix = matrices[name]
        shards = [read_spans(output_of(s, "F32"), source) for s in matrix.shards(plan, number)]
        return np.concatenate(shards, matrix.rule.split_axis) if len(shards) > 1 else shards[0]

    return read


def rank_tensors(plan: Plan, layers: Iterable[QuantizedLayer]) -> Iterator[list[ComputedTensor]]:
    """Yield each layer's quantized weights and scales, split and packed for every rank."""
    ranks, stages, matrices = plan.layout.tp_size, plan.layout.pp_size, _matrices(plan)
    places = (
        (stage * ranks, f"transformer.layers.{index}")
        for stage in range(stages)
        for index in range(len(stage_layers(plan.spec.sizes.layers, stages, stage)))
    )
    for (first_rank, prefix), layer in zip(places, layers, strict=True):
        tensors = []
        for name, quantized in layer.matrices.items():
            matrix = matrices[name]
            shards = quantized.split(len(matrix.ranks), matrix.rule.split_axis)
            for tp_rank, shard in zip(matrix.ranks, shards, strict=True):
                rank, module = first_rank + tp_rank, f"{prefix}.{matrix.module}"
                for kind, values, first_row in packed(plan.scheme, shard, matrix.index):
                    tensors.append(ComputedTensor(rank, f"{module}.{kind}", values, first_row))
                if (sketches := shard.sketches) is not None:
                    key, first_row = f"{rank}.{module}.weight", matrix.index * len(sketches)
                    tensors.append(ComputedTensor(len(plan.files), key, sketches, first_row))
        if (scale := layer.kv_cache_scale) is not None:
            stage = range(first_rank, first_rank + ranks)
            tensors += [ComputedTensor(rank, f"{prefix}.{KV_CACHE_SCALE}", scale) for rank in stage]
        yield tensors
