"""The live reference's own weights, by row, for comparisons that a sketch is too coarse for."""

from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from llmconv.hf.live.experts import matrices_of
from llmconv.hf.live.loading import quietly
from llmconv.hf.live.structure import transposed_weights
from llmconv.hf.live.weights import Weights
from llmconv.validate.golden.weights import WeightEntry
from llmconv.validate.reference.known_differences import AsInCheckpoint
from llmconv.validate.reference.variants import Reference
from llmconv.validate.reference.weights import Rounded
from llmconv.weights.dtypes import Array
from llmconv.weights.source import Part


class ReferenceRows:
    """Each method gives [rows, width], with a linear layer's outputs as the rows."""

    def __init__(
        self, open_reference: Callable[[], Reference], stochastic_in: tuple[str, ...]
    ) -> None:
        """The reference is opened only if a row is asked for."""
        self._open, self._stochastic_in = open_reference, stochastic_in
        self._whole = lru_cache(maxsize=2)(lambda weights, *matrix: weights.load(*matrix).T)
        self._in_dtype = lru_cache(maxsize=4)(self._rounded_weights)

    @cached_property
    def _reference(self) -> Reference:
        reference = self._open()
        reference.stochastic_in = self._stochastic_in
        return reference

    @cached_property
    def _transposed(self) -> set[str]:
        return transposed_weights(self._reference.skeleton)

    @cached_property
    def _bare(self) -> Weights:
        with quietly():
            return self._reference.bare

    @cached_property
    def _places(self) -> dict[str, Part]:
        """Where each matrix lies. An expert's may be some rows of a stack."""
        return matrices_of(self._reference.skeleton)

    def merged(self, entry: WeightEntry, rows: Array, dtype: str = "float32") -> Tensor:
        """Return rows with the adapters merged, rounded as in a checkpoint of this dtype."""
        return self._read(self._in_dtype(dtype, entry.origin == "folded"), entry, rows)

    def bare(self, entry: WeightEntry, rows: Array) -> Tensor:
        return self._read(self._bare, entry, rows)

    def _rounded_weights(self, dtype: str, folded: bool) -> Weights:
        reference = self._reference
        with quietly():
            merged = reference.merged_for(dtype)
        if folded:
            return AsInCheckpoint(merged, reference.facts, reference.config, dtype)
        return Rounded(merged, dtype)

    def _read(self, weights: Weights, entry: WeightEntry, rows: Array) -> Tensor:
        with quietly():
            if entry.name in self._transposed:
                whole: Tensor = self._whole(weights, entry.name, (entry.width, entry.rows))
                return whole[torch.from_numpy(rows)]
            place = self._places[entry.name]
            runs = np.split(rows + place.rows.start, np.flatnonzero(np.diff(rows) != 1) + 1)
            return torch.cat([weights.read(place.tensor, range(r[0], r[-1] + 1)) for r in runs])
