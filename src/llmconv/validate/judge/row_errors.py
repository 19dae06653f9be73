"""Measures how far stored rows are from the reference's, and whether rounding explains that.

Errors are measured in steps. A step is the dtype's largest relative spacing times the row's length
(its L2 norm).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmconv.validate.golden.weights import SPACING
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array

_FLOAT32_ERROR = 2e-5  # of a row's length: from computing and storing the sketch
_SIGMAS = 7
REFOLDED = 1 / 8  # for a fold that was rounded to a finer dtype than the reference's
_LARGEST_BIAS = 1 / 4  # in steps: rounding DoRA's or IA3's factors to 16 bits can bias a tensor
_STOCHASTIC_ROW = 1 / 4  # the variance in a row whose every value lies halfway between two

# A tensor's origin, whether it is not an embedding table, and how many adapters change it.
Kind = tuple[str, bool, int]


@dataclass(frozen=True)
class Noise:
    variance: float = 0.0  # of a row's error, in squared steps
    flip_rate: float = 0.0  # the share of values that are rounded the other way


@dataclass(frozen=True)
class RowErrors:
    """One pairing, measured against the reference in one dtype."""

    pairing: Pairing
    dtype: str

    @property
    def origin(self) -> str | None:
        """The tensor's origin, or None if these rows have exactly one correct value."""
        reference = self.pairing.reference
        if reference is None:
            return None
        if reference.entry.origin != "stored":
            return reference.entry.origin
        return "stored" if self.dtype == "bfloat16" and self.dtype in reference.sketches else None

    @property
    def kind(self) -> Kind | None:
        if self.origin is None or self.pairing.reference is None:
            return None
        entry = self.pairing.reference.entry
        return self.origin, entry.kind not in ("tokens", "positions"), entry.merges

    @cached_property
    def lengths(self) -> Array:
        """Each row's length. A vector's values get at least their median: some nearly cancel."""
        stored = self.pairing.stored
        norms = np.nan_to_num(stored.norms[self.pairing.rows].astype(np.float64), posinf=0)
        return np.maximum(norms, np.median(norms) if stored.width == 1 else 0)

    @cached_property
    def excess(self) -> Array:
        """Each row's error: zero if float32 arithmetic explains it, and infinite for a NaN."""
        pairing, stored = self.pairing, self.pairing.stored
        floor = _FLOAT32_ERROR * self.lengths + 1e-8 * np.abs(pairing.expected("float32")).max()
        if (stored.dtype == "float16" or stored.was_float16) and pairing.reference is not None:
            floor += 2**-23 * math.sqrt(stored.width)  # its smallest values are spaced coarsely
        errors = np.nan_to_num(np.abs(pairing.errors(self.dtype)), nan=np.inf, posinf=np.inf)
        return np.where(errors <= floor, 0, errors)

    @cached_property
    def steps(self) -> Array:
        return np.asarray(SPACING.get(self.dtype, 0) * self.lengths + 1e-30)

    @cached_property
    def squares(self) -> Array:
        return np.square(np.minimum(self.excess / self.steps, 1e3))

    def wrong(self, noise: Noise) -> Array:
        """Return a mask of the rows whose error this much rounding noise cannot explain."""
        variance = noise.variance
        if not variance or self.dtype not in SPACING:
            return np.asarray(self.excess > 0)
        stored, rows, lengths = self.pairing.stored, self.pairing.rows, self.lengths + 1e-30
        flip = 2 * np.fmin(stored.peaks[rows] / lengths, 1)  # a value or two, rounded the other way
        # A rounded factor on the whole row, as in DoRA, moves the sketch in proportion to itself.
        spread = np.hypot(1, np.fmin(np.abs(stored.sketch.rows[rows]) / lengths, _SIGMAS))
        limit = np.minimum(_SIGMAS * variance**0.5 * spread + flip, 3 * math.sqrt(stored.width))
        wrong, count = self.excess > limit * self.steps, len(rows)
        # Small errors in many rows, as from a faint adapter, show only in their mean or number.
        mean = variance * (1 + 8 * math.sqrt(2 / count)) + 2 * flip.max() ** 2 / count
        touched = -count * math.expm1(-noise.flip_rate * stored.width)
        too_large = self.squares[~wrong].sum() > mean * count
        too_many = np.count_nonzero(self.excess[~wrong]) > touched + _SIGMAS * touched**0.5 + 3
        all_wrong = too_large or too_many or self._is_scaled(~wrong, self.dtype)
        return np.asarray(self.excess > 0 if all_wrong else wrong)

    @property
    def is_rounded(self) -> bool:
        """Whether the reference has values here that this dtype cannot hold."""
        reference = self.pairing.reference
        return bool(reference and self.dtype in reference.entry.rounded_in)

    @cached_property
    def nearest_variance(self) -> float:
        """The variance of the error when the reference is rounded to the nearest value."""
        moved = self.pairing.expected(self.dtype) - self.pairing.expected("float32")
        return float(np.square(np.nan_to_num(moved / self.steps, posinf=0, neginf=0)).mean())

    @cached_property
    def unrounded_squares(self) -> Array:
        errors = np.nan_to_num(np.abs(self.pairing.errors("float32")), nan=np.inf, posinf=np.inf)
        return np.asarray(np.square(np.minimum(errors / self.steps, 1e3)))

    @cached_property
    def stochastic_variance(self) -> float:
        """The largest variance that unbiased rounding can have, on average over these rows.

        A value at a distance d from its nearer neighbour gets a variance of d * (step - d).
        """
        assert self.pairing.reference is not None
        entry, nearest = self.pairing.reference.entry, min(self.nearest_variance, 1 / 8)
        # The mean square of a step: 0.54 for spread values, and up to 1 for a norm's.
        step = 0.6 if entry.width > 1 and entry.kind not in ("norm", "other") else 1
        once = math.sqrt(step * nearest) - nearest + _FLOAT32_ERROR / SPACING[self.dtype]
        return once * max(1, entry.merges) + REFOLDED * (entry.origin == "folded")

    def wrong_after_stochastic_rounding(self) -> Array:
        stored, squares = self.pairing.stored, self.unrounded_squares
        flip = 2 * np.fmin(stored.peaks[self.pairing.rows] / (self.lengths + 1e-30), 1)
        most = _SIGMAS * max(_STOCHASTIC_ROW, self.stochastic_variance) ** 0.5
        wrong, count = squares > min(most, 3 * math.sqrt(stored.width)) ** 2, len(squares)
        total = self.stochastic_variance * (count + 8 * math.sqrt(2 * count)) + 2 * flip.max() ** 2
        all_wrong = squares[~wrong].sum() > total or self._is_scaled(~wrong, "float32")
        return np.asarray(self.excess > 0 if all_wrong else wrong)

    def _is_scaled(self, among: Array, dtype: str) -> bool:
        """Return whether the errors are proportional to the values, beyond chance."""
        values = (self.pairing.expected(dtype) / (self.lengths + 1e-30))[among]
        errors = (self.pairing.errors(dtype) / self.steps)[among]
        if len(values) < 16 or not (size := values @ values):
            return False
        slope = errors @ values / size
        chance = np.linalg.norm((errors - slope * values) * values) / size
        return bool(abs(slope) > _LARGEST_BIAS + _SIGMAS * chance)
