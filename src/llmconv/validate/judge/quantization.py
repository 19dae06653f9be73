"""Checks for a quantized subject: is it faithful, and how much accuracy does it lose?

Its logits alone cannot tell a fault from ordinary quantization loss. So it runs twice on the CPU.
The run with the engine's rounding measures the loss, and the run without it gets the usual checks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from llmconv.options import ValidateOptions
from llmconv.results import ValidationResult
from llmconv.text import figure
from llmconv.validate.golden.measures import distance
from llmconv.validate.golden.trace import Trace
from llmconv.validate.judge.bounds import Bounds, generous_mean_kl
from llmconv.validate.judge.findings import Findings
from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.scales import StaticScale
from llmconv.weights.dtypes import Array

_MOST_SATURATED_TOKENS = 0.2
_MOST_CLIPPED = 0.5  # of the activations' norm, which a few massive ones may make up
_MOST_HEADROOM = {"fp": 32, "int": 8}  # a scale's limit, divided by the largest value it saw
_MORE_FOR_EXPERTS = 8  # times that: the prompts may miss the expert that set the layer's scale
_FEWEST_TOKENS = 20  # an expert that fewer tokens reach may saturate by chance
_ROUNDING = 1.02  # two copies of a scale may have been through different dtypes
_ENGINE_FACTOR = 1.5  # on the simulation's KL
_RECALIBRATE = "quantize the model again, with --calibration samples that resemble these prompts"


@dataclass(frozen=True)
class WrongScale:
    layer: int
    part: str
    cause: str


def with_quantization_noise(bounds: Bounds, simulated: Trace, dithered: Trace) -> Bounds:
    """Widen the bounds by what a second rounding of the weights does to the subject's outputs."""
    noisy = _moved_alike(bounds.expected, simulated, dithered)
    return replace(bounds, noisy=[*bounds.noisy, noisy], slack=1)


def _moved_alike(trace: Trace, start: Trace, end: Trace) -> Trace:
    """Return trace + (end - start). Where their top tokens differ, the top id is changed too."""

    def moved(part: str) -> Array:
        return np.asarray(getattr(trace, part) + getattr(end, part) - getattr(start, part))

    has_states = all(each.hidden is not None for each in (trace, start, end))
    best = np.where(start.best == end.best, trace.best, trace.best + 1)
    return Trace(moved("logits"), moved("rest"), best, moved("hidden") if has_states else None)


@dataclass(frozen=True)
class EngineBounds(Bounds):
    """Bounds for a quantized engine. The last noisy run is the CPU simulation.

    Two FP8 runs are about as far from each other as from the float model. So the engine is not
    compared with the simulation's logits, but with its distance from the float model.
    """

    def kl(self, rows: Array) -> float:
        in_16_bits = Bounds(self.golden, self.expected, self.noisy[:-1], self.on_gpu).kl(rows)
        mean = generous_mean_kl(distance(self.expected, self.noisy[-1], self.golden.top), rows)
        return float(in_16_bits + _ENGINE_FACTOR * np.nan_to_num(mean, posinf=0))


def engine_bounds(bounds: Bounds, simulated: Trace) -> Bounds:
    return EngineBounds(bounds.golden, bounds.expected, [*bounds.noisy, simulated], on_gpu=True)


def adopt(on_cpu: ValidationResult, findings: Findings) -> None:
    """Add the CPU validation's findings to the engine's, whose bounds rely on that simulation."""
    failed = [c for c in on_cpu.checks if not c.passed and c.topic != "quantization"]
    findings.at_most("checkpoint_faults", len(failed), 0)
    for fix in on_cpu.fixes if failed else ():
        findings.explain([f"In {on_cpu.subject_dir}: {cause}" for cause in on_cpu.causes], fix)
    findings.limits += on_cpu.limits
    if on_cpu.verdict == "inconclusive":
        cause = f"In {on_cpu.subject_dir}: {' '.join(on_cpu.causes)}"
        findings.doubts.append((cause, "; ".join(on_cpu.fixes)))
    if on_cpu.quantization:
        kl = figure(on_cpu.quantization.kl)
        findings.notes.append(f"Simulated on the CPU, {on_cpu.subject_dir} costs a KL of {kl}.")


