"""Source tensors that are transposed, scaled or multiplied before their rows are taken."""

from collections.abc import Iterable
from functools import lru_cache

from llmconv.convert.rules import Operand
from llmconv.weights.dtypes import Array
from llmconv.weights.source import Cast, TensorInfo, TensorSource

_TRANSPOSED_BYTES = 1 << 24


class TransformedTensors(TensorSource):
    """Presents each operand as a tensor of its own, named by `Operand.key`.

    Values are rounded to the output dtype first, unless the operand sets plus_one or in_float32.
    """

    def __init__(self, source: TensorSource, dtype: str, operands: Iterable[Operand]) -> None:
        self._unrounded, self._source = source, Cast(source, dtype)
        self._operands = {operand.key: operand for operand in operands}
        self.tensors = {key: self._info(operand) for key, operand in self._operands.items()}
        self._band = lru_cache(maxsize=3)(self._read_band)

    def is_stored(self, name: str) -> bool:
        return name in self._source.tensors and self._source.is_stored(name)

    def read(self, name: str, rows: range) -> Array:
        from llmconv.weights.floats import narrow, widen

        operand, dtype = self._operands[name], self.tensors[name].dtype
        if operand.plus_one or operand.in_float32:
            values = self._unrounded.read_float32(operand.name, rows)
            return narrow(values + 1 if operand.plus_one else values, dtype, operand.name)
        block = self._rows(operand, rows)
        if operand.divisor == 1 and operand.times is None:
            return block
        values = widen(block, dtype).astype("float64") / operand.divisor
        if operand.times:
            whole = range(self._info(operand.times).rows)
            values = values @ widen(self._rows(operand.times, whole), dtype)
        return narrow(values.astype("float32"), dtype, operand.name)

    def _info(self, operand: Operand) -> TensorInfo:
        info = self._source.tensors[operand.name]
        shape = info.shape[::-1] if operand.transposed else info.shape
        if operand.times:
            shape = (shape[0], self._info(operand.times).columns)
        return TensorInfo("F32" if operand.in_float32 else info.dtype, shape)

    def _rows(self, operand: Operand, rows: range) -> Array:
        import numpy as np

        if not operand.transposed:
            return self._source.read(operand.name, rows)
        stored = self._source.tensors[operand.name]
        width = max(1, _TRANSPOSED_BYTES * stored.columns // stored.nbytes)
        return np.concatenate(
            [
                self._band(operand.name, start, width)[
                    max(rows.start - start, 0) : rows.stop - start
                ]
                for start in range(rows.start - rows.start % width, rows.stop, width)
            ]
        )

    def _read_band(self, name: str, start: int, width: int) -> Array:
        """Return a band of a matrix's columns, transposed. Each call reads the whole matrix."""
        import numpy as np

        blocks = self._source.tensors[name].blocks()
        parts = [
            self._source.read(name, rows)[:, start : start + width].T.copy() for rows in blocks
        ]
        return np.concatenate(parts, axis=1)
