"""Rounds activations as the kernels do, and keeps count of how well they fit their scales."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from llmconv.schemes import NVFP4, Format

LARGEST_FP8 = 448  # of e4m3
_SMALLEST_FP8 = 2**-9
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of e2m1, by code
_FP4_PAIRS = torch.cartesian_prod(*[torch.cat([_FP4_VALUES, -_FP4_VALUES])] * 2).flip(1)  # by byte
# The largest value that a scale of 1 can reach. In NVFP4, that scale multiplies an FP8 one.
_RANGES = {"fp8": LARGEST_FP8, "int8": 127, "fp4": 6 * LARGEST_FP8}
_ONE_STEP = 1 + 1 / 16  # clamping by less than this is no worse than rounding
_TINY = 1e-30


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).clamp_(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn).float().mul_(scale)


def fp8_steps(weights: Tensor, scale: Tensor) -> Tensor:
    """Return the FP8 step at each weight. e4m3 has eight codes per power of two, down to 2**-6."""
    exponents = torch.frexp((weights / scale).abs().clamp(2**-6, LARGEST_FP8)).exponent
    return torch.exp2(exponents - 4.0) * scale.abs()


def _fp4_steps(values: Tensor, scale: Tensor) -> Tensor:
    """Return the FP4 step at each value: half of the scale below 2, and twice the scale from 4."""
    sizes = values.abs()
    return torch.where(
        sizes < 2 * scale, scale / 2, torch.where(sizes < 4 * scale, scale, 2 * scale)
    )


def nvfp4_steps(weights: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    """Return the step at each weight. `scales` has each weight's whole stored scale."""
    # A quantizer may map a group's largest weight to the code 4, and not to 6.
    fair = largest_in_groups(weights, NVFP4.group_size) / 4 * (1 + 1 / 8)
    coarseness = 6 * _SMALLEST_FP8 * global_scale.abs()
    return _fp4_steps(weights, torch.minimum(scales.abs(), fair)) + coarseness


def fp4_values(pairs: Tensor) -> Tensor:
    """Unpack rows of bytes. Column 2j is in the low four bits of byte j."""
    return functional.embedding(pairs.int(), _FP4_PAIRS).flatten(1)


def largest_in_groups(x: Tensor, size: int | None) -> Tensor:
    """Return, for each value, the largest magnitude in its group. Without a size, in its row."""
    size, width = size or x.shape[1], x.shape[1]
    groups: Tensor = functional.pad(x.abs(), (0, -width % size)).unflatten(1, (-1, size))
    return groups.amax(2).repeat_interleave(size, 1)[:, :width]


def rounded_to(number_format: Format, x: Tensor, scale: Tensor | None = None) -> Tensor:
    """Round x, which is [tokens, ...]. Without a scale, compute the scales as the kernel would."""
    if scale is None:
        is_one = number_format.has_tensor_scale
        largest = x.abs().max() if is_one else largest_in_groups(x, number_format.group_size)
        scale = largest.clamp_min(_TINY) / _RANGES[number_format.name]
    if number_format == NVFP4:
        scale = to_fp8(largest_in_groups(x, NVFP4.group_size) / 6, scale)
        codes = (x / scale.clamp_min(_TINY)).clamp_(-6, 6)
        steps = _fp4_steps(codes, torch.ones(()))
        return codes.div_(steps).round_().mul_(steps).mul_(scale)  # a tie goes to the even code
    if number_format.is_float:
        return to_fp8(x, scale)
    return (x / scale).round_().clamp_(-128, 127).mul_(scale)


@dataclass(eq=False)
class StaticScale:
    """A calibrated activation scale, with statistics of the values that it has rounded."""

    name: str
    layer: int
    format: Format
    read: Callable[[], Tensor]  # called when it is first needed
    of_cache: bool = False
    # For an expert: this projection's scales in all the layer's experts. Kernels use the largest.
    of_experts: list["StaticScale"] = field(default_factory=list, repr=False)
    peak: float = 0
    tokens: int = 0
    saturated_tokens: int = 0
    energy: float = 0
    clipped_energy: float = 0

    @cached_property
    def scale(self) -> Tensor:
        return self.read()

    @cached_property
    def _applied(self) -> Tensor:
        return max((each.scale for each in self.of_experts or [self]), key=float)

    @property
    def part(self) -> str:
        return "attention" if "attn" in self.name or "attention" in self.name else "mlp"

    @cached_property
    def limit(self) -> float:
        return float(self.scale) * _RANGES[self.format.name]

    def is_a_copy_of(self, other: "StaticScale") -> bool:
        """Return whether this is the other scale, perhaps on another rank. K and V share one."""
        same_module = self.name.partition(" ")[0] == other.name.partition(" ")[0]
        return self.limit == other.limit and (same_module or (self.of_cache and other.of_cache))

    def met_the_same_as(self, other: "StaticScale") -> bool:
        return self.peak > 0 and (self.peak, self.energy) == (other.peak, other.energy)

    def __call__(self, x: Tensor) -> Tensor:
        """Round x, which is [tokens, ...], and update the statistics."""
        if not len(x):
            return x
        sizes = x.abs().flatten(1)
        peaks = sizes.amax(1)
        self.peak, self.tokens = max(self.peak, float(peaks.max())), self.tokens + len(x)
        self.saturated_tokens += int((peaks > _ONE_STEP * self.limit).sum())
        self.energy += float(torch.linalg.vector_norm(sizes)) ** 2
        self.clipped_energy += float(torch.linalg.vector_norm(sizes.sub_(self.limit).relu_())) ** 2
        return rounded_to(self.format, x, self._applied)
