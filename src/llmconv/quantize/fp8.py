"""Static FP8 with one scale for each tensor, in the float32 arithmetic of NVIDIA's tools."""

from collections.abc import Sequence

import numpy as np
import torch

from llmconv.quantize.statistics import InputStatistics
from llmconv.quantize.types import QuantizedMatrix
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array

_LARGEST = 448  # the largest value of e4m3
_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_SMALLEST_NORMAL_FLOAT16, _SMALLEST_FLOAT16 = 2**-14, 2**-24


def quantize(
    matrices: Sequence[Array], inputs: InputStatistics, scheme: Scheme, dtype: str
) -> list[QuantizedMatrix]:
    """Round each weight to the nearest FP8 value, with one scale for all the matrices."""
    peak = max(max(-float(matrix.min()), float(matrix.max())) for matrix in matrices)
    scale, input_scale = _scale_for(peak, dtype), _scale_for(inputs.peak, dtype)
    return [
        QuantizedMatrix(_codes(matrix, scale), scale[None], input_scale, _VALUES)
        for matrix in matrices
    ]


def kv_cache_scale(peak: float) -> Array:
    """Return the KV cache's scale. A float format gains nothing from a scale below 1."""
    return np.array([max(peak, _LARGEST)], np.float32) / np.float32(_LARGEST)


def _scale_for(peak: float, dtype: str) -> Array:
    """Return the scale, as [1], that maps `peak` to the largest FP8 value."""
    scale = np.array([peak or _LARGEST], np.float32) / np.float32(_LARGEST)
    if dtype == "float16" and scale[0] < _SMALLEST_NORMAL_FLOAT16:
        # An engine casts scales to the model's dtype. Round up now to a value that float16 holds.
        scale = np.ceil(scale / _SMALLEST_FLOAT16) * _SMALLEST_FLOAT16
    return scale


def _codes(values: Array, scale: Array) -> Array:
    # Multiplying by 1 / scale would round some ties the other way.
    scaled = torch.from_numpy(values / scale).clamp_(-_LARGEST, _LARGEST)  # e4m3 has no infinity
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
