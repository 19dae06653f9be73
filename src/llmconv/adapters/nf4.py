"""Round values to NF4 and back, as bitsandbytes does on a CPU when it loads a model in 4 bits.

A matrix is flattened and cut into groups of 64 values. Each group is divided by its largest
magnitude (its scale), and each value goes to the nearest of 16 levels. Double quantization then
rounds the scales too, to 8 bits, in groups of 256 and around their mean. All of it is in float32.
"""

from functools import cache

import numpy as np

from llmconv.weights.dtypes import Array

GROUP = 64
_SCALE_GROUP = 256
# Quantiles of a normal distribution, from appendix E of the QLoRA paper.
_LEVELS = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
    np.float32,
)  # fmt: skip
_TINY = np.float32(1e-38)
_GRID_STEPS = 65535


def scales_of(values: Array, group: int = GROUP) -> Array:
    scales: Array = np.abs(_grouped(values, group)).max(axis=1)
    return scales


def round_trip(values: Array, stored_scales: Array | None = None) -> Array:
    """Quantize flat values to NF4 and dequantize them. They must start at a group boundary.

    Quantization uses the exact scales. Dequantization uses `stored_scales`, if they are given.
    """
    groups, scales = _grouped(values, GROUP), scales_of(values)
    divisors = np.maximum(scales, _TINY)[:, None]
    unit = groups * (1 / divisors)
    if len(values) % GROUP:  # bitsandbytes divides in a short last group; that rounds differently
        unit[-1] = groups[-1] / divisors[-1]
    codes = np.zeros(unit.shape, np.uint8)
    for edge in _midpoints(_LEVELS):  # 15 vectorised passes beat one binary search
        codes += (unit > edge).view(np.uint8)
    restored = _LEVELS.take(codes)
    restored *= (scales if stored_scales is None else stored_scales)[:, None]
    return restored.reshape(-1)[: len(values)]


def double_quantized(scales: Array) -> Array:
    """Return all the scales of one matrix after a round trip through 8 bits."""
    mean = _sum_as_torch_does(scales) / np.float32(len(scales))
    restored = scales - mean
    for start in range(0, len(scales), step := 256 * _SCALE_GROUP):  # keeps the temporaries small
        part = restored[start : start + step]
        largest = scales_of(part, _SCALE_GROUP)[:, None]
        unit = (_grouped(part, _SCALE_GROUP) * (1 / np.maximum(largest, _TINY))).clip(-1, 1)
        steps = (unit + 1) * np.float32(0.5) * np.float32(_GRID_STEPS) + np.float32(0.5)
        levels = _level_at_each_step()[steps.astype(np.uint16)]
        part[:] = (levels * largest + mean).reshape(-1)[: len(part)]
    return restored


@cache
def _level_at_each_step() -> Array:
    """Return the CPU kernel's lookup table: the 8-bit level for each step of a grid on [-1, 1]."""
    levels = _eight_bit_levels()
    grid = 2 * np.arange(_GRID_STEPS + 1, dtype=np.float32) / np.float32(_GRID_STEPS) - 1
    return levels[np.searchsorted(_midpoints(levels), grid)]


def _eight_bit_levels() -> Array:
    """Return bitsandbytes' "dynamic" levels: 7 decades, each with twice as many as the last."""
    decades = []
    for decade in range(7):
        count, low = 2**decade, np.float32(0.1)
        # Like torch.linspace, step inwards from both ends, and round each point once.
        step, index = float((np.float32(1) - low) / np.float32(count)), np.arange(count + 1)
        edges = np.where(2 * index < count, float(low) + step * index, 1 - step * (count - index))
        decades.append(np.float32(10.0 ** (decade - 6)) * _midpoints(edges.astype(np.float32)))
    positive = np.concatenate(decades)
    return np.concatenate([-positive[::-1], [0], positive, [1]]).astype(np.float32)


def _sum_as_torch_does(values: Array) -> np.float32:
    """Sum float32 values in the order that torch uses on one x86 thread.

    The order decides the last bit. torch keeps 32 running sums, and accumulates them in a cascade
    of four levels.
    """
    vectors, loose = np.split(values, [len(values) // 8 * 8])
    rows, spare = np.split(vectors, [len(vectors) // 32 * 32])
    rows = rows.reshape(-1, 32)
    run = 1 << max(4, (len(rows) - 1).bit_length() // 4)
    sums = np.zeros(32, np.float32)
    for _ in range(3):
        whole, rest = np.split(rows, [len(rows) // run * run])
        sums += rest.sum(axis=0)
        rows = whole.reshape(-1, run, 32).sum(axis=1)
    first, *others = (sums + rows.sum(axis=0)).reshape(4, 8)
    lanes = sum([*spare.reshape(-1, 8), *others], first)
    return np.float32(sum([*loose, *lanes], np.float32(0)))


def _midpoints(levels: Array) -> Array:
    midpoints: Array = (levels[:-1] + levels[1:]) / np.float32(2)
    return midpoints


def _grouped(values: Array, group: int) -> Array:
    flat = values.reshape(-1)
    return (np.pad(flat, (0, short)) if (short := -len(flat) % group) else flat).reshape(-1, group)
