"""Looks for a pattern in the errors of weights that were not simply rounded to the nearest.

GPTQ may move any one value by more than a step, so limits on single values are wide. But honest
errors have no mean, and do not follow the weights, in any row, column or group. All values here are
in the steps of INT4, which are a seventh of a group's largest weight.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llmconv.weights.dtypes import Array

UNCLIPPED_STEPS = 7 * 2 / 3  # a group's largest weight is 7 steps, and may lose a third
_SIGMAS = 7
_SPREAD, _USUAL_CLIPPING = 2.7, 0.1  # a weight's standard deviation; the share that clipping takes
_WIDEST_NOISE = 2 / 12**0.5  # of one error: twice that of rounding to the nearest
# What honest errors may show beyond chance, since weights are not spread evenly within a step.
_OFFSET, _OFFSET_OF_FEW = 0.04, 0.12
_SLOPE, _SLOPE_OF_A_ROW, _SHRINKAGE_OF_A_COLUMN = 0.008, 0.05, 0.3
# In small groups, or with unbounded corrections, one large error can shift a whole group. Slopes
# are steeper too: on SmolLM2-135M, one matrix reaches 0.01, and all matrices together 0.005.
_SMALL_GROUP, _SMALL_IF_UNBOUNDED = 16, 32
_STEEPER_SLOPE, _SLOPE_OF_ALL = 0.015, 0.01
_SHARE_OF_SCATTER = 0.6  # llm-compressor's GPTQ reaches 0.37 in a row of SmolLM2-135M
_QUIETEST = 1.25  # the variance in GPTQ's first column, as a multiple of nearest rounding's


class Bias:
    """Takes one matrix's errors a block of rows at a time."""

    def __init__(
        self, rows: int, width: int, group_size: int | None, shards: int, is_bounded: bool
    ) -> None:
        """`is_bounded` says that no error is much more than a step, in any row or column."""
        self._shard_width, self._is_bounded = width // shards, is_bounded
        self._group_size = math.gcd(group_size or 0, self._shard_width)
        self._wrong = np.zeros(rows, bool)
        # By column. Each has a sum, a sum of squares, and what the sum is a share of.
        self._offsets, self._slopes = torch.zeros(2, 3, width, dtype=torch.float64)
        self._shrinkage = torch.zeros(4, width, dtype=torch.float64)  # as _sums_of_fit has them
        self._noise = torch.zeros(2, width, dtype=torch.float64)  # found, and of nearest rounding
        self._weights = torch.zeros(width, dtype=torch.float64)  # their sum

    def add(self, rows: Array, errors: Tensor, weights: Tensor, steps: Tensor) -> None:
        """`steps` are the distances between the codes that the matrix really has."""
        errors, weights, steps = (part.nan_to_num(0, 0, 0) for part in (errors, weights, steps))
        sizes = weights.abs()
        is_unclipped = sizes <= UNCLIPPED_STEPS
        # The smallest weights round to zero, so their errors do follow them.
        is_telling = (sizes > 1) & is_unclipped
        telling, unclipped = errors * is_telling, weights * is_unclipped
        offsets = torch.stack([telling, telling.square(), is_telling.float()])
        lean = errors * unclipped
        self._offsets += offsets.sum(1)
        self._weights += weights.sum(0)
        self._slopes += torch.stack([lean.sum(0), lean.square().sum(0), unclipped.square().sum(0)])
        self._shrinkage += _sums_of_fit(errors, unclipped * (sizes > 0.5), 0)
        noise = (errors.square(), steps.square() / 12 + (weights / 256).square())
        self._noise += torch.stack([(part * is_unclipped).sum(0) for part in noise])

        by_group = offsets.unflatten(2, (-1, self._group_size)).sum(3)
        wrong = _is_off(by_group.sum(2), _OFFSET)
        if self._group_size > (_SMALL_GROUP if self._is_bounded else _SMALL_IF_UNBOUNDED):
            wrong |= _is_off(by_group, _OFFSET_OF_FEW).any(1)
        wrong |= self._leans(_sums_of_fit(errors, weights * is_telling, 1), _SLOPE_OF_A_ROW)
        self._wrong[rows] = wrong.numpy()

    @property
    def tilt(self) -> Tensor:
        """The sums that show how far the whole matrix's errors follow its weights."""
        return torch.sum(self._slopes, 1).float()

    def wrong_rows(self) -> Array:
        """Return a mask of the rows that show a pattern. One along the columns marks them all."""
        shrinks = self._shrinkage[0] < 0  # as a column does that was zeroed or swapped
        is_lost = (shrinks & self._leans(self._shrinkage, _SHRINKAGE_OF_A_COLUMN)).any()
        # Unbounded corrections for a column of outliers can shift another column as a whole.
        # So can bounded ones, if the rows share a large weight, which is then clipped in all.
        rows = len(self._wrong)
        shared = max(0, float(self._weights.abs().max()) / rows - _SIGMAS * _SPREAD / rows**0.5)
        margin = _OFFSET_OF_FEW + _USUAL_CLIPPING * shared
        is_off = _is_off(self._offsets, margin).any() & self._is_bounded
        slope = _SLOPE if self._is_bounded and self._group_size > _SMALL_GROUP else _STEEPER_SLOPE
        for size in (self._group_size, self._shard_width):
            offsets, slopes = (
                sums.unflatten(1, (-1, size)).sum(2) for sums in (self._offsets, self._slopes)
            )
            # Some groups of columns have mostly small weights, which do shrink.
            margin = _SLOPE_OF_A_ROW if size < self._shard_width else slope
            is_off |= _is_off(offsets, _OFFSET).any() | _is_tilted(slopes, margin).any()
        # GPTQ's first column gets no correction. The noise of other weights is in every column.
        found, nearest = self._noise
        most = _QUIETEST + _SIGMAS / len(self._wrong) ** 0.5
        is_noisy = not self._is_bounded and bool((found > most * nearest).all())
        return np.asarray(self._wrong | bool(is_lost | is_off) | is_noisy)

    def _leans(self, sums: Tensor, margin: float) -> Tensor:
        """Return where the errors follow the weights, by more than `margin` and chance."""
        lean, energy, squares, count = sums
        leans: Tensor = lean.abs() > _SIGMAS * _WIDEST_NOISE * energy.sqrt() + margin * energy
        if self._is_bounded:
            return leans
        # A few rows and columns are then far noisier, and some of that noise follows the weights.
        scatter = (squares - lean.square() / energy) / (count - 1).clamp_min(1)
        sigmas = (_SHARE_OF_SCATTER * count.sqrt()).clamp_min(_SIGMAS - 1)
        return leans & torch.gt(lean.abs(), sigmas * (scatter.clamp_min(0) * energy).sqrt())


