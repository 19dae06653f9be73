"""The interface through which every stage reads tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from llmconv.weights.dtypes import FLOAT_NAMES, ITEM_SIZES, Array

# Small enough to stay in the CPU's caches, and large enough that threads seldom contend.
BLOCK_ELEMENTS = 1 << 18
_FEWEST_BLOCK_ROWS = 16


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's dtype and shape. A tensor is read as a matrix, with its leading axes flattened.

    A vector of n values is n rows of one column.
    """

    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1] if len(self.shape) > 1 else self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        return self.columns * ITEM_SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def block_rows(self) -> int:
        return max(_FEWEST_BLOCK_ROWS, BLOCK_ELEMENTS // max(1, self.columns))

    def blocks(self, rows: range | None = None, joined: int = 1) -> Iterator[range]:
        """Yield the row blocks that cover `rows`, each `joined` blocks long.

        Block boundaries depend only on the shape, and not on which rows are asked for.
        """
        rows = range(self.rows) if rows is None else rows
        step = self.block_rows * joined
        for start in range(rows.start - rows.start % step, rows.stop, step):
            yield range(start, min(start + step, self.rows))

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class TensorSource(ABC):
    """Named tensors that are read a few rows at a time. Reads may come from several threads."""

    tensors: Mapping[str, TensorInfo]

    @abstractmethod
    def read(self, name: str, rows: range) -> Array:
        """Return [rows, columns] in the tensor's own dtype, with bfloat16 held as uint16."""

    def is_stored(self, name: str) -> bool:
        """Return whether a read only copies bytes. The writer then reads larger ranges."""
        return True

    def read_float32(self, name: str, rows: range | None = None) -> Array:
        from llmconv.weights.floats import widen

        info = self.tensors[name]
        return widen(self.read(name, range(info.rows) if rows is None else rows), info.dtype)

    def read_in_blocks(self, name: str, rows: range) -> Iterator[tuple[range, Array]]:
        """Yield consecutive pieces of `rows`, each with its values in float32.

        They are cut from the whole blocks that a merge reads, since the size of a read can affect
        the last bits of an adapter's product.
        """
        for block in self.tensors[name].blocks(rows):
            piece = range(max(block.start, rows.start), min(block.stop, rows.stop))
            values = self.read_float32(name, block)
            yield piece, values[piece.start - block.start : piece.stop - block.start]

    def equal(self, first: str, second: str) -> bool:
        info = self.tensors[first]
        return info.shape == self.tensors[second].shape and all(
            (self.read_float32(first, rows) == self.read_float32(second, rows)).all()
            for rows in info.blocks()
        )


class Renamed(TensorSource):
    """A selection of another source's tensors, under new names."""

    def __init__(self, source: TensorSource, stored_names: Mapping[str, str]) -> None:
        self._source = source
        self._stored_names = stored_names
        self.tensors = {name: source.tensors[stored] for name, stored in stored_names.items()}

    def read(self, name: str, rows: range) -> Array:
        return self._source.read(self._stored_names[name], rows)

    def is_stored(self, name: str) -> bool:
        return self._source.is_stored(self._stored_names[name])


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a tensor, which have a shape of their own."""

    tensor: str
    rows: range
    shape: tuple[int, ...]


class Parts(TensorSource):
    """Presents parts of another source's tensors, such as single experts, as whole tensors."""

    def __init__(self, source: TensorSource, parts: Mapping[str, Part]) -> None:
        self._source, self.parts = source, parts
        self.tensors = {
            name: TensorInfo(source.tensors[part.tensor].dtype, part.shape)
            for name, part in parts.items()
        }

    def read(self, name: str, rows: range) -> Array:
        part = self.parts[name]
        return self._source.read(part.tensor, part.rows[rows.start : rows.stop])

    def is_stored(self, name: str) -> bool:
        return self._source.is_stored(self.parts[name].tensor)


class Cast(TensorSource):
    """Another source with its floats rounded to the nearest value of one dtype."""

    def __init__(self, source: TensorSource, dtype: str, spared: Collection[str] = ()) -> None:
        self._source = source
        self.tensors = {
            name: TensorInfo(dtype, info.shape)
            if info.dtype in FLOAT_NAMES and name not in spared
            else info
            for name, info in source.tensors.items()
        }

    def read(self, name: str, rows: range) -> Array:
        from llmconv.weights.floats import recast

        stored = self._source.read(name, rows)
        if self._unchanged(name):
            return stored
        return recast(stored, self._source.tensors[name].dtype, self.tensors[name].dtype, name)

    def is_stored(self, name: str) -> bool:
        return self._unchanged(name) and self._source.is_stored(name)

    def _unchanged(self, name: str) -> bool:
        return self.tensors[name] == self._source.tensors[name]


def main_dtype(tensors: Mapping[str, TensorInfo]) -> str:
    """Return the dtype that most elements have. Norms are often float32 in a 16-bit model."""
    counts: dict[str, int] = {}
    for info in tensors.values():
        counts[info.dtype] = counts.get(info.dtype, 0) + info.elements
    return max(counts, key=counts.__getitem__)
