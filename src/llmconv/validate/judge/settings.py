"""Compares the settings whose effect may show only at positions that no prompt reaches."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from llmconv.text import listing
from llmconv.validate.golden.facts import ModelFacts, RotaryTable
from llmconv.validate.golden.file import EXACT_GELU, Golden
from llmconv.validate.golden.measures import distance, finite
from llmconv.validate.golden.trace import Trace
from llmconv.validate.judge.bounds import Bounds, known_difference_bound
from llmconv.validate.judge.diagnosis import exceeds, layer_errors
from llmconv.validate.judge.findings import Findings

_RELATIVE_ERROR = 1e-5  # two float32 implementations agree on a frequency to within this
_SUSPECTS = {
    "embedding": "the embedding's scale in the config",
    "attention": "attention's scale and position encoding in the config",
    "mlp": "the activation function and the residual's scale in the config",
    "head": "the scale of the logits in the config",
    "": "the config",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A subject's settings that a short prompt may not exercise."""

    positions: int
    windows: list[int] | None  # repeated over the layers
    rotary_tables: list[tuple[RotaryTable, RotaryTable]] | None  # by layer; None if unknown
    rotary_names: tuple[str | None, float | None, str | None]  # style, base and scaling
    longrope_length: int | None
    norm_epsilons: list[float]
    head_norm_epsilon: float | None = None  # None in a checkpoint, where it is folded
    architecture: str | None = None  # this and the next apply to merged folders; see ModelFacts
    unmasked_window: int | None = None
    # only the caps that the subject can express
    caps: dict[str, float | None] = field(default_factory=dict)
    contradictions: tuple[str, ...] = ()  # among its own settings and stored tables
    # Each other setting that differs: its name, the subject's value and the reference's.
    others: tuple[tuple[str, object, object], ...] = ()


def check_settings(
    golden: Golden, own: Settings | None, longest: int, fix: str, findings: Findings
) -> None:
    """Compare a subject's settings with the model's, for sequences of up to `longest` tokens."""
    facts = golden.facts
    if own is None:
        names = ("wrong_settings", "layers_with_wrong_window")
        findings.skip(
            *names, because="llmconv does not know this model class or its position encoding"
        )
        return
    findings.count("wrong_settings", _wrong_settings(golden, own, longest), fix)
    is_unread = facts.rotary_tables is None or own.rotary_tables is None
    if is_unread and "rotary_tables" not in golden.gaps.facts:
        findings.notes.append(
            "This model's rotary tables cannot be read, so they were not compared."
        )
    if findings.supports("layers_with_wrong_window") and (own.windows or any(facts.windows)):
        wrong = facts.wrong_windows(own.windows, longest)
        findings.at_most("layers_with_wrong_window", wrong, 0)
        theirs, ours = facts.thresholds.get("attention window", "none"), own.windows or "none"
        cause = (
            f"A lost or wrong attention window: the reference has {theirs}, but the subject runs "
            f"with {ours}."
        )
        findings.explain([cause] if wrong else [], fix)


def check_same_arithmetic(
    bounds: Bounds, expected: Trace, found: Trace, fix: str, findings: Findings
) -> None:
    """Compare the reference's architecture with the subject's, both run on the same weights."""
    error = finite(distance(expected, found, bounds.golden.top).logit_error.max())
    findings.at_most("settings_logit_error", error, bounds.float32_error)
    if not findings.checks[-1].passed:
        errors = layer_errors(replace(bounds, expected=expected, noisy=[]), found, None)
        part = next((site.part for site in errors if exceeds(site)), "head") if errors else ""
        cause = "With the same weights, the subject computes other logits than the reference"
        findings.explain([f"{cause}: check {_SUSPECTS[part]}."], fix)


def check_tanh_gelu(golden: Golden, dtype: str, findings: Findings) -> None:
    """Check that TensorRT-LLM's form of GELU moves the model less than its dtype does."""
    if golden.facts.adopts_tanh_gelu:
        kl = finite(golden.kl_from_exact(golden.traces[EXACT_GELU]))
        findings.at_most("tanh_gelu_kl", kl, known_difference_bound(golden, dtype))
        if not findings.checks[-1].passed:
            cause = (
                "TensorRT-LLM approximates GELU with tanh, which changes this model's outputs "
                "by more than 16-bit noise does."
            )
            findings.explain([cause], "serve this model with transformers")


