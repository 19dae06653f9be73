"""Stochastic rounding, and the test of whether a model needs it.

A base's weights lie exactly on the grid of its 16-bit dtype. A faint adapter moves each weight by
less than half a step, so rounding to the nearest value moves it straight back. Stochastic rounding
goes to the farther neighbour with a probability that makes the result right on average.
"""

import math
import zlib
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorSource

# The bits of a float32 that each dtype lacks.
_DROPPED_BITS = {"BF16": 16, "F16": 13, "F32": 0}
_TABLE_SIZE = 1 << 16
_ROW_STRIDE = 40503  # the table's size over the golden ratio, which spreads the rows' offsets
_FLOAT32_NOISE = 4  # in last bits: so small a change is DoRA's arithmetic, not training
_SAMPLED_VALUES = 1 << 16
# Rounding to the nearest loses at most about twice this share of a change.
_HARMLESS_CROWDING = 0.01


def noise_for(seed: str, rows: range, columns: int) -> Array:
    """Uniform 16-bit noise for these rows. It depends only on the seed and on each row's number."""
    numbers = np.arange(rows.start, rows.stop, dtype=np.int64)
    offsets = (zlib.crc32(seed.encode()) + numbers * _ROW_STRIDE) % _TABLE_SIZE
    noise: Array = _windows(columns)[offsets]
    return noise


@cache
def _windows(columns: int) -> Array:
    """Every run of this length in the table, which wraps around."""
    return sliding_window_view(np.resize(_table(), _TABLE_SIZE + columns), columns)


@cache
def _table() -> Array:
    """Each 16-bit number once. RandomState gives the same order in every release of numpy."""
    return np.random.RandomState(0).permutation(_TABLE_SIZE).astype(np.uint16)


def nearest_would_lose(source: TensorSource, names: Iterable[str], stored: str, dtype: str) -> bool:
    """Whether these tensors of the dtype `stored` hold a change that rounding to `dtype` erases.

    Such values crowd around the points of a 16-bit grid, and ordinary ones spread evenly between
    them. So the test needs no base, and works on another tool's float32 merge too.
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
    """As the bits of float32 values. An adapter may change only a few rows, such as new tokens."""
    for rows in source.tensors[name].blocks():
        values = source.read_float32(name, rows).view(np.uint32).ravel()
        if len(found := values[values & (1 << bits) - 1 != 0]):
            return np.asarray(found[:: -(-len(found) // _SAMPLED_VALUES)])
    return np.zeros(0, np.uint32)


def _crowding(values: Array, bits: int, finest: int) -> tuple[float, int]:
    """About 1 if the values lie beside the grid's points, and 0 if they spread evenly.

    Also returns how many values were counted. Those on the grid lose nothing, and are left out.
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
