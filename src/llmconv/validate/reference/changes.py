"""Records what the adapters change in a tensor, and whether plain rounding would lose it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from llmconv.hf.live.weights import TORCH_DTYPES
from llmconv.validate.golden.sketch import direction
from llmconv.validate.golden.weights import SPACING, Change
from llmconv.validate.reference.weights import rounded
from llmconv.weights.dtypes import Array
from llmconv.weights.torch_io import row_blocks

_SAMPLED_VALUES, _FEWEST_ROWS, _MOST_ROWS = 1 << 18, 32, 128
_POWER_ITERATIONS = 8
_FLOAT32_NOISE = 1e-6  # of a value. An untrained DoRA moves the weights by about a tenth of this
_JUDGED_VALUES = 1 << 16
_HARMLESS_SHORTFALL = 0.03


class ChangedRows:
    """Collects rows that differ with and without the adapters, evenly from each block."""

    def __init__(self, shape: tuple[int, int], is_one_block: bool) -> None:
        wanted = min(max(_SAMPLED_VALUES // shape[1], _FEWEST_ROWS), _MOST_ROWS)
        blocks = 1 if is_one_block else len(list(row_blocks(shape)))
        self._from_each, self._seen = math.ceil(wanted / blocks), 0
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, before: Tensor, after: Tensor) -> None:
        if len(changed := (before != after).any(dim=1).nonzero()[:, 0]):
            rows = changed[:: math.ceil(len(changed) / self._from_each)]
            self._parts.append((rows + self._seen, before[rows], after[rows]))
        self._seen += len(after)

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def after(self) -> Tensor:
        return torch.cat([after for _, _, after in self._parts])

    def summary(self, dtypes: Sequence[str]) -> tuple[Array, dict[str, Array], Change | None]:
        """Return the sampled rows' indices, their sketches without the adapters, and the change."""
        rows, before, after = map(torch.cat, zip(*self._parts, strict=True))
        change = after - before
        if not change.norm() > _FLOAT32_NOISE * after.norm():
            return np.zeros(0, np.int64), {}, None
        along = _main_direction(change).double()
        bases = {dtype: rounded(before, dtype) for dtype in ("float32", *dtypes)}
        sketches = {d: (base @ direction(len(along))).numpy() for d, base in bases.items()}
        projected = {d: (base.double() @ along).numpy() for d, base in bases.items()}
        values, lengths = (change.double() @ along).numpy(), change.norm(dim=1).numpy()
        return rows.numpy(), sketches, Change(along.numpy(), projected, values, lengths)


def _main_direction(change: Tensor) -> Tensor:
    """Approximate the change's first right singular vector, in the golden file's float16."""
    unit = change / change.abs().max()
    along = unit[unit.norm(dim=1).argmax()]
    for _ in range(_POWER_ITERATIONS):
        along = (unit @ along) @ unit
        along *= math.sqrt(len(along)) / along.norm()
    return along.half()


@dataclass
class RoundingErrors:
    """Tells whether rounding to the nearest value of a dtype would erase part of a fine-tune.

    Ordinary weights fall anywhere between two values of the dtype, so their errors have a mean
    square of 1/12 squared steps. Weights that training barely moved off such values have less.
    """

    dtype: str
    _shortfalls: list[tuple[float, int]] = field(default_factory=list)  # each sum, and its count

    def add(self, values: Tensor) -> None:
        values = values.flatten()[:: math.ceil(values.numel() / _JUDGED_VALUES)]
        errors, sizes = (values - rounded(values, self.dtype)).abs(), values.abs()
        is_normal = sizes > torch.finfo(TORCH_DTYPES[self.dtype]).tiny
        counted = is_normal & (errors > _FLOAT32_NOISE * sizes) & errors.isfinite()
        steps = SPACING[self.dtype] * sizes[counted].log2().floor().exp2()
        shortfalls = 1 - 12 * (errors[counted] / steps).square()
        self._shortfalls.append((float(shortfalls.sum()), len(shortfalls)))

    @property
    def are_lossy(self) -> bool:
        """Whether the errors are smaller than chance allows, in any one tensor or overall."""
        overall = tuple(map(sum, zip((0, 0), *self._shortfalls, strict=True)))
        tests = [(overall, 3), *((each, 5) for each in self._shortfalls)]
        return any(
            total > _HARMLESS_SHORTFALL * count + sigmas * math.sqrt(0.8 * count)
            for (total, count), sigmas in tests
        )
