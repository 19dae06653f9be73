"""Compares every stored row of float weights with the reference's sketch of that row.

The reference is rounded to the subject's precision. A row may differ from it only by what rounding
explains, which depends on how the subject was made:

- A tensor that is only copied and cast has one correct value, and must have it.
- A tensor that an adapter or a fold computes may round the other way where the arithmetic differs
  in its last bits. That is rare after a float32 merge (llmconv's own is one), and common after a
  16-bit merge. A tool rounds all tensors of one kind alike, so the median tensor sets the rate that
  the others are allowed. Rounding never scales a whole tensor.
- After stochastic rounding, a value may be either of its two neighbours. The reference's distance
  from the nearer one predicts how many values go to the farther one.

Errors are measured in steps. A step is the dtype's largest relative spacing times the row's length
(its L2 norm). Rounding every value in a row once moves its sketch with a variance of about 0.043
squared steps.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmconv.results import WeightFault
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.weights import SPACING, ReferenceTensor
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array

_FLOAT32_ERROR = 2e-5  # of a row's length: from computing and storing the sketch
_ONE_ROUNDING = 0.043
_SIGMAS = 7
_MARGIN = 32  # times the median tensor's variance, since adapters change some tensors more
# The minimum and maximum of the allowed variance, by a tensor's origin. A copied tensor can differ
# only if it was cast to float16 and then to bfloat16.
_VARIANCE = {"stored": (0.0, 1 / 8), "computed": (2**-14, 1 / 2), "folded": (2**-14, 1 / 2)}
_MOST_AFTER_FLOAT32_MERGE = 2**-8
_REFOLDED = 1 / 8  # for a fold that was rounded to a finer dtype than the reference's
_LARGEST_BIAS = 1 / 4  # in steps: rounding DoRA's or IA3's factors to 16 bits can bias a tensor
_RARE_FLIPS = 2**-12  # the share of values that two float32 merges may round differently
_STOCHASTIC_ROW = 1 / 4  # the variance in a row whose every value lies halfway between two
_UNLIKE_NEAREST = 0.1  # of the variance by which stochastic and nearest rounding can differ
_TWO_DRAWS = 1.5  # the distance between two stochastic roundings, in units of either one's error
_SHOWN_RUNS = 8
_WAS_ROUNDED = "rounded", "is rounded to 16 bits, though the model has it in float32,"


@dataclass(frozen=True)
class WeightComparison:
    faults: list[WeightFault]
    wrong_rows: int
    values: int  # how many stored values were read
    # How far the correct rows are from the rounded reference, in units of its rounding error.
    # The bounds on logits grow with it: 0 makes them as tight as float32 allows.
    slack: float
    stochastic: list[Pairing]  # the pairings that may have been rounded stochastically
    is_nearest: bool  # nearly all values are the reference's, rounded to the nearest


# A tensor's origin, whether it is not an embedding table, and how many adapters change it.
_Kind = tuple[str, bool, int]


@dataclass(frozen=True)
class _Noise:
    variance: float = 0.0  # of a row's error, in squared steps
    flip_rate: float = 0.0  # the share of values that are rounded the other way


@dataclass(frozen=True)
class _Rows:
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
    def kind(self) -> _Kind | None:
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

    def wrong(self, noise: _Noise) -> Array:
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
        return once * max(1, entry.merges) + _REFOLDED * (entry.origin == "folded")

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


def compare_weights(
    golden: Golden, pairings: Sequence[Pairing], dtype: str, precision: str, rounding: str | None
) -> WeightComparison:
    """Compare every stored float row with the reference, and return the faults.

    `dtype` is that of most stored tensors. `precision` is the coarsest dtype that holds all values.
    `rounding` is "nearest" or "stochastic" for llmconv's own output, and None otherwise.
    """
    comparison = _compare(golden, pairings, dtype, precision, rounding)
    # A float16 copy of a bfloat16 merge has bfloat16 precision, but one damaged value hides that.
    # Comparing in the coarser dtype then blames that value, and not every adapted tensor.
    for coarser in golden.description.coverage.sketch_dtypes if comparison.faults else ():
        if SPACING[coarser] > SPACING.get(precision, 0):
            other = _compare(golden, pairings, dtype, coarser, rounding)
            comparison = other if 0 < other.wrong_rows < comparison.wrong_rows / 2 else comparison
    return comparison


def _compare(
    golden: Golden, pairings: Sequence[Pairing], dtype: str, precision: str, rounding: str | None
) -> WeightComparison:
    def in_best_dtype(pairing: Pairing) -> _Rows:
        """Choose the dtype to compare in: norms may stay in float32 beside 16-bit matrices."""
        own, reference = pairing.stored.dtype, pairing.reference
        # A checkpoint must cast all but its routers to one dtype. A merged folder need not, so it
        # must keep the reference's float32 tensors.
        if (
            reference
            and reference.entry.in_float32
            and (own == "float32" != dtype or not pairing.stored.ranks)
        ):
            return _Rows(pairing, "float32")
        as_stored = _Rows(pairing, own)
        is_apart = own != dtype and np.mean(as_stored.excess > 0) <= 0.5
        return as_stored if is_apart else _Rows(pairing, precision)

    measured = [in_best_dtype(pairing) for pairing in pairings if not pairing.stored.coded_in]
    noise = _allowed_noise(measured, rounding is not None, refolded=dtype != precision)
    rounded = [rows for rows in measured if rows.is_rounded]
    is_stochastic = rounding != "nearest" and _look_stochastic(rounded, rounding == "stochastic")
    wrong: dict[tuple[str, tuple[int, ...]], list[tuple[_Rows, Array]]] = defaultdict(list)
    right = []
    for rows in measured:
        mask = rows.wrong(noise.get(rows.kind, _Noise()))
        if mask.any() and is_stochastic and rows.is_rounded:
            mask = rows.wrong_after_stochastic_rounding()
        if mask.any():
            wrong[rows.pairing.stored.name, rows.pairing.stored.ranks].append((rows, mask))
        else:
            right.append(rows if rows.dtype == precision else _Rows(rows.pairing, precision))
    faults = [*map(_fault, wrong.values()), *_missing(golden, pairings)]
    values = sum(len(pairing.rows) * pairing.stored.width for pairing in pairings)
    slack, inexact = _slack(right), [rows for rows in right if rows.is_rounded]
    is_nearest = slack < 1 and not is_stochastic
    if inexact and precision in golden.description.stochastic_in:
        slack = max(slack, _TWO_DRAWS)
    elif inexact and is_stochastic:  # the recorded run may have far less noise than this
        own = sum(rows.unrounded_squares.mean() for rows in inexact)
        slack = max(slack, math.sqrt(1 + own / (sum(r.nearest_variance for r in inexact) + 1e-30)))
    stochastic = [rows.pairing for rows in inexact if is_stochastic]
    return WeightComparison(
        faults, sum(f.count for f in faults), values, slack, stochastic, is_nearest
    )


def _look_stochastic(rounded: Sequence[_Rows], is_stated: bool) -> bool:
    """Return whether the typical tensor looks rounded stochastically.

    It must differ from rounding to the nearest, yet be as close as unbiased rounding would be. The
    typical tensor is a matrix that an adapter changes, if there is one.
    """

    def preference(rows: _Rows) -> tuple[bool, bool, bool]:
        assert rows.pairing.reference is not None
        entry = rows.pairing.reference.entry
        return entry.sampled > 0, entry.origin != "folded", entry.width > 1

    best = max(map(preference, rounded), default=None)
    typical = [rows for rows in rounded if preference(rows) == best]
    if not typical:
        return False
    apart = [rows.squares.mean() / (rows.nearest_variance**0.5 + 1e-30) for rows in typical]
    noise = [rows.unrounded_squares.mean() / rows.stochastic_variance for rows in typical]
    # vectors are short, so few values may have gone to the farther neighbour
    if best and not best[2]:
        return is_stated or any(apart)
    chance = 4 * math.sqrt(2 / sum(len(rows.squares) for rows in typical))
    is_unlike_nearest = is_stated or statistics.median(apart) > _UNLIKE_NEAREST
    return bool(is_unlike_nearest and statistics.median(noise) <= 1 + chance)


def _allowed_noise(
    measured: Sequence[_Rows], rounded_once: bool, refolded: bool
) -> dict[_Kind | None, _Noise]:
    """Return the noise allowed to each kind of tensor: its median matrix's, with a margin."""
    by_tensor: dict[tuple[_Kind, str, int], list[Array]] = defaultdict(list)
    for rows in measured:
        reference, width = rows.pairing.reference, rows.pairing.stored.width
        if rows.kind and reference and width > 1:
            by_tensor[rows.kind, reference.entry.name, width].append(rows.squares)
    variances, rates = defaultdict(list), defaultdict(list)
    for (kind, _, width), parts in by_tensor.items():
        squares = np.sort(np.concatenate(parts))
        usual = squares[: -math.ceil(len(squares) / 50)]  # the worst rows may be the fault
        variances[kind].append(usual.sum() / len(squares))
        untouched = 1 - np.count_nonzero(squares) / len(squares)
        rates[kind].append(-math.log(untouched) / width if untouched else 1)

    def allowed(kind: _Kind) -> _Noise:
        least, most = _VARIANCE[kind[0]]
        variance = min(
            _MOST_AFTER_FLOAT32_MERGE if rounded_once else most,
            least + _MARGIN * statistics.median_low(variances[kind] or [0]),
        )
        if refolded and kind[0] == "folded":
            return _Noise(max(variance, _REFOLDED), 1)
        return _Noise(variance, _RARE_FLIPS + _MARGIN * statistics.median_low(rates[kind] or [0]))

    return {kind: allowed(kind) for kind in {rows.kind for rows in measured} if kind}


