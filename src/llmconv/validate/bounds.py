"""What a right subject may differ by, from the reference's own measured noise."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from llmconv.validate.golden import EXACT, Golden, computed_in
from llmconv.validate.measures import Distance, distance, hidden_errors, root_mean_square
from llmconv.validate.subject import Subject
from llmconv.validate.trace import Trace

if TYPE_CHECKING:
    from llmconv.weights.source import Array

NOISE_FACTOR = 3
TOO_NOISY_KL = 0.05
# What two float32 programs may differ by. The first is relative to the largest logit.
FLOAT32_LOGIT_ERROR = 1e-4
FLOAT32_KL = 1e-6
FLOAT32_HIDDEN_ERROR = 1e-3
# GPU kernels round in other places than the run that measured the noise.
GPU_KL = 1e-4


@dataclass(frozen=True)
class Bounds:
    golden: Golden
    expected: Trace
    noisy: list[Trace]  # runs of the right model that differ from `expected` as the subject may
    on_gpu: bool

    @cached_property
    def noise(self) -> list[Distance]:
        return [distance(self.expected, trace, self.golden.top) for trace in self.noisy]

    @property
    def float32_error(self) -> float:
        return FLOAT32_LOGIT_ERROR * max(1.0, float(np.abs(self.expected.logits).max()))

    def kl(self, rows: Array) -> float:
        # A few positions carry most of the noise, so the mean of few rows must allow for one.
        measured = [
            max(n.kl.mean(), n.kl[rows].mean()) + n.kl.max() / rows.sum() for n in self.noise
        ]
        return _above_noise(measured, GPU_KL if self.on_gpu else FLOAT32_KL)

    def logit_error(self) -> float:
        return _above_noise([noise.logit_error.max() for noise in self.noise], self.float32_error)

    def near_tie(self) -> float:
        return _above_noise(
            [noise.margin_error.max() for noise in self.noise], 2 * self.float32_error
        )

    def top1_agreement(self, rows: Array) -> float:
        best_two = np.sort(self.expected.logits[rows, : self.golden.top], axis=1)[:, -2:]
        ties = np.mean(np.ptp(best_two, axis=1) <= 2 * self.float32_error)
        if not self.noisy:
            return float(1 - ties)
        flipped = max(max(n.disagrees.mean(), n.disagrees[rows].mean()) for n in self.noise)
        # Three standard deviations of a count, and one more.
        chance = (3 * np.sqrt(max(flipped * rows.sum(), 1)) + 1) / rows.sum()
        return float(max(0, 1 - NOISE_FACTOR * flipped - chance - ties))

    def hidden_error(self) -> Array:
        """One for each site."""
        assert self.expected.hidden is not None
        bounds = np.full(len(self.expected.hidden), FLOAT32_HIDDEN_ERROR)
        for trace in self.noisy:
            if trace.hidden is not None:
                noise = root_mean_square(hidden_errors(self.expected.hidden, trace.hidden))
                bounds = np.fmax(bounds, NOISE_FACTOR * noise)
        return bounds


def bounds_for(golden: Golden, subject: Subject) -> Bounds:
    on_gpu = subject.on_gpu
    exact, stored = golden.traces[EXACT], golden.with_weights(subject.precision)
    if not on_gpu and not golden.has_adapter:
        return Bounds(golden, stored, [], on_gpu)  # the same weights, so only float32's own error
    noisy = [] if stored is exact else [stored]
    if on_gpu:
        # A float32 engine may multiply in TF32, which is as coarse as float16.
        noisy.append(golden.traces[computed_in(noise_dtype(subject.arithmetic))])
    return Bounds(golden, exact, noisy, on_gpu)


def noise_dtype(arithmetic: str) -> str:
    return "float16" if arithmetic == "float32" else arithmetic


def too_noisy(bounds: Bounds, subject: Subject) -> str | None:
    """Why this precision cannot be judged, and what to use instead."""
    golden, exact = bounds.golden, bounds.golden.traces[EXACT]
    traces = [golden.with_weights(subject.precision), *bounds.noisy]
    worst = float(np.max([distance(exact, trace, golden.top).kl.mean() for trace in traces]))
    if worst <= TOO_NOISY_KL:
        return None
    dtype = "bfloat16" if "bfloat16" in (subject.precision, subject.arithmetic) else "float16"
    if not np.isfinite(worst):
        return f"The model itself overflows in {dtype}; use --dtype bfloat16 or float32."
    better = "float16" if dtype == "bfloat16" else "float32"
    return f"{dtype} alone moves this model by a KL of {worst:.2g}, too much to judge; use --dtype {better}."


def _above_noise(measured: list[float], floor: float) -> float:
    return float(max([floor, *(NOISE_FACTOR * value for value in measured if np.isfinite(value))]))
