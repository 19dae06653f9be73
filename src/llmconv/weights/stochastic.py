"""Stochastic rounding, and the test of whether a model needs it.

A base's weights lie exactly on the grid of values that its 16-bit dtype can hold. A weak adapter
moves each weight by less than half a grid step, so rounding to nearest moves it straight back.
Stochastic rounding picks the farther neighbour just often enough to be right on average.
"""

import math
import zlib
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorSource

# The number of float32's mantissa bits that each dtype lacks.
_DROPPED_BITS = {"BF16": 16, "F16": 13, "F32": 0}
_TABLE_SIZE = 1 << 16
_ROW_STRIDE = 40503  # the table's size over the golden ratio, which spreads the rows' offsets
_FLOAT32_NOISE = 4  # in ULPs; so small a change comes from DoRA's arithmetic, not from training
_SAMPLED_VALUES = 1 << 16
# At this crowding (see `_crowding`), rounding to nearest loses at most about 2% of a change.
_HARMLESS_CROWDING = 0.01


def noise_for(seed: str, rows: range, columns: int) -> Array:
    """Return uniform 16-bit noise for these rows. It depends only on the seed and row number."""
    numbers = np.arange(rows.start, rows.stop, dtype=np.int64)
    offsets = (zlib.crc32(seed.encode()) + numbers * _ROW_STRIDE) % _TABLE_SIZE
    noise: Array = _windows(columns)[offsets]
    return noise


@cache
def _windows(columns: int) -> Array:
    """Return every window of this length in the noise table, wrapping around its end."""
    return sliding_window_view(np.resize(_table(), _TABLE_SIZE + columns), columns)


@cache
def _table() -> Array:
    """Return all 16-bit numbers, shuffled. RandomState's order is the same in every numpy."""
    return np.random.RandomState(0).permutation(_TABLE_SIZE).astype(np.uint16)


def nearest_would_lose(source: TensorSource, names: Iterable[str], stored: str, dtype: str) -> bool:
    """Return whether rounding these tensors from `stored` to `dtype` would erase a fine-tune.

    Slightly changed weights crowd around the points of a 16-bit grid, while ordinary values spread
    evenly between them. So the test needs no base, and works on another tool's float32 merge too.
    """
    finest, coarsest = _DROPPED_BITS.get(stored, 0), _DROPPED_BITS[dtype]
    by_grid: dict[int, list[tuple[float, int]]] = {
        bits: [] for bits in _DROPPED_BITS.values() if finest < bits <= coarsest
    }
    for name in names if by_grid else ():
        values = _first_values_off_the_grid(source, name, coarsest)
        for bits, found in by_grid.items():
            found.append(_crowding(values, bits, finest))
            if _is_harmful(found[-1:], sigmas=5):
                return True
    return any(_is_harmful(found, sigmas=3) for found in by_grid.values())


def _first_values_off_the_grid(source: TensorSource, name: str, bits: int) -> Array:
    """Return a sample of off-grid values as float32 bits, from the first block that has any.

    Later blocks matter because an adapter may change only a few rows, such as those of new tokens.
    """
    for rows in source.tensors[name].blocks():
        values = source.read_float32(name, rows).view(np.uint32).ravel()
        if len(found := values[values & (1 << bits) - 1 != 0]):
            return np.asarray(found[:: -(-len(found) // _SAMPLED_VALUES)])
    return np.zeros(0, np.uint32)


def _crowding(values: Array, bits: int, finest: int) -> tuple[float, int]:
    """Return how closely the values crowd the grid's points, and how many were counted.

    Crowding is about 1 for values next to the points, and 0 for evenly spread ones. Values on the
    grid lose nothing to rounding, and are not counted.
    """
    step, positions = 1 << bits, 1 << (bits - finest)
    remainders = values & (step - 1)
    distances = np.minimum(remainders, step - remainders)
    distances = distances[distances > _FLOAT32_NOISE]
    if not len(distances):
        return 0, 0
    if_even = step * positions / (positions - 1) / 4
    return float(1 - distances.mean() / if_even), len(distances)


def _is_harmful(samples: list[tuple[float, int]], sigmas: int) -> bool:
    count = sum(count for _, count in samples)
    total = sum(crowding * count for crowding, count in samples)
    # The crowding of one evenly spread value has a variance of 1/3.
    return total > _HARMLESS_CROWDING * count + sigmas * math.sqrt(count / 3)