def _slack(right: Sequence[_Rows]) -> float:
    """Return WeightComparison.slack.

    The factor 20 allows for a few flipped values that move the logits more than their share.
    """
    rounded = [rows.squares for rows in right if rows.origin or rows.excess.any()]
    if not rounded:
        return 0.0
    overall = math.sqrt(np.concatenate(rounded).mean() / _ONE_ROUNDING)
    largest = math.sqrt(max(squares.mean() for squares in rounded) / _ONE_ROUNDING)
    return min(20 * largest, max(1.0, min(overall, 4.0)))


def fault_in(parts: list[tuple[Pairing, Array]]) -> WeightFault:
    """Return the fault in one stored tensor, given its pairings and masks of their wrong rows."""
    return _fault([(_Rows(pairing, "float32"), mask) for pairing, mask in parts])


def _fault(parts: list[tuple[_Rows, Array]]) -> WeightFault:
    first, stored = parts[0][0], parts[0][0].pairing.stored
    rows = np.concatenate([each.pairing.rows[mask] for each, mask in parts])
    expected = np.concatenate([each.pairing.expected(each.dtype)[mask] for each, mask in parts])
    found, reference = stored.sketch.rows[rows].astype(np.float64), first.pairing.reference
    entry = reference.entry if reference else None
    is_rounded = _is_only_rounded(first)
    kind, problem = _WAS_ROUNDED if is_rounded else _problem(found, expected, stored.norms[rows])
    return WeightFault(
        tensor=stored.name,
        ranks=_ranks_at_fault(first),
        rows=_runs(np.sort(rows)),
        count=len(rows),
        kind=kind,
        problem=problem,
        reference=entry.name if entry else None,
        layer=entry.layer if entry else None,
        part=entry.part if entry else None,
    )


