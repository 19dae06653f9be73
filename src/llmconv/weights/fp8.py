"""Static FP8 with one scale for a tensor, in the float32 arithmetic of NVIDIA's tools."""

import numpy as np
import torch

from llmconv.errors import InputError
from llmconv.weights.dtypes import Array

LARGEST = 448  # that e4m3 can hold
_SMALLEST_NORMAL_FLOAT16, _SMALLEST_FLOAT16 = 2**-14, 2**-24


def peak_of(values: Array, name: str) -> float:
    peak = max(-float(values.min()), float(values.max()))  # a NaN makes both ends NaN
    if not np.isfinite(peak):
        raise InputError(
            f"{name} holds NaN or infinite values, so it cannot be quantized",
            cause="the training run diverged, or the file is damaged",
            fix="use an earlier checkpoint, or fetch the file again",
        )
    return peak


def scale_for(peak: float, dtype: str) -> Array:
    """[1]: the scale that maps `peak` to the largest code. `dtype` is the model's."""
    scale = np.array([peak or LARGEST], np.float32) / np.float32(LARGEST)
    if dtype == "float16" and scale[0] < _SMALLEST_NORMAL_FLOAT16:
        # An engine rounds its scales to the model's dtype, which holds one this small coarsely.
        scale = np.ceil(scale / _SMALLEST_FLOAT16) * _SMALLEST_FLOAT16
    return scale


def cache_scale_for(peak: float) -> Array:
    """A float format gains nothing from a smaller one, so NVIDIA's is never below 1."""
    return np.array([max(peak, LARGEST)], np.float32) / np.float32(LARGEST)


def encode(values: Array, scale: Array) -> Array:
    """The codes, as bytes. Multiplying by 1 / scale would round some ties the other way."""
    scaled = torch.from_numpy(values / scale).clamp_(-LARGEST, LARGEST)  # e4m3 has no infinity
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def decode(codes: Array, scale: Array) -> Array:
    values: Array = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy() * scale
    return values
