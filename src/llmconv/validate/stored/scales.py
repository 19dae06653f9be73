"""Rounds activations as an engine does, and keeps count of how well they fit their scales."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from llmconv.schemes import Format

LARGEST_FP8 = 448  # of e4m3
_ONE_STEP = 1 + 1 / 16  # clamping by less than this is no worse than rounding


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).clamp_(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn).float().mul_(scale)


@dataclass
class StaticScale:
    """A calibrated activation scale, with statistics of the values that it has rounded."""

    name: str
    layer: int
    format: Format  # of 8 bits
    read: Callable[[], Tensor]  # called when it is first needed
    of_cache: bool = False
    peak: float = 0
    tokens: int = 0
    saturated_tokens: int = 0
    energy: float = 0
    clipped_energy: float = 0

    @cached_property
    def scale(self) -> Tensor:
        return self.read()

    @property
    def part(self) -> str:
        return "mlp" if ".mlp." in self.name else "attention"

    @property
    def limit(self) -> float:
        return float(self.scale) * (LARGEST_FP8 if self.format.is_float else 127)

    def is_a_copy_of(self, other: "StaticScale") -> bool:
        """Return whether this is the other scale, perhaps on another rank. K and V share one."""
        same_module = self.name.partition(" ")[0] == other.name.partition(" ")[0]
        return self.limit == other.limit and (same_module or (self.of_cache and other.of_cache))

    def met_the_same_as(self, other: "StaticScale") -> bool:
        return self.peak > 0 and (self.peak, self.energy) == (other.peak, other.energy)

    def __call__(self, x: Tensor) -> Tensor:
        """Round x, which is [tokens, ...], and update the statistics."""
        sizes = x.abs().flatten(1)
        peaks = sizes.amax(1)
        self.peak, self.tokens = max(self.peak, float(peaks.max())), self.tokens + len(x)
        self.saturated_tokens += int((peaks > _ONE_STEP * self.limit).sum())
        self.energy += float(torch.linalg.vector_norm(sizes)) ** 2
        self.clipped_energy += float(torch.linalg.vector_norm(sizes.sub_(self.limit).relu_())) ** 2
        if self.format.is_float:
            return to_fp8(x, self.scale)
        return (x / self.scale).round_().clamp_(-128, 127).mul_(self.scale)