def _is_only_rounded(rows: _Rows) -> bool:
    reference = rows.pairing.reference
    if reference is None or not reference.entry.in_float32 or rows.dtype != "float32":
        return False
    return any(not _Rows(rows.pairing, d).excess.any() for d in reference.entry.rounded_in)


def _problem(found: Array, expected: Array, norms: Array) -> tuple[str, str]:
    """Return the kind of fault, and a phrase that describes it."""
    if not np.isfinite(found).all():
        return "not finite", "is not finite"
    if not expected.any():
        return "not zero", "should be zero"
    if not norms.any():
        return "zero", "is zero"
    factor = float(found @ expected / (expected @ expected))
    explained = np.linalg.norm(found - factor * expected) < 0.25 * np.linalg.norm(found - expected)
    if len(found) >= 4 and explained:
        return "scaled", f"is {factor:.{3 if abs(factor - 1) > 0.05 else 5}g} times the reference's"
    return "differs", "differs from the reference"


def _ranks_at_fault(rows: _Rows) -> tuple[int, ...]:
    """Return the ranks with wrong values. In a matrix split by columns, column groups tell."""
    stored, reference = rows.pairing.stored, rows.pairing.reference
    if len(stored.ranks) < 2 or reference is None or reference.entry.rows != len(stored.norms):
        return stored.ranks
    errors = stored.sketch.column_groups - reference.sketch(rows.dtype).column_groups
    by_rank = np.nan_to_num(np.abs(errors), nan=np.inf, posinf=np.inf)
    by_rank = by_rank.reshape(len(stored.ranks), -1).max(axis=1)
    return tuple(sorted(np.array(stored.ranks)[by_rank >= by_rank.max() / 8].tolist()))


def _missing(golden: Golden, pairings: Sequence[Pairing]) -> list[WeightFault]:
    """Return faults for reference rows that the subject lacks, unless they are zero or unused."""
    tensors = golden.unfolded_weights()
    if all(pairing.reference.entry.is_text for pairing in pairings if pairing.reference):
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.entry.is_text}
    unpaired = {name: _matters(tensor) for name, tensor in tensors.items()}
    for pairing in pairings:
        if pairing.reference:
            unpaired[pairing.reference.entry.name][pairing.reference_rows] = False
    return [
        WeightFault(
            tensor=name,
            ranks=(),
            rows=_runs(np.flatnonzero(mask)),
            count=int(mask.sum()),
            kind="missing",
            problem="is missing",
            reference=name,
            layer=tensors[name].entry.layer,
            part=tensors[name].entry.part,
        )
        for name, mask in unpaired.items()
        # OPT's projections are folded into the embedding and the head, and compared there.
        if mask.any() and not (golden.facts.fold == "projections" and ".project_" in name)
    ]


def _matters(tensor: ReferenceTensor) -> Array:
    is_read = np.arange(tensor.entry.rows) >= tensor.entry.first_row
    return np.asarray(is_read & (tensor.sketch("float32").rows != 0))


def _runs(rows: Array) -> str:
    """Format sorted indices as text, such as "3, 7-9"."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_SHOWN_RUNS]]
    return ", ".join(shown) + (", ..." if len(runs) > _SHOWN_RUNS else "")
