"""Encodes a planned checkpoint's matrices, a layer at a time.

A matrix is joined from its ranks' shards, encoded whole, and split again. So FP8's scale is the
unsplit matrix's, and an INT4 error on one rank can be made up for on another.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from llmconv.adapters.retention import Retention
from llmconv.convert.encoders import int4
from llmconv.convert.layouts import stage_layers
from llmconv.convert.plan import Plan, output_of
from llmconv.convert.rules import Linear, ShardContext
from llmconv.convert.schemes import KV_SCALE, quantized_linears
from llmconv.convert.source_names import as_rules_name_them
from llmconv.convert.transforms import TransformedTensors
from llmconv.weights import fp8
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import read_spans
from llmconv.weights.source import TensorSource
from llmconv.weights.statistics import InputStatistics, LayerStatistics

_FUSED = ("mlp.fc", "mlp.gate")  # by the builder, which would round the smaller scale's again
_MEASURED = slice(None, None, 4)  # the rows on which the adapter's share is measured


@dataclass(frozen=True)
class Encoded:
    rank: int
    name: str
    values: Array


def encode_layers(
    plan: Plan,
    weights: TensorSource,
    statistics: Iterable[LayerStatistics],
    change: tuple[TensorSource, Retention] | None = None,
) -> Iterator[list[Encoded]]:
    """For each layer, the tensors that its plan has no spans for.

    For a fine-tune, `change` is its base, and the sums to which each quantized matrix is added.
    """
    source = _in_float32(plan, weights)
    change = change and (_in_float32(plan, change[0]), change[1])
    layout, linears = plan.layout, quantized_linears(plan.spec)
    places = (
        (stage, index, number)
        for stage in range(layout.pp_size)
        for index, number in enumerate(stage_layers(plan.spec.sizes.layers, layout.pp_size, stage))
    )
    for (stage, index, number), measured in zip(places, statistics, strict=True):
        layer = _Layer(plan, source, number, linears, measured, change)
        yield [
            Encoded(stage * layout.tp_size + rank, f"transformer.layers.{index}.{name}", values)
            for name, by_rank in layer.tensors()
            for rank, values in enumerate(by_rank)
        ]


def _in_float32(plan: Plan, weights: TensorSource) -> TensorSource:
    return TransformedTensors(as_rules_name_them(weights, plan.spec), "F32", plan.operands)


@dataclass(frozen=True)
class _Layer:
    plan: Plan
    source: TensorSource
    number: int
    linears: dict[str, Linear]
    statistics: LayerStatistics
    change: tuple[TensorSource, Retention] | None

    def tensors(self) -> Iterator[tuple[str, list[Array]]]:
        """Each tensor's name within the layer, and its values on each rank."""
        scheme = self.plan.scheme
        if scheme.stores_codes:
            yield from self._int4(scheme.group_size) if scheme.group_size else self._fp8()
        if scheme.kv_cache:
            yield KV_SCALE, self._on_every_rank(fp8.cache_scale_for(self.statistics.cache_peak))

    def _fp8(self) -> Iterator[tuple[str, list[Array]]]:
        fused = [name for name in _FUSED if name in self.linears]
        for names in (fused, *([name] for name in self.linears if name not in fused)):
            matrices = {name: self._matrix(name, self.source) for name in names}
            peak = max(fp8.peak_of(matrix, self._label(name)) for name, matrix in matrices.items())
            scale = fp8.scale_for(peak, self.plan.dtype)
            for name in names:
                input_scale = fp8.scale_for(self._inputs[name].peak, self.plan.dtype)
                codes = fp8.encode(matrices[name], scale)
                self._measure(name, matrices.pop(name), fp8.decode(codes[_MEASURED], scale))
                yield f"{name}.weight", self._split(name, codes)
                yield f"{name}.weights_scaling_factor", self._on_every_rank(scale)
                yield f"{name}.activation_scaling_factor", self._on_every_rank(input_scale)

    def _int4(self, group_size: int) -> Iterator[tuple[str, list[Array]]]:
        dtype = getattr(torch, self.plan.dtype)
        for inputs in dict.fromkeys(self._inputs.values()):
            feedback = int4.feedback_from(inputs)
            for name in (name for name in self.linears if self._inputs[name] is inputs):
                matrix = self._matrix(name, self.source)
                fp8.peak_of(matrix, self._label(name))  # only to refuse NaN and infinity
                codes, scales = int4.encode(matrix, feedback, group_size, dtype)
                steps = scales[_MEASURED].repeat(group_size, axis=1)
                self._measure(name, matrix, codes[_MEASURED] * steps)
                yield f"{name}.weight", list(map(int4.packed, self._split(name, codes)))
                yield f"{name}.weights_scaling_factor", self._split(name, scales)
            del feedback

    @cached_property
    def _inputs(self) -> dict[str, InputStatistics]:
        sizes, measured = self.plan.spec.sizes, self.statistics.inputs
        return {name: measured[rule.module_names(sizes)[0]] for name, rule in self.linears.items()}

    def _measure(self, name: str, matrix: Array, decoded: Array) -> None:
        """Count what is left of the adapter in the `decoded` sample of the matrix's rows."""
        if self.change:
            base, retention = self.change
            before = self._matrix(name, base)[_MEASURED]
            if (true := matrix[_MEASURED] - before).any():
                retention.add(true, decoded - before, weight=1)

    def _matrix(self, name: str, source: TensorSource) -> Array:
        """[outputs, inputs] in float32, with a copy of a KV head for each rank that holds it."""
        spec, layout, rule = self.plan.spec, self.plan.layout, self.linears[name]
        prefix = f"{spec.layer_prefix}.{self.number}."
        shards = [
            read_spans(output_of(rule.shard(context, "weight"), "F32"), source)
            for rank in range(layout.tp_size)
            for context in [ShardContext(spec.sizes, prefix, self.number, layout, rank)]
        ]
        return np.concatenate(shards, rule.split_axis) if len(shards) > 1 else shards[0]

    def _split(self, name: str, whole: Array) -> list[Array]:
        return np.split(whole, self.plan.layout.tp_size, self.linears[name].split_axis)

    def _on_every_rank(self, values: Array) -> list[Array]:
        return [values] * self.plan.layout.tp_size

    def _label(self, name: str) -> str:
        return f"{self.plan.spec.layer_prefix}.{self.number}.{self.linears[name].module}"
