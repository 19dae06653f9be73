"""Finds a quantized folder's matrices in the model, where loading may stack, split or join them."""

from dataclasses import dataclass

import numpy as np

from llmconv.hf.live.loaded import LoadedTensors
from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.headers import unreadable
from llmconv.weights.dtypes import Array
from llmconv.weights.source import Part


@dataclass(frozen=True)
class Place:
    """Rows of a stored tensor, in rising order, and the rows of a loaded matrix that they fill."""

    stored: str
    rows: Array
    loaded_rows: Array


def coded_places(loaded: LoadedTensors, part: Part) -> list[Place]:
    """Return where these rows of a parameter are stored, or nothing if none of it is quantized."""
    origin, weights = loaded.origins[part.tensor], loaded.source
    if not isinstance(weights, Decoded) or weights.matrices.isdisjoint(origin.sources):
        return []
    if origin.transposed:
        raise unreadable(origin.sources[0], "codes that transformers transposes as it loads them")
    rows = np.asarray(part.rows) if origin.rows is None else origin.rows[np.asarray(part.rows)]
    starts = np.cumsum([0, *(weights.tensors[name].rows for name in origin.sources)])
    owners, order = starts.searchsorted(rows, "right") - 1, np.argsort(rows)
    return [
        Place(origin.sources[owner], rows[own] - starts[owner], own)
        for owner in np.unique(owners)
        for own in [order[owners[order] == owner]]
    ]
