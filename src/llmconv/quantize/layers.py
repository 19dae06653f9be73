"""Quantize a model one layer at a time, for any output format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from llmconv.adapters.retention import Retention
from llmconv.events import Advance
from llmconv.quantize import fp8, int4, nvfp4
from llmconv.quantize.sketches import sketch_of, sketch_of_quantized
from llmconv.quantize.statistics import InputStatistics, LayerStatistics
from llmconv.quantize.types import LinearGroup, QuantizedLayer, QuantizedMatrix
from llmconv.schemes import FP4, FP8, INT4, Scheme
from llmconv.weights.dtypes import Array
from llmconv.weights.floats import require_finite

# (layer number, a matrix's name in its group) -> float32 [outputs, inputs]
MatrixReader = Callable[[int, str], Array]
# (a group's matrices, input statistics, scheme, model dtype) -> results. It changes no argument.
Quantizer = Callable[[Sequence[Array], InputStatistics, Scheme, str], list[QuantizedMatrix]]

# By the weights' number format.
_QUANTIZERS: dict[str, Quantizer] = {
    FP8.name: fp8.quantize,
    INT4.name: int4.quantize,
    FP4.name: nvfp4.quantize,
}
_MEASURED_EVERY = 4  # the adapter's retention is measured on every fourth row


@dataclass(frozen=True)
class Bookkeeping:
    """What is needed to record the source of the quantized matrices."""

    retention: Retention  # receives the sums that say how much of the adapters' change is left
    read_base: MatrixReader | None  # the model without its adapters, if it has any
    read_rounded: MatrixReader | None  # the source in the output's dtype, if that differs


def quantize_layers(
    scheme: Scheme,
    dtype: str,
    layers: Sequence[Sequence[LinearGroup]],
    statistics: Iterable[LayerStatistics],
    read: MatrixReader,
    bookkeeping: Bookkeeping | None = None,
    advance: Advance = lambda weights: None,
) -> Iterator[QuantizedLayer]:
    """Yield each layer's quantized matrices. Each group's statistics are dropped once used."""

    def quantize_group(
        number: int, group: LinearGroup, inputs: InputStatistics
    ) -> Iterator[tuple[str, QuantizedMatrix]]:
        assert scheme.weights is not None
        matrices = [read(number, name) for name in group.shapes]
        for name, matrix in zip(group.shapes, matrices, strict=True):
            require_finite(np.array([matrix.min(), matrix.max()]), f"{name} in layer {number}")
        results = _QUANTIZERS[scheme.weights.name](matrices, inputs, scheme, dtype)
        for name, matrix, result in zip(group.shapes, matrices, results, strict=True):
            if bookkeeping:
                result = _recorded(result, matrix, number, name, bookkeeping)
            yield name, result

    for number, (groups, measured) in enumerate(zip(layers, statistics, strict=True)):
        quantized: dict[str, QuantizedMatrix] = {}
        for group in groups:
            if scheme.stores_codes:
                quantized.update(quantize_group(number, group, measured.take(group)))
            advance(group.weights)
        cache_scale = fp8.kv_cache_scale(measured.cache_peak) if scheme.kv_cache else None
        yield QuantizedLayer(quantized, cache_scale)


def _recorded(
    result: QuantizedMatrix, source: Array, layer: int, name: str, bookkeeping: Bookkeeping
) -> QuantizedMatrix:
    """Return the result with its sketches, and count what is left of the adapters in it."""
    if bookkeeping.read_base:
        rows = slice(None, None, _MEASURED_EVERY)
        base = bookkeeping.read_base(layer, name)[rows]
        if (true_change := source[rows] - base).any():
            stored_change = result.dequantized(rows) - base
            bookkeeping.retention.add(true_change, stored_change, _MEASURED_EVERY)
    exact = rounded = sketch_of(source)
    if bookkeeping.read_rounded:
        rounded = sketch_of(bookkeeping.read_rounded(layer, name))
    return replace(result, sketches=np.stack([exact, rounded, sketch_of_quantized(result)], 1))
