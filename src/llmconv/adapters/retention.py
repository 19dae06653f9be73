"""Measure how much of an adapter's change survives rounding or quantization."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from llmconv.adapters.terms import Overlay, Stored
from llmconv.events import warn
from llmconv.hf.model import Model
from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.floats import narrow, tuned_for_blocks, widen
from llmconv.weights.source import TensorSource

_SAMPLED_BLOCKS = 2


@dataclass
class Retention:
    """Running sums that compare the true change (before rounding) with the stored change."""

    tensors_changed: int = 0
    true_squared: float = 0
    product: float = 0
    error_squared: float = 0

    def add(self, true: Array, stored: Array, weight: float) -> None:
        """Add a sample of both changes. Each sampled value represents `weight` values."""
        true, error = true.ravel(), (stored - true).ravel()
        self.true_squared += weight * float(true @ true)
        self.product += weight * float(true @ stored.ravel())
        self.error_squared += weight * float(error @ error)

    @property
    def kept(self) -> float | None:
        """The share that survives, <stored, true> / <true, true>. None if nothing changes."""
        return self.product / self.true_squared if self.true_squared else None

    @property
    def error(self) -> float | None:
        """The relative error, |stored - true| / |true|."""
        return math.sqrt(self.error_squared / self.true_squared) if self.true_squared else None


def adapted_tensors(base: Model, merged: Model) -> list[str]:
    """Return the float tensors that an adapter edits or replaces. A tied head is not listed."""
    if not isinstance(merged.weights, Overlay):
        return []
    return [
        name
        for name, term in merged.weights.terms.items()
        if not (isinstance(term, Stored) and term.source is base.weights)
        and not (name == merged.head and merged.head_is_embedding)
        and term.info.dtype in FLOAT_NAMES
    ]


def measure_retention(
    base: Model, merged: Model, written: TensorSource, quantized: Collection[str] = ()
) -> Retention:
    """Estimate the retention from a few blocks of each adapted tensor.

    The `quantized` tensors only count towards `tensors_changed`. The quantizer adds their sums.
    """
    retention, names = Retention(), adapted_tensors(base, merged)
    with tuned_for_blocks():
        for name in names:
            sums = Retention() if name in quantized else retention
            retention.tensors_changed += _add(sums, base.weights, merged.weights, written, name)
    if names and not retention.tensors_changed:
        warn("the adapter's change is all zero, so this is the base model; was it trained?")
    return retention


def _add(
    retention: Retention, base: TensorSource, merged: TensorSource, written: TensorSource, name: str
) -> bool:
    """Add a sample of one tensor to the sums, and return whether the tensor changed.

    If the sample shows no change, read on until a block does.
    """
    old, new, dtype = base.tensors[name], merged.tensors[name], written.tensors[name].dtype
    blocks = list(new.blocks())
    stride = -(-len(blocks) // _SAMPLED_BLOCKS)
    sampled = blocks[::stride]
    changed = old.shape != new.shape
    for index, block in enumerate(sampled + [b for i, b in enumerate(blocks) if i % stride]):
        if changed and index >= len(sampled):
            break
        if rows := range(block.start, min(block.stop, old.rows)):
            before = base.read_float32(name, rows)
            true = merged.read_float32(name, rows) - before
            if dtype in FLOAT_NAMES and dtype != old.dtype:  # casting the base is not a change
                before = widen(narrow(before, dtype, name), dtype)
            weight = len(blocks) / len(sampled) if index < len(sampled) else 1
            retention.add(true, written.read_float32(name, rows) - before, weight)
            changed = changed or bool(true.any())
    return changed
