"""Quantize a model one layer at a time, for any output format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from llmconv.adapters.retention import Retention
from llmconv.errors import InputError
from llmconv.quantize import fp8, int4
from llmconv.quantize.sketches import sketch_of, sketch_of_quantized
from llmconv.quantize.statistics import InputStatistics, LayerStatistics
from llmconv.quantize.types import LinearGroup, QuantizedLayer, QuantizedMatrix
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array

# (layer number, a matrix's name in its group) -> float32 [outputs, inputs]
MatrixReader = Callable[[int, str], Array]
# (a group's matrices, input statistics, scheme, model dtype) -> results. It changes no argument.
Quantizer = Callable[[Sequence[Array], InputStatistics, Scheme, str], list[QuantizedMatrix]]

_QUANTIZERS: dict[str | None, Quantizer] = {"fp8": fp8.quantize, "int4": int4.quantize}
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
) -> Iterator[QuantizedLayer]:
    """Yield each layer's quantized matrices. Each group's statistics are dropped once used."""

    def quantize_group(
        number: int, group: LinearGroup, inputs: InputStatistics
    ) -> Iterator[tuple[str, QuantizedMatrix]]:
        matrices = [_finite(read(number, name), number, name) for name in group.shapes]
        results = _QUANTIZERS[scheme.name](matrices, inputs, scheme, dtype)
        for name, matrix, result in zip(group.shapes, matrices, results, strict=True):
            if bookkeeping:
                result = _recorded(result, matrix, number, name, bookkeeping)
            yield name, result

    for number, (groups, measured) in enumerate(zip(layers, statistics, strict=True)):
        quantized: dict[str, QuantizedMatrix] = {}
        for group in groups if scheme.stores_codes else ():
            quantized.update(quantize_group(number, group, measured.inputs.pop(group.input_module)))
        cache_scale = fp8.kv_cache_scale(measured.cache_peak) if scheme.kv_cache else None
        yield QuantizedLayer(quantized, cache_scale)


def _finite(matrix: Array, layer: int, name: str) -> Array:
    if not np.isfinite([matrix.min(), matrix.max()]).all():
        raise InputError(
            f"{name} in layer {layer} holds NaN or infinite values, so it cannot be quantized",
            cause="the training run diverged, or the file is damaged",
            fix="use an earlier checkpoint, or fetch the file again",
        )
    return matrix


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
