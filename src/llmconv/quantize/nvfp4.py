"""NVFP4 weights, rounded with GPTQ.

A weight is a 4-bit float (e2m1), times an FP8 scale for its group of 16, times a float32 scale for
the whole tensor.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from llmconv.quantize import e4m3
from llmconv.quantize.gptq import Grid, round_matrices
from llmconv.quantize.statistics import InputStatistics
from llmconv.quantize.types import QuantizedMatrix, largest_magnitude
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array

_LARGEST = 6
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, _LARGEST], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])  # by code
_CODES = np.zeros(256, np.uint8)  # by twice the value, as a byte
_CODES[(2 * _VALUES).astype(np.int8)[::-1]] = np.arange(16)[::-1]  # so 0 gets its positive code
# Multiples of the scale that maps a group's largest weight to 6. The grid has no 5, so a scale that
# maps that weight to 4 is often better.
_STRETCHES = torch.tensor([0.93, 1, 1.08, 1.3, 1.4, 1.5])
_SMALLEST_SCALE = 2**-9  # of e4m3
_FLOAT32_EXPONENT = 0x7F800000


def quantize(
    matrices: Sequence[Array], inputs: InputStatistics, scheme: Scheme, dtype: str
) -> list[QuantizedMatrix]:
    """Quantize matrices that read the same input. They share the tensor's scale."""
    assert scheme.group_size is not None
    peak = largest_magnitude(matrices)
    tensor_scale, input_scale = _tensor_scale(peak), _tensor_scale(inputs.peak)
    candidates = partial(_candidates, tensor_scale=float(tensor_scale[0]))
    grid = Grid(scheme.group_size, _round_, candidates, most_correction=0.5)
    return [
        QuantizedMatrix(
            _looked_up(_CODES, doubled.view(np.uint8)),
            e4m3.decode(e4m3.encode(scales / tensor_scale)),
            input_scale,
            partial(_looked_up, _VALUES),
            tensor_scale,
        )
        for doubled, scales in round_matrices(matrices, inputs, grid)
    ]


def _looked_up(table: Array, codes: Array) -> Array:
    found: Array = table[codes]
    return found


def _tensor_scale(peak: float) -> Array:
    largest = _LARGEST * e4m3.LARGEST
    return np.array([peak if peak > 1e-30 else largest], np.float32) / np.float32(largest)


def _round_(values: Tensor) -> Tensor:
    """Add and subtract a number so large that float32 keeps only e2m1's one bit of mantissa."""
    values.clamp_(-_LARGEST, _LARGEST)
    power = (values.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32).clamp_min_(1)
    return values.add_(power, alpha=1.5 * 2**22).sub_(power, alpha=1.5 * 2**22)


def _candidates(groups: Tensor, tensor_scale: float) -> Tensor:
    widest = groups.abs().amax(-1) / (_LARGEST * tensor_scale)
    tried = widest * _STRETCHES.to(widest.device)[:, None, None]
    return (
        tried.clamp_(_SMALLEST_SCALE, e4m3.LARGEST).to(torch.float8_e4m3fn).float() * tensor_scale
    )
