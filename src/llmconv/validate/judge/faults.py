"""Describes what is wrong with a stored tensor, once its wrong rows are known."""

from collections.abc import Sequence

import numpy as np

from llmconv.results import WeightFault
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.weights import ReferenceTensor
from llmconv.validate.judge.row_errors import RowErrors
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array

_SHOWN_RUNS = 8
_WAS_ROUNDED = "rounded", "is rounded to 16 bits, though the model has it in float32,"


def fault_in(parts: list[tuple[Pairing, Array]]) -> WeightFault:
    """Return the fault in one stored tensor, given its pairings and masks of their wrong rows."""
    return describe_fault([(RowErrors(pairing, "float32"), mask) for pairing, mask in parts])


def describe_fault(parts: list[tuple[RowErrors, Array]]) -> WeightFault:
    """Like `fault_in`, for rows that were each compared in a dtype of their own."""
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


def _is_only_rounded(rows: RowErrors) -> bool:
    reference = rows.pairing.reference
    if reference is None or not reference.entry.in_float32 or rows.dtype != "float32":
        return False
    return any(not RowErrors(rows.pairing, d).excess.any() for d in reference.entry.rounded_in)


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


def _ranks_at_fault(rows: RowErrors) -> tuple[int, ...]:
    """Return the ranks with wrong values. In a matrix split by columns, column groups tell."""
    stored, reference = rows.pairing.stored, rows.pairing.reference
    if len(stored.ranks) < 2 or reference is None or reference.entry.rows != len(stored.norms):
        return stored.ranks
    errors = stored.sketch.column_groups - reference.sketch(rows.dtype).column_groups
    by_rank = np.nan_to_num(np.abs(errors), nan=np.inf, posinf=np.inf)
    by_rank = by_rank.reshape(len(stored.ranks), -1).max(axis=1)
    return tuple(sorted(np.array(stored.ranks)[by_rank >= by_rank.max() / 8].tolist()))


def missing_rows(golden: Golden, pairings: Sequence[Pairing]) -> list[WeightFault]:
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