def _sums_of_fit(errors: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Return the sums for fitting the errors to the weights, of which zeros do not count."""
    counts = weights != 0
    terms = (errors * weights, weights.square(), errors.square() * counts, counts.float())
    return torch.stack([term.sum(axis) for term in terms])


def _is_off(sums: Tensor, margin: float) -> Tensor:
    total, squares, count = sums
    spread = (squares - total.square() / count.clamp_min(1)).maximum(count / 12)
    return torch.gt(total.abs(), _SIGMAS * spread.sqrt() + margin * count)


def _is_tilted(sums: Tensor, margin: float) -> Tensor:
    total, squares, energy = sums
    return torch.gt(total.abs(), (_SIGMAS - 1) * squares.sqrt() + margin * energy)


def are_all_tilted(tilts: Sequence[Tensor]) -> bool:
    """Return whether matrices are scaled alike, by too little to prove in any one of them."""
    return bool(tilts) and bool(_is_tilted(torch.stack(list(tilts)).sum(0), _SLOPE_OF_ALL))


def is_shifted(errors: Array, steps: Array) -> bool:
    """Return whether sketches show that every weight is off by the same part of a step.

    By row, `errors` are those of the sketch, and `steps` is the sketch of the row's step sizes.
    """
    if not (size := float(steps @ steps)) > 0 or len(steps) < 32:
        return False
    shift = float(errors @ steps) / size
    chance = float(np.linalg.norm((errors - shift * steps) * steps)) / size
    return abs(shift) > (_SIGMAS - 1) * chance + 2 * _OFFSET
