"""Quantize a model one layer at a time, for any output format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from llmconv.adapters.retention import Retention
from llmconv.errors import InputError
from llmconv.quantize import fp8, int4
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
class AdapterChange:
    """What is needed to measure how much of an adapter's change survives quantization."""

    read_base: MatrixReader
    retention: Retention


def quantize_layers(
    scheme: Scheme,
    dtype: str,
    layers: Sequence[Sequence[LinearGroup]],
    statistics: Iterable[LayerStatistics],
    read: MatrixReader,
    change: AdapterChange | None = None,
) -> Iterator[QuantizedLayer]:
    """Yield each layer's quantized matrices. Each group's statistics are dropped once used."""

    def quantize_group(
        number: int, group: LinearGroup, inputs: InputStatistics
    ) -> Iterator[tuple[str, QuantizedMatrix]]:
        matrices = [_finite(read(number, name), number, name) for name in group.shapes]
        results = _QUANTIZERS[scheme.name](matrices, inputs, scheme, dtype)
        for name, matrix, result in zip(group.shapes, matrices, results, strict=True):
            if change:
                _measure(change.read_base(number, name), matrix, result, change.retention)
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


def _measure(base: Array, merged: Array, result: QuantizedMatrix, retention: Retention) -> None:
    rows = slice(None, None, _MEASURED_EVERY)
    if (true_change := merged[rows] - base[rows]).any():
        retention.add(true_change, result.dequantized(rows) - base[rows], _MEASURED_EVERY)
