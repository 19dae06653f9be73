"""Present a model's terms as transformers loads them, and store them again as the base did."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

from llmconv.adapters.terms import Term
from llmconv.errors import InputError
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo

if TYPE_CHECKING:
    from llmconv.hf.loader import Conversion, Loader


class AsLoaded:
    """`terms` has the model's parameters, and under their own names the tensors that it ignores."""

    def __init__(self, stored: Mapping[str, Term], loader: "Loader") -> None:
        self._stored = stored
        self._conversions = list(loader.conversions({n: term.info for n, term in stored.items()}))
        used = {name for conversion in self._conversions for name in conversion.sources}
        self.ignored = {name for name in stored if name not in used}
        self.terms = {name: term for name, term in stored.items() if name in self.ignored}
        for conversion in self._conversions:
            loaded = _loaded(conversion, [stored[name] for name in conversion.sources])
            self.terms |= dict(zip(conversion.targets, loaded, strict=True))

    def stored_again(self, edited: Mapping[str, Term]) -> dict[str, Term]:
        """Return the stored terms, with the changes that `edited` has made to `terms`."""
        stored = {
            name: edited[name] if name in self.ignored else term
            for name, term in self._stored.items()
        }
        for conversion in self._conversions:
            if any(edited[name] is not self.terms[name] for name in conversion.targets):
                targets = [edited[name] for name in conversion.targets]
                sources = [self._stored[name] for name in conversion.sources]
                stored |= dict(
                    zip(conversion.sources, _stored(conversion, targets, sources), strict=True)
                )
        return stored


def _loaded(conversion: "Conversion", sources: list[Term]) -> list[Term]:
    if (arrangement := conversion.arrangement) is None:
        return sources[: len(conversion.targets)]
    pool, start, targets = _Pool(sources), 0, list[Term]()
    for shape, transposed in zip(arrangement.shapes, arrangement.transposed, strict=True):
        shape = _swapped(shape) if transposed else shape
        stop = start + TensorInfo("F32", shape).rows
        term, start = _Gathered(pool, arrangement.rows[start:stop], shape), stop
        targets.append(_Transposed(term) if transposed else term)
    return targets


def _stored(conversion: "Conversion", targets: list[Term], before: list[Term]) -> list[Term]:
    if (arrangement := conversion.arrangement) is None:
        return targets
    if tuple(term.info.shape for term in targets) != arrangement.shapes:
        raise InputError(
            f"the adapter resizes {conversion.targets[0]}, which transformers rearranges",
            fix="resize the base in transformers, save it, and pass that as --model-dir",
        )
    pairs = zip(targets, arrangement.transposed, strict=True)
    pool = _Pool(
        [*(_Transposed(term) if transposed else term for term, transposed in pairs), *before]
    )
    starts = accumulate((term.info.rows for term in before), initial=0)
    return [
        _Gathered(pool, arrangement.inverse[start : start + term.info.rows], term.info.shape)
        for term, start in zip(before, starts, strict=False)
    ]


class _Pool:
    """Several terms, whose rows are numbered through all of them."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms
        self._starts = list(accumulate((term.info.rows for term in terms), initial=0))

    def take(self, rows: Array) -> Array:
        import numpy as np

        owners = np.searchsorted(self._starts, rows, "right") - 1
        if owners[0] == owners[-1] and (np.diff(rows) == 1).all():
            first = int(rows[0]) - self._starts[owners[0]]
            return self._terms[int(owners[0])].block(range(first, first + len(rows)))
        taken = np.empty((len(rows), self._terms[owners[0]].info.columns), np.float32)
        for owner in np.unique(owners):
            own = rows[owners == owner] - self._starts[owner]
            span = self._terms[owner].block(range(int(own.min()), int(own.max()) + 1))
            taken[owners == owner] = span[own - own.min()]
        return taken


@dataclass(frozen=True, eq=False)
class _Gathered(Term):
    pool: _Pool
    rows: Array
    shape: tuple[int, ...]

    @property
    def info(self) -> TensorInfo:
        return TensorInfo("F32", self.shape)

    def block(self, rows: range) -> Array:
        return self.pool.take(self.rows[rows.start : rows.stop])


@dataclass(frozen=True, eq=False)
class _Transposed(Term):
    """inner, with its last two axes swapped. Each matrix of a stack is computed whole."""

    inner: Term

    @property
    def info(self) -> TensorInfo:
        return TensorInfo("F32", _swapped(self.inner.info.shape))

    def block(self, rows: range) -> Array:
        import numpy as np

        height, parts = self.inner.info.columns, []
        for top in range(rows.start - rows.start % height, rows.stop, height):
            with _transposing:
                matrix = _transposed_matrix(self, top // height)
            parts.append(matrix[max(rows.start - top, 0) : rows.stop - top])
        return np.concatenate(parts)


_transposing = threading.RLock()  # or every thread would compute a copy of its own


@lru_cache(maxsize=4)
def _transposed_matrix(term: _Transposed, number: int) -> Array:
    height = term.inner.info.shape[-2]
    return term.inner.block(range(number * height, (number + 1) * height)).T.copy()


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])
