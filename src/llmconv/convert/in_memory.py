"""A planned single-rank checkpoint that is computed as it is read, and never written."""

from collections.abc import Iterator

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
        self._encoded: dict[str, Array] = {}
        self.tensors = {name: tensor.info for name, tensor in self._file.tensors.items()}

    def read(self, name: str, rows: range) -> Array:
        tensor = self._file.tensors[name]
        if tensor.spans or name.endswith(".bias"):  # a bias may be all zeros
            return read_spans(tensor, self._source, rows)
        while name not in self._encoded:
            self._encoded = {item.name: item.values for item in next(self._layers)}
        return self._encoded[name].reshape(-1, tensor.info.columns)[rows.start : rows.stop]
