"""INT4 weights in groups, rounded with GPTQ. There are no zero points."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from llmconv.quantize.gptq import Grid, round_matrices
from llmconv.quantize.statistics import InputStatistics
from llmconv.quantize.types import QuantizedMatrix
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array

_LOWEST, _HIGHEST = -8, 7
_CLIPS = torch.linspace(1.02, 0.82, 12)  # fractions of the unclipped scale to try


def quantize(
    matrices: Sequence[Array], inputs: InputStatistics, scheme: Scheme, dtype: str
) -> list[QuantizedMatrix]:
    """Quantize matrices that read the same input. `dtype` is the model's."""
    assert scheme.group_size is not None
    candidates = partial(_candidates, dtype=getattr(torch, dtype))
    grid = Grid(scheme.group_size, _round_, candidates, most_correction=1)
    rounded = round_matrices(matrices, inputs, grid)
    return [QuantizedMatrix(doubled >> 1, scales) for doubled, scales in rounded]


def _round_(values: Tensor) -> Tensor:
    return values.round_().clamp_(_LOWEST, _HIGHEST)


def _candidates(groups: Tensor, dtype: torch.dtype) -> Tensor:
    """Runtimes round the scales to the model's dtype, so only such values are tried.

    A negative scale would let -8 serve every group's largest weight. But one of vLLM's kernels
    reads scales as unsigned numbers, and silently computes noise.
    """
    widest = torch.maximum(groups.amax(-1) / _HIGHEST, groups.amin(-1) / _LOWEST)
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps if dtype == torch.float16 else 1e-30
    return (widest * _CLIPS.to(widest.device)[:, None, None]).clamp_min(smallest).to(dtype).float()
