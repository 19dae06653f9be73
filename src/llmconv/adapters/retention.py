"""Measures how much of an adapter's change survives rounding to the output dtype."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from llmconv.adapters.terms import Overlay, Stored
from llmconv.events import warn
from llmconv.hf.model import Model
from llmconv.weights.floats import narrow, tuned_for_blocks, widen
from llmconv.weights.source import FLOAT_NAMES, Array, TensorSource

_SAMPLED_BLOCKS = 2
_ENOUGH_KEPT = 0.8


@dataclass(frozen=True)
class Retention:
    tensors_changed: int
    kept: float | None  # <stored, true> / <true, true>, of the change after and before rounding
    error: float | None  # |stored - true| / |true|


@dataclass(frozen=True)
class _Sums:
    changed: bool
    true_squared: float
    product: float
    error_squared: float


def adapted_tensors(base: Model, merged: Model) -> list[str]:
    """The float tensors that an adapter edits or replaces. A tied head counts as the embedding."""
    if not isinstance(merged.weights, Overlay):
        return []
    return [
        name
        for name, term in merged.weights.terms.items()
        if not (isinstance(term, Stored) and term.source is base.weights)
        and not (name == merged.head and merged.head_is_embedding)
        and term.info.dtype in FLOAT_NAMES
    ]


def measure_retention(base: Model, merged: Model, dtype: str) -> Retention:
    with tuned_for_blocks():
        names = adapted_tensors(base, merged)
        sums = [_measure(base.weights, merged.weights, name, dtype) for name in names]
    changed = sum(item.changed for item in sums)
    total = sum(item.true_squared for item in sums)
    if not total:
        if not changed and isinstance(merged.weights, Overlay):
            warn("the adapter's change is all zero, so this is the base model; was it trained?")
        return Retention(changed, None, None)
    kept = sum(item.product for item in sums) / total
    # One retrained embedding can outweigh all the LoRA matrices, so look at the median too.
    typical = statistics.median(s.product / s.true_squared for s in sums if s.true_squared)
    if min(kept, typical) < _ENOUGH_KEPT:
        better = "--dtype float16 or --dtype float32" if dtype == "BF16" else "--dtype float32"
        warn(
            f"only {min(kept, typical):.0%} of the adapter's change survives rounding to "
            f"{FLOAT_NAMES[dtype]}" + (f"; {better} keeps more" if dtype != "F32" else "")
        )
    return Retention(changed, kept, math.sqrt(sum(item.error_squared for item in sums) / total))


def _measure(base: TensorSource, merged: TensorSource, name: str, dtype: str) -> _Sums:
    """Estimate the sums from a few blocks. Others are read only if those show no change."""

    def rounded(values: Array) -> Array:
        return widen(narrow(values, dtype, name), dtype)

    old, new = base.tensors[name], merged.tensors[name]
    blocks = list(new.blocks())
    stride = -(-len(blocks) // _SAMPLED_BLOCKS)
    sampled = blocks[::stride]
    changed, totals = old.shape != new.shape, np.zeros(3)
    for index, block in enumerate(sampled + [b for i, b in enumerate(blocks) if i % stride]):
        if changed and index >= len(sampled):
            break
        if rows := range(block.start, min(block.stop, old.rows)):
            before, after = base.read_float32(name, rows), merged.read_float32(name, rows)
            true, stored = (after - before).ravel(), (rounded(after) - rounded(before)).ravel()
            changed = changed or bool(stored.any())
            weight = len(blocks) / len(sampled) if index < len(sampled) else 1
            error = stored - true
            totals += weight * np.array([true @ true, true @ stored, error @ error])
    return _Sums(changed, *map(float, totals))
