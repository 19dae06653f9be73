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

Variances are in squared steps, which row_errors.py defines.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmconv.results import WeightFault
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.weights import SPACING
from llmconv.validate.judge.faults import describe_fault, missing_rows
from llmconv.validate.judge.row_errors import REFOLDED, Kind, Noise, RowErrors
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array

_ONE_ROUNDING = 0.043  # the variance of a row's sketch after each of its values is rounded once
_MARGIN = 32  # times the median tensor's variance, since adapters change some tensors more
# The minimum and maximum of the allowed variance, by a tensor's origin. A copied tensor can differ
# only if it was cast to float16 and then to bfloat16.
_VARIANCE = {"stored": (0.0, 1 / 8), "computed": (2**-14, 1 / 2), "folded": (2**-14, 1 / 2)}
_MOST_AFTER_FLOAT32_MERGE = 2**-8
_RARE_FLIPS = 2**-12  # the share of values that two float32 merges may round differently
_UNLIKE_NEAREST = 0.1  # of the variance by which stochastic and nearest rounding can differ
_TWO_DRAWS = 1.5  # the distance between two stochastic roundings, in units of either one's error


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
    def in_best_dtype(pairing: Pairing) -> RowErrors:
        """Choose the dtype to compare in: norms may stay in float32 beside 16-bit matrices."""
        own, reference = pairing.stored.dtype, pairing.reference
        # A checkpoint must cast all but its routers to one dtype. A merged folder need not, so it
        # must keep the reference's float32 tensors.
        if (
            reference
            and reference.entry.in_float32
            and (own == "float32" != dtype or not pairing.stored.ranks)
        ):
            return RowErrors(pairing, "float32")
        as_stored = RowErrors(pairing, own)
        is_apart = own != dtype and np.mean(as_stored.excess > 0) <= 0.5
        return as_stored if is_apart else RowErrors(pairing, precision)

    measured = [in_best_dtype(pairing) for pairing in pairings if not pairing.stored.coded_in]
    noise = _allowed_noise(measured, rounding is not None, refolded=dtype != precision)
    rounded = [rows for rows in measured if rows.is_rounded]
    is_stochastic = rounding != "nearest" and _look_stochastic(rounded, rounding == "stochastic")
    wrong: dict[tuple[str, tuple[int, ...]], list[tuple[RowErrors, Array]]] = defaultdict(list)
    right = []
    for rows in measured:
        mask = rows.wrong(noise.get(rows.kind, Noise()))
        if mask.any() and is_stochastic and rows.is_rounded:
            mask = rows.wrong_after_stochastic_rounding()
        if mask.any():
            wrong[rows.pairing.stored.name, rows.pairing.stored.ranks].append((rows, mask))
        else:
            right.append(rows if rows.dtype == precision else RowErrors(rows.pairing, precision))
    faults = [*map(describe_fault, wrong.values()), *missing_rows(golden, pairings)]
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


def _look_stochastic(rounded: Sequence[RowErrors], is_stated: bool) -> bool:
    """Return whether the typical tensor looks rounded stochastically.

    It must differ from rounding to the nearest, yet be as close as unbiased rounding would be. The
    typical tensor is a matrix that an adapter changes, if there is one.
    """

    def preference(rows: RowErrors) -> tuple[bool, bool, bool]:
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
    measured: Sequence[RowErrors], rounded_once: bool, refolded: bool
) -> dict[Kind | None, Noise]:
    """Return the noise allowed to each kind of tensor: its median matrix's, with a margin."""
    by_tensor: dict[tuple[Kind, str, int], list[Array]] = defaultdict(list)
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

    def allowed(kind: Kind) -> Noise:
        least, most = _VARIANCE[kind[0]]
        variance = min(
            _MOST_AFTER_FLOAT32_MERGE if rounded_once else most,
            least + _MARGIN * statistics.median_low(variances[kind] or [0]),
        )
        if refolded and kind[0] == "folded":
            return Noise(max(variance, REFOLDED), 1)
        return Noise(variance, _RARE_FLIPS + _MARGIN * statistics.median_low(rates[kind] or [0]))

    return {kind: allowed(kind) for kind in {rows.kind for rows in measured} if kind}


def _slack(right: Sequence[RowErrors]) -> float:
    """Return WeightComparison.slack.

    The factor 20 allows for a few flipped values that move the logits more than their share.
    """
    rounded = [rows.squares for rows in right if rows.origin or rows.excess.any()]
    if not rounded:
        return 0.0
    overall = math.sqrt(np.concatenate(rounded).mean() / _ONE_ROUNDING)
    largest = math.sqrt(max(squares.mean() for squares in rounded) / _ONE_ROUNDING)
    return min(20 * largest, max(1.0, min(overall, 4.0)))
