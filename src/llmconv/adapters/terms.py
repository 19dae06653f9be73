"""The arithmetic of merging, as lazy expressions.

Each tensor of the merged model is a tree of terms, such as LowRank(Stored(W), B, A) for
W + scale * B @ A. A term computes a few float32 rows when it is asked, so no tensor is held whole.
Building the trees needs only headers, and so no numpy.
"""

import math
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo, TensorSource


class Term(ABC):
    @property
    @abstractmethod
    def info(self) -> TensorInfo: ...

    @abstractmethod
    def block(self, rows: range) -> Array:
        """Return these rows in a new float32 array, which the caller may overwrite."""


@dataclass(frozen=True)
class Stored(Term):
    source: TensorSource
    name: str

    @property
    def info(self) -> TensorInfo:
        return self.source.tensors[self.name]

    def block(self, rows: range) -> Array:
        return self.source.read_float32(self.name, rows)


_loaded: WeakKeyDictionary[TensorSource, dict[str, dict[str, Array]]] = WeakKeyDictionary()
_loading = threading.Lock()  # or every thread would load a copy of its own


def whole_factor(tensor: Stored, role: str, transposed: bool = False) -> Array:
    """Return a whole LoRA factor or vector, from a small cache.

    At a high rank, one factor takes tens of megabytes. Tensors are written one after another, so
    the cache keeps only each adapter's last two of each role.
    """
    with _loading:
        kept = _loaded.setdefault(tensor.source, {}).setdefault(role, {})
        if tensor.name not in kept:
            if len(kept) == 2:
                del kept[next(iter(kept))]
            values = tensor.source.read_float32(tensor.name)
            kept[tensor.name] = values.T.copy() if transposed else values
        return kept[tensor.name]


@dataclass(frozen=True)
class Edit(Term):
    inner: Term

    @property
    def info(self) -> TensorInfo:
        return TensorInfo("F32", self.inner.info.shape)


@dataclass(frozen=True)
class LowRank(Edit):
    """inner + scale * up @ down, or its transpose for an [in, out] matrix."""

    up: Stored
    down: Stored
    scale: float
    transposed: bool
    singular_values: Stored | None = None

    def block(self, rows: range) -> Array:
        if self.transposed:
            left = whole_factor(self.down, "left", transposed=True)[rows.start : rows.stop]
            right = whole_factor(self.up, "right", transposed=True)
        else:
            left, right = self.up.block(rows), whole_factor(self.down, "right")
        if self.singular_values:
            left = left * whole_factor(self.singular_values, "singular values").T
        # Scaling the small factor instead of the product saves a pass over the block. But the
        # result equals PEFT's bit for bit only if the scale is a power of two.
        early = math.frexp(self.scale)[0] == 0.5
        delta: Array = (left * self.scale if early else left) @ right
        if not early:
            delta *= self.scale
        delta += self.inner.block(rows)
        return delta


@dataclass(frozen=True)
class Added(Edit):
    """inner + scale * vector, for a bias."""

    vector: Stored
    scale: float

    def block(self, rows: range) -> Array:
        return self.inner.block(rows) + self.scale * self.vector.block(rows)


@dataclass(frozen=True)
class Scaled(Edit):
    """Each row, or each column, times its own factor."""

    factors: Stored
    by_row: bool

    def block(self, rows: range) -> Array:
        factors = whole_factor(self.factors, "factors").reshape(-1)
        block = self.inner.block(rows)
        block *= factors[rows.start : rows.stop, None] if self.by_row else factors
        return block


@dataclass(frozen=True)
class Normalised(Edit):
    """Each row, or each column, divided by its L2 norm. DoRA then applies its magnitude."""

    by_row: bool

    def block(self, rows: range) -> Array:
        import numpy as np

        block = self.inner.block(rows)
        # A zero norm gives NaN, as in PEFT. The cast to the output dtype then refuses the tensor.
        with np.errstate(invalid="ignore"):
            block /= np.linalg.norm(block, axis=1, keepdims=True) if self.by_row else self._lengths
        return block

    @cached_property
    def _lengths(self) -> Array:
        import numpy as np

        squares = np.zeros(self.info.columns)
        for rows in self.info.blocks():
            squares += np.square(self.inner.block(rows)).sum(axis=0, dtype=np.float64)
        return np.sqrt(squares).astype(np.float32)


@dataclass(frozen=True)
class RowsReplaced(Edit):
    """inner, with row indices[i] replaced by values[i]: PEFT's trainable tokens."""

    indices: tuple[int, ...]
    values: Stored

    def block(self, rows: range) -> Array:
        block = self.inner.block(rows)
        for position, index in enumerate(self.indices):
            if index in rows:
                block[index - rows.start] = whole_factor(self.values, "rows")[position]
        return block


class Overlay(TensorSource):
    """A model's tensors as terms. Those that no adapter touches pass through as they are."""

    def __init__(self, terms: dict[str, Term]) -> None:
        self.terms = terms
        self.tensors = {name: term.info for name, term in terms.items()}

    def read(self, name: str, rows: range) -> Array:
        import numpy as np

        term = self.terms[name]
        if isinstance(term, Stored):
            return term.source.read(term.name, rows)
        # A matrix product's last bit can depend on its shape, so always compute whole blocks.
        parts = [
            term.block(block)[max(rows.start - block.start, 0) : rows.stop - block.start]
            for block in term.info.blocks(rows)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def is_stored(self, name: str) -> bool:
        return isinstance(self.terms[name], Stored)
