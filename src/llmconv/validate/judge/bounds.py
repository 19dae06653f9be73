"""How far a correct subject may be from the reference, based on the reference's measured noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from llmconv.validate.golden.file import (
    EXACT,
    PERTURBED,
    Golden,
    computed_in,
)
from llmconv.validate.golden.measures import (
    NEGLIGIBLE_KL,
    Distance,
    distance,
    hidden_errors,
    root_mean_square,
)
from llmconv.validate.golden.trace import Trace, site_count
from llmconv.weights.dtypes import Array

NOISE_FACTOR = 3
TOO_NOISY_KL = 0.05
# Two float32 implementations differ very little, so their bounds get a wide margin and a floor.
FLOAT32_NOISE_FACTOR = 10
FLOAT32_LOGIT_ERROR = 1e-4  # of the largest logit
FLOAT32_KL = 1e-6
FLOAT32_HIDDEN_ERROR = 1e-3


@dataclass(frozen=True)
class Bounds:
    golden: Golden
    expected: Trace
    noisy: list[Trace]  # correct runs, as far from `expected` as the subject may be
    on_gpu: bool
    slack: float = 1  # scales the error of those runs, to give the subject's allowance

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
        floor = NEGLIGIBLE_KL if self.on_gpu else FLOAT32_KL
        floor = max(floor, FLOAT32_NOISE_FACTOR * generous_mean_kl(self._float32_noise, rows))
        # KL grows as the square of an error, so the slack counts here and again in `_above`.
        means = [self.slack * generous_mean_kl(noise, rows) for noise in self.noise]
        return self._above(means, floor)

    def logit_error(self) -> float:
        return self._above([noise.logit_error.max() for noise in self.noise], self.float32_error)

    def near_tie(self) -> float:
        return self._above(
            [noise.margin_error.max() for noise in self.noise], 2 * self.float32_error
        )

    def top1_agreement(self, rows: Array) -> float:
        best_two = np.sort(self.expected.logits[rows, : self.golden.top], axis=1)[:, -2:]
        ties = np.mean(np.ptp(best_two, axis=1) <= 2 * self.float32_error)
        if not self.noisy:
            return float(1 - ties)
        flipped = max(max(n.disagrees.mean(), n.disagrees[rows].mean()) for n in self.noise)
        # Allow for chance: three standard deviations of the number of flips, plus one flip.
        chance = (3 * np.sqrt(max(flipped * rows.sum(), 1)) + 1) / rows.sum()
        return float(max(0, 1 - NOISE_FACTOR * self.slack * flipped - chance - ties))

    def hidden_error(self) -> Array:
        """Return the bound for each site: the embedding, and every attention and MLP output."""
        traces = self.golden.traces
        pairs: list[tuple[float, Trace, Trace]]
        pairs = [(FLOAT32_NOISE_FACTOR, traces[EXACT], traces[PERTURBED])]
        pairs += [(NOISE_FACTOR * self.slack, self.expected, trace) for trace in self.noisy]
        bounds = np.full(site_count(self.golden.facts.layers), FLOAT32_HIDDEN_ERROR)
        for factor, first, second in pairs:
            if first.hidden is not None and second.hidden is not None:
                noise = root_mean_square(hidden_errors(first.hidden, second.hidden))
                bounds = np.fmax(bounds, factor * noise)
        return bounds

    def _above(self, measured: list[float], floor: float) -> float:
        finite = (value for value in measured if np.isfinite(value))
        return float(max([floor, *(NOISE_FACTOR * self.slack * value for value in finite)]))


def generous_mean_kl(noise: Distance, rows: Array) -> float:
    """Return the mean KL over these rows, with room for one outlier.

    A few positions carry most of the noise, and one of them can dominate a small sample.
    """
    return float(max(noise.kl.mean(), noise.kl[rows].mean()) + noise.kl.max() / rows.sum())


def gpu_bounds(golden: Golden, dtype: str, precision: str) -> Bounds:
    """Return the bounds for a subject that computes in 16 bits, with weights of this precision."""
    exact, stored = golden.traces[EXACT], golden.with_weights(precision)
    rounding = [] if stored is exact else [stored]
    return Bounds(golden, exact, [*rounding, *golden.runs_in(gpu_dtype(dtype))], on_gpu=True)


def cpu_bounds(golden: Golden, dtype: str, precision: str, slack: float | None) -> Bounds:
    """Return the bounds for a subject that computes in float32.

    `slack` comes from comparing the weights. It is None where that could not be done.
    """
    if golden.gaps.is_approximate:
        return replace(gpu_bounds(golden, dtype, precision), on_gpu=False)
    exact, stored = golden.traces[EXACT], golden.with_weights(precision)
    rounding = [] if stored is exact else [stored]
    if slack is None and golden.has_adapter:
        return Bounds(golden, exact, rounding, on_gpu=False)
    # The subject's weights equal the rounded reference's, to within `slack` rounding errors.
    noisy = [exact] if slack and rounding else []
    return Bounds(golden, stored, noisy, on_gpu=False, slack=slack or 0)


def too_noisy(
    golden: Golden, run_dtypes: Sequence[str], precision: str, max_kl: float | None
) -> tuple[str, str] | None:
    """Return why a subject in these dtypes cannot be judged, and the fix. None if it can be."""
    traces = [(dtype, golden.traces[computed_in(dtype)]) for dtype in run_dtypes]
    traces.append((precision, golden.with_weights(precision)))
    for dtype, trace in traces:
        kl, better = golden.kl_from_exact(trace), "float16" if dtype == "bfloat16" else "float32"
        if not np.isfinite(kl):
            cause = (
                f"The reference model itself overflows in {dtype}; use --dtype bfloat16 or float32."
            )
            return cause, "convert the model again with --dtype bfloat16"
        if kl > max(TOO_NOISY_KL, max_kl or 0):  # a user may accept that much, but not hide it
            cause = f"In {dtype}, transformers itself differs from float32 by a KL of {kl:.2g}"
            fix = f"convert the model again with --dtype {better}"
            return f"{cause}, which is too noisy to judge; use --dtype {better}.", fix
    return None


def known_difference_bound(golden: Golden, dtype: str) -> float:
    """Return the KL that a known difference may cause: no more than the dtype's own noise."""
    run = golden.traces.get(computed_in(gpu_dtype(dtype)))
    return float(np.fmax(NEGLIGIBLE_KL, golden.kl_from_exact(run) if run else 0))


def gpu_dtype(dtype: str) -> str:
    """Return the 16-bit dtype whose noise applies. A float32 engine's TF32 is like float16."""
    return "bfloat16" if dtype == "bfloat16" else "float16"
