"""The checks that a subject must pass, and the doubts that passing them would leave."""

import math
from dataclasses import dataclass, field

import numpy as np

from llmconv.options import ValidateOptions
from llmconv.results import Check, LayerError
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import BASE, EXACT, Golden
from llmconv.validate.golden.measures import Distance, distance, finite
from llmconv.validate.golden.trace import shared_length
from llmconv.validate.judge import arrival
from llmconv.validate.judge.bounds import Bounds
from llmconv.validate.subjects.base import Subject, SubjectOutput
from llmconv.weights.source import Array


@dataclass(frozen=True)
class Findings:
    checks: list[Check] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why passing would prove too little
    notes: list[str] = field(default_factory=list)


def logit_checks(
    bounds: Bounds, apart: Distance, compared: Array, overrides: ValidateOptions
) -> list[Check]:
    def chosen(override: float | None, measured: float) -> float:
        return measured if override is None else override

    checks = [
        _at_most("nonfinite_positions", float((~np.isfinite(apart.logit_error[compared])).sum()), 0)
    ]
    # Decoding has few positions, which the prompts' many must not dilute.
    phases = {"kl": compared, "kl_decode": compared & bounds.golden.rows.decoding}
    for name, rows in phases.items():
        if rows.any():
            checks.append(
                _at_most(
                    name,
                    finite(apart.kl[rows].mean()),
                    chosen(overrides.max_kl, bounds.kl(rows)),
                    "--max-kl",
                )
            )
    agreement = float(1 - apart.disagrees[compared].mean())
    fewest = chosen(overrides.min_top1, bounds.top1_agreement(compared))
    passed = agreement >= fewest
    would_pass = None if passed else f"--min-top1 {math.floor(agreement * 1000) / 1000}"
    checks.append(
        Check(
            name="top1_agreement",
            value=agreement,
            comparison=">=",
            bound=fewest,
            passed=passed,
            would_pass=would_pass,
        )
    )
    largest, limit = (
        finite(apart.logit_error[compared].max()),
        chosen(overrides.max_logit_error, bounds.logit_error()),
    )
    return [*checks, _at_most("max_logit_error", largest, limit, "--max-logit-error")]


def hidden_check(layers: list[LayerError]) -> Check:
    """Each site has its own bound. The check shows the site that is worst against it."""
    errors = [math.inf if site.error is None else site.error for site in layers]
    worst = layers[
        int(np.argmax([e / max(s.bound, 1e-30) for e, s in zip(errors, layers, strict=True)]))
    ]
    return _at_most("hidden_error", worst.error, worst.bound, "--max-hidden-error", max(errors))


def window_checks(facts: ModelFacts, subject: Subject) -> list[Check]:
    """A prompt that passes the window may cost too much, but settings can always be compared."""
    if subject.config is None or not (subject.windows or any(facts.windows)):
        return []
    wrong = facts.wrong_windows(subject.windows, subject.limits(facts).max_total)
    return [_at_most("layers_with_wrong_window", wrong, 0)]


def check_tokens(
    bounds: Bounds,
    choices: dict[int, int],
    covered: Array,
    overrides: ValidateOptions,
    findings: Findings,
) -> None:
    """A subject that picks its own tokens may leave the reference's only at a near-tie."""
    margins = [margin_of(bounds, row, token) for row, token in choices.items()]
    margin = None if None in margins else max(filter(None, margins), default=0.0)
    tie = bounds.near_tie() if overrides.max_logit_error is None else 2 * overrides.max_logit_error
    findings.checks.append(
        _at_most("greedy_margin", margin, tie, "--max-logit-error", margin and margin / 2)
    )
    decoding = bounds.golden.rows.decoding
    if decoding.any() and not (covered & decoding).any():
        findings.doubts.append(
            "Every prompt met a near-tie at its first token, so decoding was not tested; "
            "pass other --prompts."
        )


def check_adapter(
    bounds: Bounds, subject: Subject, outcome: SubjectOutput, covered: Array, findings: Findings
) -> list[arrival.Share]:
    golden = bounds.golden
    if not golden.has_adapter:
        return []
    if not golden.description.probes and not arrival.adapter_has_effect(bounds):
        findings.notes.append("The adapter changes nothing, so there is no arrival to prove.")
        return []
    shares = (
        arrival.share_in_weights(golden, outcome.probed or [], subject.precision)
        if outcome.probed
        else []
    )
    if shares:
        missing = finite(np.max([share.missing for share in shares]))
        findings.checks.append(_at_most("adapter_missing_in_weights", missing, arrival.TOLERANCE))
    overall = arrival.share_in_logits(bounds, outcome.trace, subject.precision)
    if overall:
        findings.checks.append(
            _at_most("adapter_missing_in_logits", finite(overall.missing), overall.tolerance)
        )
    elif not shares and not _tokens_show_adapter(bounds, covered & ~outcome.trace.present):
        findings.doubts.append(
            "The adapter's effect on these prompts is within the noise, "
            "so its arrival is not proven; "
            "pass --prompts that it was trained for, or use a finer dtype."
        )
    if outcome.probed is None:
        findings.notes.append(
            "Weights inside TensorRT-LLM cannot be read: "
            "validating the checkpoint or merged folder on the CPU shows the adapter in "
            "every layer."
        )
    return shares or ([overall] if overall else [])


def note_rounding(golden: Golden, subject: Subject, findings: Findings) -> None:
    exact, stored = golden.traces[EXACT], golden.with_weights(subject.precision)
    if kl := distance(exact, stored, golden.top).kl.mean():
        findings.notes.append(
            f"Its weights have {subject.precision} precision; "
            f"that rounding alone moves the model by a KL of {kl:.1e}."
        )


def token_choices(golden: Golden, outcome: SubjectOutput) -> tuple[dict[int, int], Array]:
    """By row, each prompt's first token that differs; and the rows that were tested at all."""
    choices, covered = {}, outcome.trace.present.copy()
    for index, tokens in (outcome.tokens or {}).items():
        prompt = golden.rows.prompts[index]
        agreed, first = (
            shared_length(tokens, prompt.continuation),
            golden.rows.row(index, len(prompt.ids) - 1),
        )
        covered[first : first + min(agreed + 1, len(tokens))] = True
        if agreed < len(tokens):
            choices[first + agreed] = tokens[agreed]
    return choices, covered


def margin_of(bounds: Bounds, row: int, token: int) -> float | None:
    """None for a token so unlikely that its logit was not kept."""
    logits = bounds.expected.logits[row]
    kept = np.flatnonzero(bounds.golden.columns[row] == token)
    return float(logits.max() - logits[kept[0]]) if len(kept) else None


def _tokens_show_adapter(bounds: Bounds, rows: Array) -> bool:
    """Whether the bare base would have failed the comparison of greedy tokens."""
    best = bounds.golden.traces[BASE].best
    margins = [margin_of(bounds, int(row), best[row]) for row in np.flatnonzero(rows)]
    return any(margin is None or margin > bounds.near_tie() for margin in margins)


def _at_most(
    name: str, value: float | None, bound: float, flag: str = "", needed: float | None = None
) -> Check:
    passed = value is not None and value <= bound
    needed = needed or value
    would_pass = None
    if not passed and flag and needed and math.isfinite(needed):
        step = 10 ** (math.floor(math.log10(needed)) - 1)
        would_pass = f"{flag} {(math.floor(needed / step) + 1) * step:.3g}"
    return Check(
        name=name, value=value, comparison="<=", bound=bound, passed=passed, would_pass=would_pass
    )
