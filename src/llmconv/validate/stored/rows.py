"""A subject's stored tensors, sketched, and paired with the reference rows that they stand for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from llmconv.validate.executor.lora import RankTerms, WithTerms
from llmconv.validate.golden.sketch import Sketcher
from llmconv.validate.golden.weights import ReferenceTensor, Sketch
from llmconv.validate.stored.decoded import Decoded
from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.source import TensorSource
from llmconv.weights.torch_io import read_tensor, row_blocks

_SKIPPED_VALUES = 1 << 15  # a gap of fewer values is quicker to read than to skip


@dataclass(frozen=True)
class StoredMatrix:
    name: str
    ranks: tuple[int, ...]  # several if it is split by columns; none in a merged folder
    dtype: str
    width: int
    sketch: Sketch
    norms: Array  # [rows]: each row's length
    peaks: Array  # [rows]: each row's largest magnitude
    read: Callable[[Array], Tensor]  # returns the values of these rows, given in rising order
    coded_in: tuple[Decoded, ...] = ()  # its shards, if they hold it as codes and scales
    terms: tuple[RankTerms, ...] = ()  # by shard: a run-time adapter's terms, already added in
    zero_columns: int = 0  # counted only in a quantized matrix
    is_only_a_sketch: bool = False  # of the floats behind the quantized values that `read` gives
    was_float16: bool = False  # whatever its dtype is now


@dataclass(frozen=True)
class Pairing:
    """stored[rows] should be factor * reference[reference_rows], or zero without a reference."""

    stored: StoredMatrix
    rows: Array
    reference: ReferenceTensor | None = None
    reference_rows: Array | None = None
    factor: float = 1.0

    def expected(self, dtype: str) -> Array:
        if self.reference is None:
            return np.zeros(len(self.rows))
        rows = self.reference.sketch(dtype).rows[self.reference_rows]
        return np.asarray(self.factor * rows.astype(np.float64))

    def errors(self, dtype: str) -> Array:
        return np.asarray(self.stored.sketch.rows[self.rows] - self.expected(dtype))

    def misfit(self, dtype: str = "float32") -> float:
        """Estimate how many rows are wholly wrong, to choose between candidate pairings."""
        scale = self.stored.norms[self.rows] + np.abs(self.expected(dtype)) + 1e-30
        with np.errstate(invalid="ignore"):  # a row that is not finite counts as wholly wrong
            return float(np.fmin(np.abs(self.errors(dtype)) / scale, 1).sum())


def best_of(*candidates: list[Pairing]) -> list[Pairing]:
    """Return the candidate that fits best, where converters may choose between layouts."""
    return min(candidates, key=lambda pairings: sum(pairing.misfit() for pairing in pairings))


def sketch_stored(
    shards: Sequence[TensorSource],
    name: str,
    ranks: Sequence[int],
    heads: int,
    transposed: bool = False,
) -> StoredMatrix:
    """Read every value of a tensor, whose columns are spread over the `shards` in order."""
    info = shards[0].tensors[name]
    shape = (info.rows, info.columns * len(shards))

    def joined(rows: range) -> Tensor:
        parts = [read_tensor(shard, name, rows) for shard in shards]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def read(rows: Array) -> Tensor:
        if transposed:
            return joined(range(info.rows)).T[torch.from_numpy(rows)].float()
        runs = np.split(rows, np.flatnonzero(np.diff(rows) * shape[1] > _SKIPPED_VALUES) + 1)
        return torch.cat([joined(range(run[0], run[-1] + 1))[run - run[0]] for run in runs]).float()

    blocks: Iterable[Tensor] = map(joined, row_blocks(shape))
    if transposed:
        blocks, shape = [joined(range(info.rows)).T], shape[::-1]
    sketcher, norms, peaks = Sketcher(shape, heads), [], []
    for block in map(torch.Tensor.float, blocks):
        sketcher.add(block)
        norms.append(torch.linalg.vector_norm(block, dim=1))
        peaks.append(torch.maximum(block.amax(dim=1), -block.amin(dim=1)))
    sizes = torch.cat(norms).numpy(), torch.cat(peaks).numpy()
    terms = tuple(s.terms for s in shards if isinstance(s, WithTerms) and name in s.terms.shapes)
    bare = [shard.inner if isinstance(shard, WithTerms) else shard for shard in shards]
    dtype = FLOAT_NAMES.get(bare[0].tensors[name].dtype, "float32")
    coded = tuple(shard for shard in bare if isinstance(shard, Decoded) and shard.holds_codes(name))
    sketch, zeros = sketcher.sketch(), sketcher.zero_columns if coded else 0
    return StoredMatrix(
        name, tuple(ranks), dtype, shape[1], sketch, *sizes, read, coded, terms, zeros
    )
