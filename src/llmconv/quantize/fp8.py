"""FP8 by rounding to the nearest value, with a scale for each tensor, row or block."""

from collections.abc import Sequence

import numpy as np

from llmconv.quantize import e4m3
from llmconv.quantize.statistics import InputStatistics
from llmconv.quantize.types import QuantizedMatrix, largest_magnitude
from llmconv.schemes import Format, Scheme
from llmconv.weights.dtypes import Array

_SMALLEST_NORMAL_FLOAT16, _SMALLEST_FLOAT16 = 2**-14, 2**-24
_VALUES_AT_ONCE = 1 << 17  # they then stay in the processor's cache from one step to the next


def quantize(
    matrices: Sequence[Array], inputs: InputStatistics, scheme: Scheme, dtype: str
) -> list[QuantizedMatrix]:
    """Quantize matrices that read the same input. A scale per tensor covers them all."""
    assert scheme.weights is not None
    if scheme.weights.scale_per != "tensor":
        return [quantize_rows(matrix, scheme.weights, dtype) for matrix in matrices]
    peak = largest_magnitude(matrices)
    scale, input_scale = _tensor_scale(peak, dtype)[None], _tensor_scale(inputs.peak, dtype)
    return [QuantizedMatrix(_codes(m, scale), scale, input_scale, e4m3.decode) for m in matrices]


def quantize_rows(rows: Array, weights: Format, dtype: str) -> QuantizedMatrix:
    """Quantize some rows of a matrix, by row or by block. They must hold whole blocks."""
    if size := weights.group_size:
        strips = rows.reshape(-1, size, rows.shape[1])
        peaks = np.maximum(strips.max(1), -strips.min(1)).reshape(len(strips), -1, size).max(2)
        scales = _scales_for(peaks)
    else:
        peaks = np.maximum(rows.max(1), -rows.min(1))
        scales = _rounded_up(_scales_for(peaks[:, None]), dtype)  # they are stored in that dtype
    return QuantizedMatrix(_codes(rows, scales), scales, decode=e4m3.decode)


def kv_cache_scale(peak: float) -> Array:
    """Return the KV cache's scale. A float format gains nothing from a scale below 1."""
    return _scales_for(np.array([max(peak, e4m3.LARGEST)], np.float32))


def _scales_for(peaks: Array) -> Array:
    """Return the scales that map these peaks to the largest FP8 value. Zeros get the scale 1."""
    scales = peaks / np.float32(e4m3.LARGEST)
    return np.where(scales < np.finfo(np.float32).tiny, np.float32(1), scales)


def _tensor_scale(peak: float, dtype: str) -> Array:
    """Return one scale, as [1], in the float32 arithmetic of NVIDIA's tools."""
    scale = _scales_for(np.array([peak], np.float32))
    # An engine casts scales to the model's dtype, and float16 holds small ones only roughly.
    is_rough = dtype == "float16" and scale[0] < _SMALLEST_NORMAL_FLOAT16
    return _rounded_up(scale, dtype) if is_rough else scale


def _rounded_up(scales: Array, dtype: str) -> Array:
    """Return the next values that the 16-bit dtype holds."""
    dropped = np.uint32(0xFFFF if dtype == "bfloat16" else 0x1FFF)
    if dtype == "float16":
        scales = np.ceil(scales / _SMALLEST_FLOAT16) * _SMALLEST_FLOAT16
    rounded: Array = ((scales.view(np.uint32) + dropped) & ~dropped).view(np.float32)
    return rounded


def _codes(matrix: Array, scales: Array) -> Array:
    codes, step = np.empty(matrix.shape, np.uint8), max(1, _VALUES_AT_ONCE // matrix.shape[1])
    by_row = np.repeat(scales, len(matrix) // len(scales), 0)[..., None]
    groups = matrix.reshape(len(matrix), scales.shape[1], -1)
    for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
        # Multiplying by 1 / scale would round some ties the other way than NVIDIA's tools.
        codes[rows] = e4m3.encode(groups[rows] / by_row[rows]).reshape(-1, matrix.shape[1])
    return codes
