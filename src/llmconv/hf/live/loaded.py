"""A folder's tensors as from_pretrained would arrange them in a model, read a few rows at a time.

    loaded = LoadedTensors(source, model)
    StreamedModel(model, LoadedWeights(loaded))                    # run the model on them
    {name: loaded.stored_name(part) for name, part in matrices_of(model).items()}

`source` is any TensorSource under the stored names, and `model` is a skeleton.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from llmconv.hf.live.origins import Origin, find_origins
from llmconv.hf.live.weights import Weights
from llmconv.weights.dtypes import Array
from llmconv.weights.source import Part, TensorInfo, TensorSource
from llmconv.weights.torch_io import read_tensor


class LoadedTensors(TensorSource):
    """Stored tensors under a model's names. A parameter that is not stored is left out.

    `ties` maps a parameter to another, whose values it takes if only that one is stored.
    `any_experts` is for a quantized folder: servers take its experts one by one in every family.
    """

    def __init__(
        self,
        source: TensorSource,
        model: Any,
        ties: Mapping[str, str] | None = None,
        any_experts: bool = False,
    ) -> None:
        self.source, self.origins = source, find_origins(model, source.tensors, any_experts)
        for pair in (ties or {}).items():
            if stored := [self.origins[name] for name in pair if name in self.origins]:
                self.origins = dict.fromkeys(pair, stored[0]) | self.origins
        self.tensors = {name: self._info(origin) for name, origin in self.origins.items()}
        self._starts = lru_cache(maxsize=None)(self._first_rows)
        self._matrix = lru_cache(maxsize=1)(self._transposed_matrix)

    def stored_name(self, part: Part) -> str | None:
        """Return the stored tensor that equals these rows of a parameter.

        Return None if they are only some of a stored tensor, as for an expert in a stored stack, or
        if loading rearranges them.
        """
        origin = self.origins[part.tensor]
        if origin.transposed:
            return None
        rows = np.array(part.rows) if origin.rows is None else origin.rows[_slice(part.rows)]
        starts = self._starts(part.tensor)
        number = int(starts.searchsorted(rows[0], "right")) - 1
        name = origin.sources[number]
        is_whole = np.array_equal(rows, np.arange(starts[number], starts[number + 1]))
        return name if is_whole and self.source.tensors[name].shape == part.shape else None

    def read(self, name: str, rows: range) -> Array:
        origin = self.origins[name]
        if origin.rows is None:
            return self.source.read(origin.sources[0], rows)
        if not origin.transposed:
            return self._gather(name, origin.rows[_slice(rows)])
        height = origin.shape[-2]
        tops = range(rows.start - rows.start % height, rows.stop, height)
        return np.concatenate(
            [self._matrix(name, t // height)[max(rows.start - t, 0) : rows.stop - t] for t in tops]
        )

    def _info(self, origin: Origin) -> TensorInfo:
        dtypes = {self.source.tensors[name].dtype for name in origin.sources}
        return TensorInfo(dtypes.pop() if len(dtypes) == 1 else "F32", origin.shape)

    def _first_rows(self, name: str) -> Array:
        heights = [self.source.tensors[source].rows for source in self.origins[name].sources]
        return np.cumsum([0, *heights])

    def _gather(self, name: str, rows: Array) -> Array:
        """Return these rows, which are numbered through all of a parameter's sources."""
        sources, starts = self.origins[name].sources, self._starts(name)
        read = self.source.read_float32 if self.tensors[name].dtype == "F32" else self.source.read
        owners, blocks = starts.searchsorted(rows, "right") - 1, []
        for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(owners)) + 1):
            own = rows[run] - starts[owners[run[0]]]
            span = read(sources[owners[run[0]]], range(int(own.min()), int(own.max()) + 1))
            blocks.append(span if (np.diff(own) == 1).all() else span[own - own.min()])
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _transposed_matrix(self, name: str, number: int) -> Array:
        origin = self.origins[name]
        assert origin.rows is not None
        rows = origin.rows.reshape(-1, origin.shape[-1])[number]
        return np.ascontiguousarray(self._gather(name, rows).T)


class LoadedWeights(Weights):
    def __init__(self, tensors: LoadedTensors) -> None:
        self.tensors = tensors

    def read(self, name: str, rows: range) -> torch.Tensor:
        return read_tensor(self.tensors, name, rows).float()


def _slice(rows: range) -> slice:
    return slice(rows.start, rows.stop)
