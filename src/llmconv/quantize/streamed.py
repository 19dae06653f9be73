"""Quantize matrices a few rows at a time, as a merge copies them. It needs no calibration."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from llmconv.adapters.retention import Retention
from llmconv.events import task
from llmconv.hf.rounding import Rounded
from llmconv.quantize import fp8
from llmconv.quantize.sketches import sketch_of, sketch_of_quantized
from llmconv.quantize.types import QuantizedMatrix
from llmconv.schemes import Format
from llmconv.weights.dtypes import Array
from llmconv.weights.floats import require_finite, tuned_for_blocks
from llmconv.weights.source import Part, TensorSource
from llmconv.weights.writer import default_threads, in_threads

_STRIP_VALUES = 1 << 21
_STRIP_MULTIPLE = 128  # rows, so that a strip holds whole blocks
_MEASURED_ROWS = 16  # of each strip, for the adapter's retention


@dataclass(frozen=True)
class Sources:
    weights: TensorSource  # to quantize
    rounded: Rounded | None  # the same in the output's dtype, if that differs
    base: TensorSource | None  # the model without its adapters, if it has any


@dataclass(frozen=True)
class Strip:
    """Consecutive rows of a quantized matrix."""

    name: str
    first_row: int
    matrix: QuantizedMatrix


def quantize_strips(
    parts: Mapping[str, Part],
    sources: Sources,
    weights: Format,
    dtype: str,
    retention: Retention,
    threads: int | None,
) -> Generator[Strip, None, None]:
    """Yield the strips of every matrix. `retention` gets what is left of the adapters."""

    def quantize(strip: tuple[str, range]) -> tuple[Strip, tuple[Array, Array] | None]:
        name, rows = strip
        tensor = parts[name].tensor
        values, sketches = _read(sources, tensor, rows)
        require_finite(sketches, tensor)
        result = fp8.quantize_rows(values, weights, dtype)
        result = replace(result, sketches=np.column_stack([sketches, sketch_of_quantized(result)]))
        changes = None
        if sources.base:
            base = sources.base.read_float32(tensor, rows[:_MEASURED_ROWS])
            changes = values[: len(base)] - base, result.dequantized(slice(len(base))) - base
        return Strip(name, rows.start - parts[name].rows.start, result), changes

    threads = threads or default_threads(per_core=1)  # the caller's thread does the writing
    strips = ((name, rows) for name, part in parts.items() for rows in _strips(part))
    with (
        tuned_for_blocks(),
        task(
            "quantizing", sum(len(part.rows) * part.shape[1] for part in parts.values())
        ) as advance,
        closing(in_threads(quantize, strips, threads)) as results,
    ):
        for strip, changes in results:
            if changes and changes[0].any():
                retention.add(*changes, len(strip.matrix.codes) / len(changes[0]))
            yield strip
            advance(strip.matrix.codes.size)


def _strips(part: Part) -> list[range]:
    height = max(1, _STRIP_VALUES // part.shape[1] // _STRIP_MULTIPLE) * _STRIP_MULTIPLE
    return [part.rows[start : start + height] for start in range(0, len(part.rows), height)]


def _read(sources: Sources, tensor: str, rows: range) -> tuple[Array, Array]:
    """Return these rows in float32, and their sketches before and after rounding to the dtype."""
    values = np.empty((len(rows), sources.weights.tensors[tensor].columns), np.float32)
    sketches = np.empty((len(rows), 2), np.float32)
    for piece, exact in sources.weights.read_in_blocks(tensor, rows):
        place = slice(piece.start - rows.start, piece.stop - rows.start)
        values[place] = exact
        rounded = sources.rounded.as_written(tensor, piece, exact) if sources.rounded else exact
        sketches[place, 0], sketches[place, 1] = sketch_of(exact), sketch_of(rounded)
    return values, sketches
