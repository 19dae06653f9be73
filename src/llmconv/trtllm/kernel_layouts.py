"""Detect and undo the GPU-specific layouts in which NVIDIA's --use_weight_only stores weights."""

from functools import lru_cache

import torch
from torch import Tensor

from llmconv.kernels import HOPPER, MOST_GPUS
from llmconv.weights.source import TensorSource
from llmconv.weights.torch_io import read_tensor

_LAYOUTS = (MOST_GPUS, HOPPER)
# A limit on the mean quantized magnitude, as a share of the largest. Real weights average under
# 0.5. Plain signed values, misread as offset ones, average near 0.75.
_LARGEST_MEAN = 0.6


def of(rank: TensorSource, bits: int) -> str:
    """Return the likelier layout. Use this only if the weights will then be compared."""
    return min(_LAYOUTS, key=_short_rows(rank, bits).__getitem__)


def proven(rank: TensorSource, bits: int) -> str | None:
    """Return the layout if the quantized values fit exactly one, and otherwise None."""
    names = _matrices(rank)
    shapes = [rank.tensors[name].shape for name in names]
    if not names or any(inputs % 64 or outputs % 2 for inputs, outputs in shapes):
        return None  # both layouts are made of tiles of this size
    sizes = read_codes(read_tensor(rank, names[0]), bits, HOPPER).float().abs()
    if sizes.mean() > _LARGEST_MEAN * 2 ** (bits - 1):  # the values lack the offset of both layouts
        return None
    fitting = [layout for layout, count in _short_rows(rank, bits).items() if not count]
    return fitting[0] if len(fitting) == 1 else None


@lru_cache(maxsize=1)
def _short_rows(rank: TensorSource, bits: int) -> dict[str, int]:
    """Count, for each layout, the output rows that do not reach the largest quantized value.

    No file records the layout. But quantization scales each row's largest weight to the largest
    value, so in the right layout every nonzero row reaches it. The counts come from the first
    matrix in which any row falls short.
    """

    def count(stored: Tensor, layout: str) -> int:
        largest = read_codes(stored, bits, layout).short().abs().amax(1)
        return int(((largest > 0) & (largest < 2 ** (bits - 1) - 1)).sum())

    for name in _matrices(rank):
        stored = read_tensor(rank, name)
        counts = {layout: count(stored, layout) for layout in _LAYOUTS}
        if any(counts.values()):
            return counts
    return dict.fromkeys(_LAYOUTS, 0)


def _matrices(rank: TensorSource) -> list[str]:
    tensors = rank.tensors.items()
    return sorted(name for name, info in tensors if info.dtype == "I8" and len(info.shape) == 2)


def read_codes(stored: Tensor, bits: int, layout: str) -> Tensor:
    """Unpack [inputs, outputs * bits / 8] to [outputs, inputs], undoing NVIDIA's four steps."""
    inputs, per_word = len(stored), 32 // bits
    values = stored.view(torch.uint8).flatten()
    if bits == 4:
        values = torch.stack([values & 15, values >> 4], 1)
    # Values are stored unsigned, with the even positions of each 32-bit word before the odd ones.
    values = (values.short() - 2 ** (bits - 1)).to(torch.int8)
    values = values.view(-1, 2, per_word // 2).transpose(1, 2)
    if layout == MOST_GPUS:  # neighbouring outputs are interleaved, 64 inputs at a time
        values = values.reshape(-1, inputs // 64, 16 // bits, 64).transpose(1, 2)
    # In each run of four words, a word has two inputs from every eight.
    runs: Tensor = values.reshape(-1, 4, per_word // 2, 2)
    return runs.transpose(1, 2).reshape(-1, inputs)
