"""Checks that each stochastically rounded weight is within one step of the reference's value.

A sketch sums the rounding noise of a whole row, which could hide one value that is several steps
off. So this check reads every value, and needs a live reference.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from llmconv.events import task
from llmconv.results import WeightFault
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.weights import SPACING, ReferenceTensor
from llmconv.validate.judge.faults import fault_in
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array
from llmconv.weights.torch_io import row_blocks

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows

_EXPONENT_BITS = 0x7F800000
_FLOAT32_ERROR = 4e-6  # of the row's typical value: two float32 merges sum in different orders
_SMALLEST_FLOAT16 = 2**-24


def distant_values(
    golden: Golden,
    pairings: Sequence[Pairing],
    reference: "ReferenceRows",
    precision: str,
    is_ours: bool,
) -> list[WeightFault]:
    """Return a fault for each tensor with a value that is too far from the reference's.

    Another tool may have rounded more than once. So if many of its tensors differ, none is
    reported.
    """
    plain = golden.unfolded_weights()
    wrong: dict[tuple[str, tuple[int, ...]], list[tuple[Pairing, Array]]] = defaultdict(list)
    ranks_at_fault: dict[tuple[str, tuple[int, ...]], set[int]] = defaultdict(set)
    with task("comparing every value", len(pairings)) as advance:
        for pairing in pairings:
            assert pairing.reference is not None
            entry, stored = pairing.reference.entry, pairing.stored
            # a linear's fold is a plain factor
            if entry.origin != "folded" or entry.kind == "linear":
                mask = _distant(pairing, plain[entry.name], reference, precision, is_ours)
                if mask.any():
                    wrong[stored.name, stored.ranks].append((pairing, mask.max(axis=1)))
                    by_shard = zip(stored.ranks, mask.max(axis=0), strict=False)
                    ranks_at_fault[stored.name, stored.ranks] |= {r for r, has in by_shard if has}
            advance(1)
    if not is_ours and len(wrong) > max(1, len({p.stored.name for p in pairings}) / 4):
        return []
    return [
        replace(fault_in(parts), ranks=tuple(sorted(ranks_at_fault[key])))
        for key, parts in wrong.items()
    ]


def _distant(
    pairing: Pairing,
    plain: ReferenceTensor,
    reference: "ReferenceRows",
    precision: str,
    is_ours: bool,
) -> Array:
    """Return a [rows, shards] mask of where some value is more than one rounding step off."""
    stored, spacing, masks = pairing.stored, SPACING[precision], []
    assert pairing.reference_rows is not None
    typical = (
        torch.from_numpy(stored.norms[pairing.rows, None]).nan_to_num(0, 0) / stored.width**0.5
    )
    # An earlier merge rounded each value at its magnitude back then, which is unknown.
    entry = plain.entry
    floor = typical * (_FLOAT32_ERROR + 4 * max(0, entry.merges - 1) * spacing)
    change = 0.0
    if plain.change and not is_ours:  # another tool may round the base and the adapter's term first
        change = 4 * float(plain.change.lengths.max()) / stored.width**0.5
        floor += spacing * (typical / 4 + change)
    floor += _SMALLEST_FLOAT16 * max(1, pairing.factor) * (stored.dtype == "float16")
    steps = 1 if pairing.factor == 1 else 3  # a fold scales one rounding's error, and adds another
    for block in row_blocks((len(pairing.rows), stored.width)):
        found = stored.read(pairing.rows[block])
        exact = reference.merged(entry, pairing.reference_rows[block]).mul_(pairing.factor)
        size = torch.maximum(exact.abs(), found.abs()) if steps > 1 else exact.abs()
        size += change  # the base's value may have been larger, where steps are twice as wide
        allowed = size.view(torch.int32).bitwise_and_(_EXPONENT_BITS).view(torch.float32)
        allowed.mul_(steps * spacing).add_(floor[block.start : block.stop])
        is_near = found.sub_(exact).abs_() <= allowed
        masks.append(~is_near.view(len(block), max(1, len(stored.ranks)), -1).all(dim=2).numpy())
    return np.concatenate(masks)
