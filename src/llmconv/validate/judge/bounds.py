"""What a right subject may differ by, from the reference's own measured noise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import EXACT, PERTURBED, Golden, computed_in
from llmconv.validate.golden.measures import Distance, distance, hidden_errors, root_mean_square
from llmconv.validate.golden.trace import Trace
from llmconv.validate.subjects.base import Subject
from llmconv.weights.source import Array

NOISE_FACTOR = 3
TOO_NOISY_KL = 0.05
# Two float32 programs differ so little that their bounds can afford a wide margin, and a floor.
FLOAT32_NOISE_FACTOR = 10
FLOAT32_LOGIT_ERROR = 1e-4  # of the largest logit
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

    @cached_property
    def _float32_noise(self) -> Distance:
        return distance(self.golden.traces[EXACT], self.golden.traces[PERTURBED], self.golden.top)

    @cached_property
    def float32_error(self) -> float:
        floor = FLOAT32_LOGIT_ERROR * max(1.0, float(np.abs(self.expected.logits).max()))
        return max(floor, FLOAT32_NOISE_FACTOR * float(self._float32_noise.logit_error.max()))

    def kl(self, rows: Array) -> float:
        def mean(noise: Distance) -> float:
            # A few positions carry most of the noise, so the mean of few rows must allow for one.
            return float(max(noise.kl.mean(), noise.kl[rows].mean()) + noise.kl.max() / rows.sum())

        floor = GPU_KL if self.on_gpu else FLOAT32_KL
        floor = max(floor, FLOAT32_NOISE_FACTOR * mean(self._float32_noise))
        return _above_noise([mean(noise) for noise in self.noise], floor)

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
        traces = self.golden.traces
        pairs = [(FLOAT32_NOISE_FACTOR, traces[EXACT], traces[PERTURBED])]
        pairs += [(NOISE_FACTOR, self.expected, trace) for trace in self.noisy]
        bounds = np.full(1 + 2 * self.golden.facts.layers, FLOAT32_HIDDEN_ERROR)
        for factor, first, second in pairs:
            if first.hidden is not None and second.hidden is not None:
                noise = root_mean_square(hidden_errors(first.hidden, second.hidden))
                bounds = np.fmax(bounds, factor * noise)
        return bounds


def bounds_for(golden: Golden, subject: Subject) -> Bounds:
    exact, stored = golden.traces[EXACT], golden.with_weights(subject.precision)
    if not subject.on_gpu and not golden.has_adapter:
        return Bounds(golden, stored, [], on_gpu=False)  # the same weights, so only float32's error
    noisy = [] if stored is exact else [stored]
    if subject.on_gpu:
        noisy += _runs(golden, subject)
    return Bounds(golden, exact, noisy, subject.on_gpu)


def noise_dtypes(facts: ModelFacts, subject: Subject) -> list[str]:
    """The 16-bit runs of the reference that judging this subject takes."""
    if subject.on_gpu:
        # A float32 engine may multiply in TF32, which is as coarse as float16.
        return ["float16" if subject.dtype == "float32" else subject.dtype]
    # The CPU runs in float32, but a dtype that the model was not published in may not suit it.
    return [subject.dtype] if subject.dtype in {"float16", "bfloat16"} - {facts.dtype} else []


def too_noisy(golden: Golden, subject: Subject) -> str | None:
    """Why this precision cannot be judged, and what to use instead."""
    traces = [(subject.dtype, trace) for trace in _runs(golden, subject)]
    for dtype, trace in (*traces, (subject.precision, golden.with_weights(subject.precision))):
        kl = distance(golden.traces[EXACT], trace, golden.top).kl.mean()
        if not np.isfinite(kl):
            return f"The model itself overflows in {dtype}; use --dtype bfloat16 or float32."
        if kl > TOO_NOISY_KL:
            better = "float16" if dtype == "bfloat16" else "float32"
            return (
                f"In {dtype}, transformers itself is a KL of {kl:.2g} from float32, "
                f"too noisy to judge; use --dtype {better}."
            )
    return None


def _runs(golden: Golden, subject: Subject) -> list[Trace]:
    return [golden.traces[computed_in(dtype)] for dtype in noise_dtypes(golden.facts, subject)]


def _above_noise(measured: list[float], floor: float) -> float:
    return float(max([floor, *(NOISE_FACTOR * value for value in measured if np.isfinite(value))]))
