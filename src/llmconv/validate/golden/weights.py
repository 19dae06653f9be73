"""What a golden file keeps of the reference's weights: a sketch of every tensor, in each dtype.

sketch.py says what a sketch is, and computes it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from llmconv.files.documents import Document
from llmconv.weights.dtypes import Array

Kind = Literal["tokens", "positions", "head", "linear", "norm", "other"]
Origin = Literal["stored", "computed", "folded"]
# The largest gap between neighbouring values, relative to the value. The smallest is half of this.
SPACING = {"bfloat16": 2**-7, "float16": 2**-10}
_LENGTH_RANGE = 2**15  # the longest row is stored as this, to use all of float16's range


@dataclass(frozen=True)
class Sketch:
    rows: Array  # [outputs]: W @ v
    # [groups]: u @ W @ v over each run of columns. It tells which rank's columns are at fault.
    column_groups: Array
    # [outputs]: each row's L2 norm, which reveals a wrong scale even under quantization noise.
    lengths: Array | None = None


def group_count(width: int, heads: int) -> int:
    """Return how many column groups to sketch, such that none straddles two ranks.

    Every tensor-parallel size divides both the width and the head count.
    """
    return math.gcd(width, heads)


class WeightEntry(Document):
    """One tensor, seen as [rows, width]. A linear layer's rows are its outputs."""

    name: str  # as the live transformers model has it; an expert's as in hf/live/experts.py
    kind: Kind  # of its module
    layer: NonNegativeInt | None
    part: Literal["embedding", "attention", "mlp", "head"]
    rows: PositiveInt
    width: PositiveInt
    is_text: bool = True  # a checkpoint leaves out a multimodal model's other tensors
    first_row: NonNegativeInt = 0  # OPT never reads the rows of its position table before this
    # stored: as it is in the base's or the adapter's file. computed: by an adapter's arithmetic.
    # folded: a second entry for the tensor, as a checkpoint holds it; see known_differences.py.
    origin: Origin = "stored"
    merges: NonNegativeInt = 0  # how many adapters change it by arithmetic
    factor: PositiveFloat = 1.0  # by which a checkpoint's folded rows are larger
    rounded_in: tuple[str, ...] = ()  # the dtypes in which rounding changes it
    sampled: NonNegativeInt = 0  # how many of the rows that the adapters change are kept
    sampled_in: tuple[str, ...] = ()
    has_lengths: bool = False
    has_change: bool = False
    in_float32: bool = False  # stored in float32, although the model's other tensors have 16 bits


@dataclass(frozen=True)
class Change:
    """The sampled rows, projected on the direction in which the adapters move them most.

    Along a random direction, rounding noise would drown a faint change. Along this one, the change
    adds up over the columns, and the noise does not.
    """

    direction: Array  # [width], as long as a sketch's vector
    before: dict[str, Array]  # by dtype: the rows without the adapters
    values: Array  # the change itself, unrounded
    lengths: Array  # of each row's whole change


@dataclass(frozen=True)
class ReferenceTensor:
    entry: WeightEntry
    sketches: dict[str, Sketch]  # by dtype; "float32" is the exact one
    sampled_rows: Array
    base_samples: dict[str, Array]  # by dtype: the sketch of those rows without the adapters
    change: Change | None = None  # older files lack it

    def sketch(self, dtype: str) -> Sketch:
        return self.sketches.get(dtype, self.sketches["float32"])


PROBE_COLUMNS = 128


@dataclass(frozen=True)
class Probe:
    """The first columns of a few rows of a matrix that an adapter changes."""

    tensor: str
    rows: list[int]
    width: int  # of the whole matrix
    before: Array  # [rows, columns], without the adapter
    after: Array


def pack(tensors: Sequence[ReferenceTensor], only_samples: bool = False) -> dict[str, Array]:
    """Join the sketches into a few arrays. A rounded one is kept as a float16 difference."""
    wide, narrow, indices = [np.zeros(0)], [np.zeros(0)], [np.zeros(0)]
    scales: list[np.float32] = []
    directions, changes = [np.zeros(0)], [np.zeros(0)]

    def add_sketches(tensor: ReferenceTensor) -> None:
        exact = tensor.sketches["float32"]
        wide.extend([exact.rows, exact.column_groups])
        for dtype in tensor.entry.rounded_in:
            difference = tensor.sketches[dtype].rows.astype(np.float64) - exact.rows
            finite = np.abs(difference[np.isfinite(difference)])  # a dtype may overflow
            scales.append(np.float32(finite.max(initial=1e-30)))
            narrow.append(difference / scales[-1])
            wide.append(tensor.sketches[dtype].column_groups)
        if exact.lengths is not None:
            scales.append(np.float32(exact.lengths.max(initial=1e-30) / _LENGTH_RANGE))
            narrow.append(exact.lengths / scales[-1])

    for tensor in tensors:
        if not only_samples:
            add_sketches(tensor)
        indices.append(tensor.sampled_rows)
        wide += [tensor.base_samples[dtype] for dtype in tensor.entry.sampled_in]
        if change := tensor.change:
            directions.append(change.direction)
            changes += [change.values, change.lengths]
            changes += [change.before[dtype] for dtype in tensor.entry.sampled_in]
    return {
        "change_directions": np.concatenate(directions).astype(np.float16),
        "changes": np.concatenate(changes).astype(np.float32),
        "sketches": np.concatenate(wide).astype(np.float32),
        "sketch_differences": np.concatenate(narrow).astype(np.float16),
        "sketch_scales": np.array(scales, np.float32),
        "sampled_rows": np.concatenate(indices).astype(np.int32),
    }


def unpack(
    entries: Sequence[WeightEntry],
    heads: int,
    arrays: dict[str, Array],
    whole: Mapping[str, ReferenceTensor] | None = None,
) -> Iterator[ReferenceTensor]:
    """Undo `pack`. Raises ValueError if the arrays do not fit the entries.

    If only samples were packed, the sketches are those of the `whole` tensors, by name.
    """
    unread = dict(arrays)

    def take(name: str, count: int) -> Array:
        taken, unread[name] = unread[name][:count], unread[name][count:]
        if taken.shape != (count,):
            raise ValueError(name)
        return taken

    def take_sketches(entry: WeightEntry) -> dict[str, Sketch]:
        groups = group_count(entry.width, heads)
        exact = Sketch(take("sketches", entry.rows), take("sketches", groups))
        sketches = {"float32": exact}
        for dtype in entry.rounded_in:
            difference = take("sketch_differences", entry.rows) * take("sketch_scales", 1)
            sketches[dtype] = Sketch(exact.rows + difference, take("sketches", groups))
        if entry.has_lengths:
            lengths = take("sketch_differences", entry.rows) * take("sketch_scales", 1)
            sketches["float32"] = replace(exact, lengths=lengths)
        return sketches

    for entry in entries:
        sketches = whole[entry.name].sketches if whole else take_sketches(entry)
        rows = take("sampled_rows", entry.sampled)
        if not ((rows >= 0) & (rows < entry.rows)).all():
            raise ValueError(entry.name)
        samples = {dtype: take("sketches", entry.sampled) for dtype in entry.sampled_in}
        change = None
        if entry.has_change:
            values, lengths = (take("changes", entry.sampled) for _ in range(2))
            before = {dtype: take("changes", entry.sampled) for dtype in entry.sampled_in}
            change = Change(take("change_directions", entry.width), before, values, lengths)
        yield ReferenceTensor(entry, sketches, rows, samples, change)
