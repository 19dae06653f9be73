"""Looks for a pattern in the errors of weights that are quantized in groups.

GPTQ may move any one value by more than a step, so limits on single values are wide. But honest
errors have no mean, and do not follow the weights, in any row, column or group. All values here are
in steps.
"""

import numpy as np
import torch
from torch import Tensor

from llmconv.weights.dtypes import Array

UNCLIPPED_STEPS = 7 * 2 / 3  # a group's largest weight is 7 steps, and may lose a third
_SIGMAS = 7
_WIDEST_NOISE = 2 / 12**0.5  # of one error: twice that of rounding to the nearest
# What honest errors may show beyond chance, since weights are not spread evenly within a step.
_OFFSET, _OFFSET_OF_FEW = 0.04, 0.12
_SLOPE, _SLOPE_OF_A_ROW, _SHRINKAGE_OF_A_COLUMN = 0.008, 0.05, 0.3


class Bias:
    """Takes one matrix's errors a block of rows at a time."""

    def __init__(self, rows: int, width: int, group_size: int, shards: int) -> None:
        self._group_size, self._shards = group_size, shards
        self._wrong = np.zeros(rows, bool)
        # By column. Each has a sum, a sum of squares, and what the sum is a share of.
        self._offsets, self._slopes = torch.zeros(2, 3, width, dtype=torch.float64)
        self._shrinkage = torch.zeros(2, width, dtype=torch.float64)

    def add(self, rows: Array, errors: Tensor, weights: Tensor) -> None:
        errors, sizes = errors.nan_to_num(0, 0, 0), weights.nan_to_num(0, 0, 0).abs()
        unclipped = weights.nan_to_num(0, 0, 0) * (sizes <= UNCLIPPED_STEPS)
        # The smallest weights round to zero, so their errors do follow them.
        is_telling = (sizes > 1) & (sizes <= UNCLIPPED_STEPS)
        telling = errors * is_telling
        offsets = torch.stack([telling, telling.square(), is_telling.float()])
        lean, energy = errors * unclipped, unclipped.square()
        self._offsets += offsets.sum(1)
        self._slopes += torch.stack([lean.sum(0), lean.square().sum(0), energy.sum(0)])
        self._shrinkage += torch.stack([(part * (sizes > 0.5)).sum(0) for part in (lean, energy)])

        by_group = offsets.unflatten(2, (-1, self._group_size)).sum(3)
        wrong = _is_off(by_group, _OFFSET_OF_FEW).any(1) | _is_off(by_group.sum(2), _OFFSET)
        lean, energy = ((part * is_telling).sum(1) for part in (lean, energy))
        wrong |= lean.abs() > _SIGMAS * _WIDEST_NOISE * energy.sqrt() + _SLOPE_OF_A_ROW * energy
        self._wrong[rows] = wrong.numpy()

    def wrong_rows(self) -> Array:
        """Return a mask of the rows that show a pattern. One along the columns marks them all."""
        lean, energy = self._shrinkage
        chance = _SIGMAS * _WIDEST_NOISE * energy.sqrt()
        is_lost = (-lean > chance + _SHRINKAGE_OF_A_COLUMN * energy).any()  # zeroed or swapped
        is_off = _is_off(self._offsets, _OFFSET_OF_FEW).any()
        for size in (self._group_size, self._offsets.shape[1] // self._shards):
            offsets, slopes = (
                sums.unflatten(1, (-1, size)).sum(2) for sums in (self._offsets, self._slopes)
            )
            # Some groups of columns have mostly small weights, which do shrink.
            margin = _SLOPE_OF_A_ROW if size < self._offsets.shape[1] // self._shards else _SLOPE
            is_off |= _is_off(offsets, _OFFSET).any() | _is_tilted(slopes, margin).any()
        return np.asarray(self._wrong | bool(is_lost | is_off))


def _is_off(sums: Tensor, margin: float) -> Tensor:
    total, squares, count = sums
    spread = (squares - total.square() / count.clamp_min(1)).maximum(count / 12)
    return torch.gt(total.abs(), _SIGMAS * spread.sqrt() + margin * count)


def _is_tilted(sums: Tensor, margin: float) -> Tensor:
    total, squares, energy = sums
    return torch.gt(total.abs(), (_SIGMAS - 1) * squares.sqrt() + margin * energy)


def is_shifted(errors: Array, steps: Array) -> bool:
    """Return whether sketches show that every weight is off by the same part of a step.

    By row, `errors` are those of the sketch, and `steps` is the sketch of the row's step sizes.
    """
    if not (size := float(steps @ steps)) > 0 or len(steps) < 32:
        return False
    shift = float(errors @ steps) / size
    chance = float(np.linalg.norm((errors - shift * steps) * steps)) / size
    return abs(shift) > (_SIGMAS - 1) * chance + 2 * _OFFSET
