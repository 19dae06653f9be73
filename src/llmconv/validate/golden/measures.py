"""Distances between two traces."""

from dataclasses import dataclass

import numpy as np

from llmconv.validate.golden.trace import Trace
from llmconv.weights.dtypes import Array

# Every 16-bit run is allowed this much: GPU kernels round in other places than transformers does.
NEGLIGIBLE_KL = 1e-4
_RIVALS = 5


@dataclass(frozen=True)
class Distance:
    """By row. Values are NaN where either trace is not finite."""

    kl: Array
    logit_error: Array
    disagrees: Array
    margin_error: Array  # in the gaps between the likeliest token and its rivals

    def summary(self) -> dict[str, float | None]:
        return {
            "kl": finite(self.kl.mean()),
            "max_logit_error": finite(self.logit_error.max()),
            "top1_agreement": finite(1 - self.disagrees.mean()),
        }


def finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def distance(expected: Trace, found: Trace, top: int) -> Distance:
    with np.errstate(invalid="ignore", over="ignore"):
        ours, theirs = log_probabilities(expected, top), log_probabilities(found, top)
        errors = found.logits.astype(np.float64) - expected.logits
        rivals = errors[:, : min(_RIVALS, top)]
        return Distance(
            kl=np.maximum((np.exp(ours) * (ours - theirs)).sum(axis=1), 0),
            logit_error=np.maximum(np.abs(errors).max(axis=1), np.abs(found.rest - expected.rest)),
            disagrees=found.best != expected.best,
            margin_error=np.abs(rivals - rivals[:, :1]).max(axis=1),
        )


def hidden_errors(expected: Array, found: Array) -> Array:
    """Return each hidden state's error relative to its length, as [sites, sketched rows]."""
    lengths = np.linalg.norm(expected.astype(np.float64), axis=-1)
    # A state that happens to be tiny must not make a tiny error look large.
    scale = np.maximum(lengths, 0.1 * np.median(lengths, axis=-1, keepdims=True)) + 1e-12
    with np.errstate(invalid="ignore"):
        return np.asarray(np.linalg.norm(found.astype(np.float64) - expected, axis=-1) / scale)


def root_mean_square(values: Array) -> Array:
    return np.asarray(np.sqrt(np.square(values).mean(axis=-1)))


def log_probabilities(trace: Trace, top: int) -> Array:
    """Return the log-probabilities of the top tokens, and a last column for all the others."""
    logits = np.column_stack([trace.logits[:, :top], trace.rest]).astype(np.float64)
    with np.errstate(invalid="ignore"):
        logits -= logits.max(axis=1, keepdims=True)
        return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
