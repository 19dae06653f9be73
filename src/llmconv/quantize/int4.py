"""Group-wise INT4 quantization that minimises the error in a layer's outputs.

This is GPTQ (Frantar et al., 2022) in the form that QuIP calls LDLQ, which needs no inverse:

1. Choose a scale for each group of weights, by trying several clipping ratios.
2. Round the columns one after another, the largest Hessian diagonal first (act-order). The groups
   are fixed beforehand, so the checkpoint need not record the order.
3. Before rounding a column, add the correction that best cancels the rounding errors so far,
   according to the Hessian of the calibration inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmconv.quantize.statistics import InputStatistics
from llmconv.quantize.types import QuantizedMatrix
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array
from llmconv.weights.torch_io import row_blocks

_LOWEST, _HIGHEST = -8, 7
_DAMPING = 0.1  # times the Hessian's mean diagonal; prevents overfitting to few samples
_CLIPS = (1, 0.94, 0.88, 0.83, 0.78, 0.73, 0.68)  # fractions of the unclipped scale to try
_MOST_CORRECTION = 1.0  # in quantization steps, so that each value stays near its weight
_COLUMNS_AT_ONCE = 128


@dataclass(frozen=True)
class Feedback:
    """How GPTQ passes each column's rounding error on to later columns."""

    order: Tensor  # the column indices, in the order of rounding
    shares: Tensor  # [i, j], in that order: the share of column j's error that goes to column i
    importance: Tensor  # by column: the cost of its error after later columns have compensated


def quantize(
    matrices: Sequence[Array], inputs: InputStatistics, scheme: Scheme, dtype: str
) -> list[QuantizedMatrix]:
    """Quantize matrices that read the same input. `dtype` is the model's."""
    assert inputs.hessian is not None
    assert scheme.group_size is not None
    feedback, group_size, quantized = _feedback_from(inputs.hessian), scheme.group_size, []
    for matrix in matrices:
        weights = torch.from_numpy(matrix).to(feedback.order.device)
        blocks = (weights[rows.start : rows.stop] for rows in row_blocks(matrix.shape))
        scales = torch.cat(
            [_scales(b, feedback.importance, group_size, getattr(torch, dtype)) for b in blocks]
        )
        codes = _round_in_turn(weights, scales, feedback, group_size)
        quantized.append(QuantizedMatrix(codes.cpu().numpy(), scales.cpu().numpy()))
    return quantized


def _feedback_from(hessian: Tensor) -> Feedback:
    """Factorize the Hessian. It can take gigabytes, so all steps work within one copy."""
    energy = hessian.diagonal()
    # Factorize in reverse order: the Cholesky factor's first column is the one to round last.
    backwards = energy.argsort(stable=True)
    factor = torch.empty_like(hessian).T  # LAPACK works in place only on a column-major matrix
    for rows in row_blocks(hessian.shape):
        block = slice(rows.start, rows.stop)
        factor.T[block] = hessian[backwards[block]][:, backwards]
    factor.diagonal().add_(_DAMPING * float(energy.mean()) or 1.0)
    torch.linalg.cholesky(factor, out=factor)
    pivots = factor.diagonal().clone()
    importance = torch.empty_like(pivots).index_copy_(0, backwards, pivots.square())
    shares = factor.div_(pivots).T
    for rows in row_blocks(((len(shares) + 1) // 2, len(shares))):  # reverse both axes
        head = shares[rows.start : rows.stop]
        tail = shares[len(shares) - rows.stop : len(shares) - rows.start]
        head[:], tail[:] = tail.flip(0, 1), head.flip(0, 1)
    return Feedback(backwards.flip(0), shares, importance)


def _scales(weights: Tensor, importance: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """Return each group's scale: the candidate with the least importance-weighted error."""
    groups = weights.unflatten(1, (-1, group_size))
    importance = importance.view(-1, group_size)
    widest = torch.maximum(groups.amax(-1) / _HIGHEST, groups.amin(-1) / _LOWEST)
    # An engine rounds the scales to the model's dtype, so only such values are tried.
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps if dtype == torch.float16 else 1e-30
    tried = torch.stack([(widest * clip).clamp_min(smallest).to(dtype).float() for clip in _CLIPS])

    def cost(scales: Tensor) -> Tensor:
        steps = groups / scales[..., None]
        errors: Tensor = steps.round().clamp_(_LOWEST, _HIGHEST).sub_(steps)
        return errors.square_().mul_(importance).sum(-1).mul_((scales / tried[0]).square())

    best = torch.stack([cost(scales) for scales in tried]).min(0, keepdim=True).indices
    return tried.gather(0, best)[0].to(dtype).float()


def _round_in_turn(weights: Tensor, scales: Tensor, feedback: Feedback, group_size: int) -> Tensor:
    """Return the INT4 values, rounding one column at a time and feeding its error forward."""
    # Transposed, and in rounding order. Each row holds weights until it is rounded, then errors.
    errors = weights.T[feedback.order].contiguous()
    codes = torch.empty_like(errors, dtype=torch.int8)
    scales_by_group = scales.T.contiguous()
    for start in range(0, len(errors), _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        steps = scales_by_group[feedback.order[block] // group_size]
        corrections = feedback.shares[block, :start] @ errors[:start]
        own, shares = errors[block], feedback.shares[block, block].contiguous()
        for index, (column, step, code) in enumerate(zip(own, steps, corrections, strict=True)):
            code.addmv_(own[:index].T, shares[index, :index])
            code.div_(step).clamp_(-_MOST_CORRECTION, _MOST_CORRECTION).addcdiv_(column, step)
            column.addcmul_(code.round_().clamp_(_LOWEST, _HIGHEST), step, value=-1)
        codes[feedback.order[block]] = corrections.to(torch.int8)
    return codes.T.contiguous()
