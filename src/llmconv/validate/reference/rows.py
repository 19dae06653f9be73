"""The live reference's own weights, by row. A quantized subject is compared with every value."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from llmconv.hf.live.loading import quietly
from llmconv.hf.live.structure import transposed_weights
from llmconv.hf.live.weights import Weights
from llmconv.validate.golden.weights import WeightEntry
from llmconv.validate.reference.known_differences import AsInCheckpoint
from llmconv.validate.reference.variants import Reference
from llmconv.validate.reference.weights import Rounded
from llmconv.weights.source import Array


class ReferenceRows:
    """Each method gives [rows, width], with a linear layer's outputs as the rows."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._transposed = reference, transposed_weights(reference.skeleton)
        self._whole = lru_cache(maxsize=2)(lambda weights, *matrix: weights.load(*matrix).T)
        self._in_dtype = lru_cache(maxsize=4)(self._rounded_weights)
        with quietly():
            self._bare = reference.bare

    def merged(self, entry: WeightEntry, rows: Array, dtype: str = "float32") -> Tensor:
        """With the adapters, and the roundings that a float checkpoint in this dtype has."""
        return self._read(self._in_dtype(dtype, entry.origin == "folded"), entry, rows)

    def bare(self, entry: WeightEntry, rows: Array) -> Tensor:
        return self._read(self._bare, entry, rows)

    def _rounded_weights(self, dtype: str, folded: bool) -> Weights:
        reference = self._reference
        if folded:
            return AsInCheckpoint(reference.merged, reference.facts, reference.config, dtype)
        return Rounded(reference.merged, dtype)

    def _read(self, weights: Weights, entry: WeightEntry, rows: Array) -> Tensor:
        with quietly():
            if entry.name in self._transposed:
                whole: Tensor = self._whole(weights, entry.name, (entry.width, entry.rows))
                return whole[torch.from_numpy(rows)]
            runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
            return torch.cat([weights.read(entry.name, range(r[0], r[-1] + 1)) for r in runs])