def keep_only_given_bounds(options: ValidateOptions, findings: Findings) -> None:
    """Drop the checks on single logits and tokens, unless the user gave their bounds.

    Without a simulation there are only 16-bit bounds, which a correct quantized engine would fail.
    """
    given = {
        "top1_agreement": options.min_top1,
        "max_logit_error": options.max_logit_error,
        "greedy_margin": options.max_logit_error,
    }
    unknown = [c.name for c in findings.checks if c.name in given and given[c.name] is None]
    findings.checks = [check for check in findings.checks if check.name not in unknown]
    findings.limits.append("without its checkpoint, it was held only to the bounds that you gave")
    findings.skip(*unknown, because="without its checkpoint, the engine has no expected values")
    if not any(check.name in ("kl", "greedy_margin") for check in findings.checks):
        findings.doubts.append(
            (
                "The engine returned no logits to check against --max-kl.",
                "restore the engine's checkpoint",
            )
        )


def check_static_scales(ranks: Sequence[Decoded], findings: Findings) -> list[WrongScale]:
    """Return the activation scales that saturate or are far too large.

    Run the simulation first: it collects the counts.
    """
    scales = [scale for rank in ranks for scale in rank.static_scales.values()]
    if not scales:
        return []
    scales.sort(key=lambda scale: (scale.layer, scale.part))
    layers = {layer: list(same) for layer, same in groupby(scales, lambda scale: scale.layer)}
    wrong = [
        WrongScale(scale.layer, scale.part, f"In layer {scale.layer}, {scale.name} {problem}.")
        for scale in scales
        if (problem := _problem(scale, layers[scale.layer]))
    ]
    findings.at_most("wrong_activation_scales", len(wrong), 0)
    worst = max(scales, key=lambda scale: scale.saturated_tokens / max(1, scale.tokens))
    if worst.saturated_tokens and not wrong:
        findings.notes.append(
            f"Activations saturate most in layer {worst.layer}: at {worst.name}, "
            f"for {worst.saturated_tokens / worst.tokens:.1%} of the tokens."
        )
    return wrong


def _problem(scale: StaticScale, of_layer: Sequence[StaticScale]) -> str | None:
    # One scale may serve all the ranks, of which only one holds the largest values.
    copies = scale.of_experts + [each for each in of_layer if scale.is_a_copy_of(each)]
    peak = max((each.peak for each in copies), default=0)
    sizes = f"the scale covers up to {scale.limit:.3g}, and the values reach {peak:.3g}"
    share = scale.saturated_tokens / max(1, scale.tokens)
    is_default = scale.of_cache and scale.format.is_float and float(scale.scale) == 1
    if not 0 < scale.limit < np.inf:
        return "is not a positive number"
    clips = scale.clipped_energy > _MOST_CLIPPED**2 * scale.energy
    is_telling = not scale.of_experts or scale.tokens >= _FEWEST_TOKENS
    if is_telling and (share > _MOST_SATURATED_TOKENS or clips):
        return f"saturates for {share:.1%} of the tokens: {sizes}"
    room = _MOST_HEADROOM[scale.format.number_type] * (_MORE_FOR_EXPERTS if scale.of_experts else 1)
    if 0 < room * peak < scale.limit and not is_default:
        return f"is {scale.limit / peak:.0f} times larger than its activations need: {sizes}"
    for other in () if scale.of_experts else (each for each in of_layer if not each.of_experts):
        if scale.met_the_same_as(other) and scale.limit > _ROUNDING * other.limit > 0:
            return f"is {scale.limit / other.limit:.3g} times {other.name}, for the same values"
    return None


def explain_scales(wrong: Sequence[WrongScale], findings: Findings) -> None:
    findings.explain([scale.cause for scale in wrong[:3]], _RECALIBRATE)
