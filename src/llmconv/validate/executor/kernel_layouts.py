"""Undoes the orders in which NVIDIA's --use_weight_only stores codes for one GPU's kernels."""

from functools import lru_cache

import torch
from torch import Tensor

from llmconv.weights.source import TensorSource
from llmconv.weights.torch_io import read_tensor

MOST_GPUS, HOPPER = "compute capability 7.5 to 8.9, or 12.0", "compute capability 9.0"


@lru_cache(maxsize=1)
def of(rank: TensorSource, bits: int) -> str:
    """Nothing records the layout. In the right one, every output has an extreme code."""
    name = next(name for name, info in rank.tensors.items() if info.dtype == "I8")
    stored = read_tensor(rank, name)

    def full_rows(layout: str) -> int:
        largest = read_codes(stored, bits, layout).short().abs().amax(1)
        return int((largest >= 2 ** (bits - 1) - 1).sum())

    return max((MOST_GPUS, HOPPER), key=full_rows)


def read_codes(stored: Tensor, bits: int, layout: str) -> Tensor:
    """From [inputs, outputs * bits / 8] to [outputs, inputs], by the four steps in reverse."""
    inputs, per_word = len(stored), 32 // bits
    values = stored.view(torch.uint8).flatten()
    if bits == 4:
        values = torch.stack([values & 15, values >> 4], 1)
    # Unsigned, and with the even places of each 32-bit word before the odd ones.
    values = (values.short() - 2 ** (bits - 1)).to(torch.int8)
    values = values.view(-1, 2, per_word // 2).transpose(1, 2)
    if layout == MOST_GPUS:  # neighbouring outputs take turns, 64 inputs at a time
        values = values.reshape(-1, inputs // 64, 16 // bits, 64).transpose(1, 2)
    # In each run of four words, a word has two inputs from every eight.
    runs: Tensor = values.reshape(-1, 4, per_word // 2, 2)
    return runs.transpose(1, 2).reshape(-1, inputs)
