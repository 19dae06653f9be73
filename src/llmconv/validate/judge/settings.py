"""Compares the settings whose effect may show only at positions that no prompt reaches."""

import math

import numpy as np

from llmconv.text import listing
from llmconv.validate.golden.facts import ModelFacts, RotaryTable
from llmconv.validate.subjects.base import Settings

_RELATIVE_ERROR = 1e-5  # two float32 programs compute a frequency this alike


def wrong_settings(facts: ModelFacts, own: Settings, longest: int) -> list[str]:
    """A sentence for each difference, in sequences of up to `longest` tokens. Windows go apart."""
    found = [f"Its settings contradict each other: {text}." for text in own.contradictions]
    found += _wrong_rotary(facts, own)
    if own.positions < longest:
        found.append(f"Wrong length: it has {own.positions} positions, and the model {longest}.")
    if own.architecture and not facts.is_format_1 and own.architecture not in facts.architectures:
        found.append(_differs("architecture", own.architecture, facts.architectures[0]))
    window = own.unmasked_window
    if window and window < longest and window != facts.unmasked_window and not facts.is_format_1:
        found.append(_differs("sliding_window", window, facts.unmasked_window))
    for name, cap in () if facts.is_format_1 else own.caps.items():
        if cap != facts.caps.get(name):
            found.append(_differs(f"cap on the {name}", cap, facts.caps.get(name)))
    epsilons = facts.norm_epsilons or ([facts.norm_epsilon] if facts.norm_epsilon else [])
    compared = [("norm epsilon", own.norm_epsilons, epsilons)]
    if own.head_norm_epsilon and facts.head_norm_epsilon:
        compared.append(("QK-norm epsilon", [own.head_norm_epsilon], [facts.head_norm_epsilon]))
    for name, ours, theirs in compared:
        if ours and theirs and not _close(ours, theirs):
            found.append(_differs(name, listing(ours), listing(theirs)))
    return found


def _wrong_rotary(facts: ModelFacts, own: Settings) -> list[str]:
    """The tables decide. The names of their settings explain, or stand in where none were kept."""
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
        return by_name or ["Wrong positions: only one of the two has rotary embeddings."]
    for layer, pairs in enumerate(zip(own.rotary_tables, theirs, strict=True)):
        for when, ours, right in zip(("", " for long prompts"), *pairs, strict=True):
            if difference := _table_difference(ours, right):
                return [*by_name, f"Wrong rotary table{when}, from layer {layer}: {difference}."]
    return []


def _table_difference(ours: RotaryTable, theirs: RotaryTable) -> str | None:
    if len(ours.frequencies) != len(theirs.frequencies):
        return f"{2 * len(ours.frequencies)} channels turn, not {2 * len(theirs.frequencies)}"
    if not _close(ours.frequencies, theirs.frequencies):
        ratios = np.array(ours.frequencies) / np.maximum(theirs.frequencies, 1e-300)
        worst = ratios[np.argmax(np.abs(ratios - 1))]
        return f"a frequency is {worst:.5g} times the model's; check the base and scaling factors"
    if not _close([ours.magnitude], [theirs.magnitude]):
        return f"it is scaled by {ours.magnitude:.5g}, not {theirs.magnitude:.5g}"
    return None


def _close(ours: list[float], theirs: list[float]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(
        math.isclose(*p, rel_tol=_RELATIVE_ERROR) for p in pairs
    )


def _differs(name: str, ours: object, theirs: object) -> str:
    return f"Wrong {name}: it uses {ours or 'none'}, and the model has {theirs or 'none'}."
