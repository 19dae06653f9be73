"""Round weights to 4 bits so that the error in a layer's outputs is least.

This is GPTQ (Frantar et al., 2022) in the form that QuIP calls LDLQ, which needs no inverse:

1. Choose a scale for each group of weights, by trying several.
2. Round the columns one after another, the largest Hessian diagonal first (act-order). The groups
   are fixed beforehand, so the output need not record the order.
3. Before rounding a column, add the correction that best cancels the rounding errors so far,
   according to the Hessian of the calibration inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmconv.quantize.statistics import InputStatistics
from llmconv.weights.dtypes import Array
from llmconv.weights.torch_io import row_blocks

# Damping keeps GPTQ from fitting the chance patterns of few tokens. It has two parts: a share of
# each column's own diagonal, and a typical column's diagonal times (inputs / tokens). The typical
# one is the median, since a few huge activations dominate the mean.
_OWN_DAMPING, _DAMPING_FOR_FEW_TOKENS = 0.05, 0.5
_COLUMNS_AT_ONCE, _COLUMNS_IN_CACHE = 256, 16
_VALUES_AT_ONCE = 1 << 17  # in the search for scales, so that they stay in the processor's cache


@dataclass(frozen=True)
class Grid:
    """A 4-bit format. A weight is a point of the grid, times its group's scale."""

    group_size: int
    round_: Callable[[Tensor], Tensor]  # to the nearest point, in place
    # From groups of weights, [rows, groups, size], to the scales to try, [tries, rows, groups].
    candidates: Callable[[Tensor], Tensor]
    most_correction: float  # in units of the scale. It keeps each value near its weight


@dataclass(frozen=True)
class _Feedback:
    """How GPTQ passes each column's rounding error on to later columns."""

    order: Tensor  # the column indices, in the order of rounding
    shares: Tensor  # [i, j], in that order: the share of column j's error that goes to column i
    importance: Tensor  # by column: the cost of its error after later columns have compensated


def round_matrices(
    matrices: Sequence[Array], inputs: InputStatistics, grid: Grid
) -> list[tuple[Array, Array]]:
    """Return each matrix's grid points, doubled so that they fit in int8, and its scales."""
    feedback, heights = _feedback_from(inputs), [len(matrix) for matrix in matrices]
    # Transposed, and in rounding order. All the matrices go through the columns together.
    columns = feedback.shares.new_empty(len(feedback.order), sum(heights))
    scales, done, step = [], 0, max(16, _VALUES_AT_ONCE // len(columns))
    for matrix in matrices:
        for rows in torch.from_numpy(matrix).to(columns.device).split(step):
            scales.append(_best_scales(rows, feedback.importance, grid))
            columns[:, done : done + len(rows)] = rows.index_select(1, feedback.order).T
            done += len(rows)
    chosen = torch.cat(scales)
    points = _round_in_turn(columns, chosen, feedback, grid)
    parts = zip(points.split(heights), chosen.split(heights), strict=True)
    return [(own.contiguous().cpu().numpy(), scales.cpu().numpy()) for own, scales in parts]


def _feedback_from(inputs: InputStatistics) -> _Feedback:
    """Factorize the Hessian. It can take gigabytes, so all steps work within one copy."""
    hessian = inputs.hessian
    assert hessian is not None
    energy = hessian.diagonal()
    # Factorize in reverse order: the Cholesky factor's first column is the one to round last.
    backwards = energy.argsort(stable=True)
    factor = torch.empty_like(hessian).T  # LAPACK works in place only on a column-major matrix
    for rows in row_blocks(hessian.shape):
        block = slice(rows.start, rows.stop)
        torch.index_select(hessian[backwards[block]], 1, backwards, out=factor.T[block])
    typical = float(energy[energy > 0].median()) if energy.any() else 1.0
    scarcity = len(energy) / max(inputs.tokens, 1)
    factor.diagonal().mul_(1 + _OWN_DAMPING).add_(_DAMPING_FOR_FEW_TOKENS * scarcity * typical)
    torch.linalg.cholesky(factor, out=factor)
    pivots = factor.diagonal().clone()
    importance = torch.empty_like(pivots).index_copy_(0, backwards, pivots.square())
    shares = factor.div_(pivots).T
    for rows in row_blocks(((len(shares) + 1) // 2, len(shares))):  # reverse both axes
        head = shares[rows.start : rows.stop]
        tail = shares[len(shares) - rows.stop : len(shares) - rows.start]
        head[:], tail[:] = tail.flip(0, 1), head.flip(0, 1)
    return _Feedback(backwards.flip(0), shares.fill_diagonal_(0), importance / importance.max())


def _best_scales(weights: Tensor, importance: Tensor, grid: Grid) -> Tensor:
    """Return each group's scale: the candidate with the least importance-weighted error."""
    groups = weights.unflatten(1, (-1, grid.group_size))
    tried, weighting = grid.candidates(groups), importance.sqrt().view(-1, grid.group_size)
    costs, errors, steps = map(torch.empty_like, (tried, groups, groups))
    for scales, cost in zip(tried[..., None], costs, strict=True):
        torch.div(groups, scales, out=steps)
        grid.round_(errors.copy_(steps)).sub_(steps).mul_(weighting)
        torch.linalg.vector_norm(errors, dim=-1, out=cost)
    return tried.gather(0, costs.mul_(tried).min(0, keepdim=True).indices)[0]


def _round_in_turn(columns: Tensor, scales: Tensor, feedback: _Feedback, grid: Grid) -> Tensor:
    """Return the doubled grid points. Each row of `columns` is left holding its rounding errors.

    Corrections from distant columns come from one large matrix product, those from nearer ones
    from a smaller product, and only the nearest are added column by column.
    """
    points = torch.empty_like(columns, dtype=torch.int8)
    scales_by_group, most = scales.T.contiguous(), grid.most_correction
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        corrections = feedback.shares[block, :start] @ columns[:start]
        for first in range(start, start + len(corrections), _COLUMNS_IN_CACHE):
            near = slice(first, first + _COLUMNS_IN_CACHE)
            values = corrections[first - start : near.stop - start]
            values.addmm_(feedback.shares[near, start:first], columns[start:first])
            steps, errors = (
                scales_by_group[feedback.order[near] // grid.group_size],
                columns[near].T,
            )
            each = zip(values, columns[near], steps, feedback.shares[near, near], strict=True)
            for value, column, step, shares in each:
                value.addmv_(errors, shares).div_(step).clamp_(-most, most).addcdiv_(column, step)
                column.addcmul_(grid.round_(value), step, value=-1)
        points[feedback.order[block]] = corrections.mul_(2).to(torch.int8)
    return points.T
