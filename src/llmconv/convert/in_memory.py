"""A planned single-rank checkpoint that is computed as it is read, and never written."""

from collections.abc import Iterator

import numpy as np

from llmconv.convert.plan import Plan
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import ComputedTensor, read_spans
from llmconv.weights.source import TensorSource


class PlannedRank(TensorSource):
    """Keeps one quantized layer at a time, so the layers must be read once, and in order."""

    def __init__(
        self, plan: Plan, source: TensorSource, layers: Iterator[list[ComputedTensor]]
    ) -> None:
        (self._file,) = plan.files
        self._source, self._layers = source, layers
        self._parts: dict[str, list[ComputedTensor]] = {}  # a stack has one for each expert
        self.tensors = {name: tensor.info for name, tensor in self._file.tensors.items()}

    def read(self, name: str, rows: range) -> Array:
        tensor = self._file.tensors[name]
        if tensor.spans or name.endswith(".bias"):  # a bias may be all zeros
            return read_spans(tensor, self._source, rows)
        while name not in self._parts:
            self._parts = {}
            for part in next(self._layers):
                self._parts.setdefault(part.name, []).append(part)
        wanted = []
        for part in self._parts[name]:
            start, stop = (max(0, end - part.first_row) for end in (rows.start, rows.stop))
            wanted.append(part.values.reshape(-1, tensor.info.columns)[start:stop])
        return np.concatenate(wanted)