def _wrong_settings(golden: Golden, own: Settings, longest: int) -> list[str]:
    """Return a sentence for each difference, except in the attention windows."""
    facts, unknown = golden.facts, golden.gaps.facts
    found = [
        f"The subject's settings contradict each other: {text}." for text in own.contradictions
    ]
    found += _wrong_rotary(facts, own)
    if own.positions < longest:
        found.append(
            f"Wrong length: the subject takes {own.positions} positions, but needs {longest}."
        )
    if own.architecture not in (None, *facts.architectures) and "architectures" not in unknown:
        found.append(_differs("architecture", own.architecture, facts.architectures[0]))
    window = None if "unmasked_window" in unknown else own.unmasked_window
    if window and window < longest and window != facts.unmasked_window:
        found.append(_differs("sliding_window", window, facts.unmasked_window))
    for name, cap in () if "caps" in unknown else own.caps.items():
        if cap != facts.caps.get(name):
            found.append(_differs(f"cap on the {name}", cap, facts.caps.get(name)))
    epsilons = facts.norm_epsilons or ([facts.norm_epsilon] if facts.norm_epsilon else [])
    compared = [("norm epsilon", own.norm_epsilons, epsilons)]
    if own.head_norm_epsilon and facts.head_norm_epsilon:
        compared.append(("QK-norm epsilon", [own.head_norm_epsilon], [facts.head_norm_epsilon]))
    for name, ours, theirs in compared:
        if ours and theirs and not _close(ours, theirs):
            found.append(_differs(name, listing(ours), listing(theirs)))
    return found or [_differs(name, f"{a!s:.80}", f"{b!s:.80}") for name, a, b in own.others]


def _wrong_rotary(facts: ModelFacts, own: Settings) -> list[str]:
    """Return the differences in the rotary embeddings.

    The tables decide. The settings only explain a difference, unless a table is unavailable.
    """
    names = ("rotary style", "rotary base", "rotary scaling")
    stated = (facts.rotary_style, facts.rotary_base, facts.rotary_scaling)
    by_name = [
        _differs(name, ours, theirs)
        for name, ours, theirs in zip(names, own.rotary_names, stated, strict=True)
        if facts.rotary_style and ours != theirs
    ]
    if own.longrope_length != facts.longrope_length:
        return [_differs("original longrope length", own.longrope_length, facts.longrope_length)]
    theirs = facts.rotary_tables_by_layer
    if own.rotary_tables is None or theirs is None:
        return by_name
    if len(own.rotary_tables) != len(theirs):
        return by_name or ["Wrong positions: only one of the two models has rotary embeddings."]
    for layer, pairs in enumerate(zip(own.rotary_tables, theirs, strict=True)):
        for when, ours, right in zip(("", " for long prompts"), *pairs, strict=True):
            if difference := _table_difference(ours, right):
                return [*by_name, f"Wrong rotary table{when}, from layer {layer}: {difference}."]
    return []


def _table_difference(ours: RotaryTable, theirs: RotaryTable) -> str | None:
    if len(ours.frequencies) != len(theirs.frequencies):
        return (
            f"{2 * len(ours.frequencies)} channels are rotated, not {2 * len(theirs.frequencies)}"
        )
    if not _close(ours.frequencies, theirs.frequencies):
        ratios = np.array(ours.frequencies) / np.maximum(theirs.frequencies, 1e-300)
        worst = ratios[np.argmax(np.abs(ratios - 1))]
        return f"a frequency is {worst:.5g} times the model's; check the base and scaling factors"
    if not _close([ours.magnitude], [theirs.magnitude]):
        return f"the table is scaled by {ours.magnitude:.5g}, not {theirs.magnitude:.5g}"
    return None


def _close(ours: list[float], theirs: list[float]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(
        math.isclose(*p, rel_tol=_RELATIVE_ERROR) for p in pairs
    )


def _differs(name: str, ours: object, theirs: object) -> str:
    return (
        f"Wrong {name}: the subject has {ours or 'none'}, but the reference has {theirs or 'none'}."
    )
