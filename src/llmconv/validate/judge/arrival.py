"""Proof that an adapter arrived. Its change can be smaller than rounding noise, so closeness to
the reference is not enough: the subject must lie at the adapter's end of the line from the base."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from llmconv.hf.names import layer_of
from llmconv.validate.golden.file import BASE, EXACT, Golden
from llmconv.validate.golden.trace import Trace
from llmconv.validate.judge.bounds import NOISE_FACTOR, Bounds
from llmconv.weights.floats import narrow, widen
from llmconv.weights.source import FLOAT_CODES, Array

TOLERANCE = 0.25  # of the adapter's change; another tool's merge may round differently
_TOO_UNSURE = 0.75
_FEWEST_CHANGED = 8


@dataclass(frozen=True)
class Share:
    """How much of the adapter's change is there: 1 for all, 0 for the bare base."""

    value: float
    tolerance: float = TOLERANCE
    tensor: str = ""

    @property
    def missing(self) -> float:
        return abs(1 - self.value)


def share_in_weights(golden: Golden, probed: list[Array], precision: str) -> list[Share]:
    """For each matrix, in model order. Those with too few changed values are pooled by layer."""
    code, shares = FLOAT_CODES[precision], []
    faint: dict[int | None, list[tuple[str, Array, Array]]] = defaultdict(list)
    for probe, values, found in zip(
        golden.description.probes, golden.probe_values, probed, strict=True
    ):
        stored = np.ascontiguousarray(values[:, : found.shape[0], : found.shape[1]])
        before, after = widen(narrow(stored, code, probe.tensor), code).astype(np.float64)
        change, seen = (after - before).ravel(), (found - before).ravel()
        if np.count_nonzero(change) >= _FEWEST_CHANGED:
            shares.append(Share(float(seen @ change / (change @ change)), tensor=probe.tensor))
        elif change.any():
            faint[layer_of(probe.tensor)].append((probe.tensor, change, seen))
    for parts in faint.values():
        value = sum(seen @ change for _, change, seen in parts) / sum(
            change @ change for _, change, _ in parts
        )
        shares.append(Share(float(value), tensor=parts[0][0]))
    # If rounding leaves nothing of the change, the subject is the bare base.
    return shares or [Share(0.0, tensor=probe.tensor) for probe in golden.description.probes[:1]]


def adapter_has_effect(bounds: Bounds) -> bool:
    change = np.abs(bounds.golden.traces[EXACT].logits - bounds.golden.traces[BASE].logits)
    return bool(change.max() > bounds.float32_error)


def share_in_logits(bounds: Bounds, found: Trace, precision: str) -> Share | None:
    """None where noise would drown the adapter's effect."""
    golden, rows = bounds.golden, found.present
    if not rows.any():
        return None

    def from_base(trace: Trace) -> Array:
        # From the base as rounded, or the rounding that both share would count as the adapter.
        moved = (trace.logits - golden.bare(precision).logits)[rows, : golden.top].astype(
            np.float64
        )
        return np.asarray(moved - moved.mean(axis=1, keepdims=True)).ravel()

    effect = from_base(golden.with_weights(precision))
    size = effect @ effect
    if not size > 0:
        return Share(0.0)
    doubt = bounds.float32_error * np.sqrt(len(effect) / size / rows.sum())
    for trace in bounds.noisy:
        noise = from_base(trace) - effect
        doubt = max(doubt, abs(noise @ effect) / size, np.sqrt(noise @ noise / size / rows.sum()))
    tolerance = max(TOLERANCE, NOISE_FACTOR * float(doubt))
    return (
        Share(float(from_base(found) @ effect / size), tolerance)
        if tolerance < _TOO_UNSURE
        else None
    )
