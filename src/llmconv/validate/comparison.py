"""The one comparison: a subject's outcome against a Golden, check by check, to a verdict."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from llmconv.options import Overrides
from llmconv.results import Check, Disagreement, LayerError, PositionError, ValidationResult
from llmconv.validate import arrival, diagnosis
from llmconv.validate.bounds import Bounds, bounds_for, too_noisy
from llmconv.validate.golden import BASE, EXACT, Golden
from llmconv.validate.measures import Distance, distance, finite
from llmconv.validate.prompts import untested
from llmconv.validate.subject import Outcome, Subject
from llmconv.validate.trace import shared_length, site_of

if TYPE_CHECKING:
    from llmconv.weights.source import Array

_MOST_DISAGREEMENTS = 50
_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class _Findings:
    checks: list[Check]
    doubts: list[str]  # reasons why passing checks would prove too little
    notes: list[str]


def compare(
    golden: Golden, subject: Subject, outcome: Outcome, overrides: Overrides, reference: str
) -> ValidationResult:
    bounds = bounds_for(golden, subject)
    rows, compared = golden.rows, outcome.trace.present
    apart = distance(bounds.expected, outcome.trace, golden.top)
    layers = diagnosis.layer_errors(bounds, outcome.trace, overrides.max_hidden_error)
    choices, covered = _choices(golden, outcome)
    notes = [*golden.description.notes, *outcome.notes, *untested(golden.facts, outcome.lengths)]
    findings = _Findings([], [], notes)

    if compared.any():
        findings.checks.extend(_logit_checks(bounds, apart, compared, overrides))
    if layers:
        worst = max(
            layers,
            key=lambda site: (
                math.inf if site.error is None else site.error / max(site.bound, 1e-30)
            ),
        )
        largest = max(math.inf if site.error is None else site.error for site in layers)
        findings.checks.append(
            _at_most("hidden_error", worst.error, worst.bound, "--max-hidden-error", largest)
        )
    if outcome.tokens is not None:
        margins = [_margin(bounds, row, token) for row, token in choices.items()]
        margin = None if None in margins else max(filter(None, margins), default=0.0)
        tie = (
            bounds.near_tie()
            if overrides.max_logit_error is None
            else 2 * overrides.max_logit_error
        )
        findings.checks.append(
            _at_most("greedy_margin", margin, tie, "--max-logit-error", margin and margin / 2)
        )
        if rows.decoding.any() and not (covered & rows.decoding).any():
            findings.doubts.append(
                "Every prompt met a near-tie at its first token, so decoding was not tested; pass other --prompts."
            )
    shares = _check_adapter(bounds, subject, outcome, covered, findings)
    if overrides.max_kl is None and (reason := too_noisy(golden, subject)):
        findings.doubts.append(reason)
    _note_rounding(golden, subject, findings)

    failed = not all(check.passed for check in findings.checks)
    lost = [share for share in shares if not share.missing <= share.tolerance]
    first, causes = None, findings.doubts
    if failed:
        limit = bounds.logit_error()
        first = diagnosis.first_divergence(
            layers, lost, apart.logit_error[compared].max(initial=0), limit
        )
        causes = diagnosis.causes_in_adapter(lost, len(shares))
        causes += diagnosis.causes_in_config(golden.facts, subject)
        causes += diagnosis.causes_in_positions(
            rows, compared, compared & ~(apart.logit_error <= limit)
        )
        causes += [] if lost else _causes_in_states(bounds, outcome, first)
    verdict = "mismatch" if failed else "inconclusive" if findings.doubts else "verified"
    differing = {
        int(row): int(outcome.trace.best[row]) for row in np.flatnonzero(compared & apart.disagrees)
    }
    return ValidationResult(
        verdict=verdict,
        summary=_summary(verdict, subject, outcome, first),
        subject=subject.kind,
        subject_dir=Path(subject.folder.label),
        ran_on=outcome.ran_on,
        reference=reference,
        precision=subject.dtype if subject.on_gpu else subject.precision,
        prompt_positions=int((covered & ~rows.decoding).sum()),
        decode_positions=int((covered & rows.decoding).sum()),
        checks=tuple(findings.checks),
        first_divergence=first,
        causes=tuple(causes),
        notes=tuple(findings.notes),
        prompts=tuple(golden.text(*prompt.ids) for prompt in rows.prompts),
        layers=tuple(layers),
        positions=tuple(
            PositionError(**_whereabouts(golden, int(row)), error=finite(apart.logit_error[row]))
            for row in np.flatnonzero(compared)
        ),
        disagreements=_disagreements(bounds, differing | choices),
    )


def _logit_checks(
    bounds: Bounds, apart: Distance, compared: Array, overrides: Overrides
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


def _choices(golden: Golden, outcome: Outcome) -> tuple[dict[int, int], Array]:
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


def _margin(bounds: Bounds, row: int, token: int) -> float | None:
    """None for a token so unlikely that its logit was not kept."""
    logits = bounds.expected.logits[row]
    kept = np.flatnonzero(bounds.golden.columns[row] == token)
    return float(logits.max() - logits[kept[0]]) if len(kept) else None


def _check_adapter(
    bounds: Bounds, subject: Subject, outcome: Outcome, covered: Array, findings: _Findings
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
            "The adapter's effect on these prompts is within the noise, so its arrival is not proven; "
            "pass --prompts that it was trained for, or use a finer dtype."
        )
    if outcome.probed is None:
        findings.notes.append(
            "Weights inside TensorRT-LLM cannot be read: validating the checkpoint or merged folder on the CPU shows the adapter in every layer."
        )
    return shares or ([overall] if overall else [])


def _tokens_show_adapter(bounds: Bounds, rows: Array) -> bool:
    """Whether the bare base would have failed the comparison of greedy tokens."""
    best = bounds.golden.traces[BASE].best
    margins = [_margin(bounds, int(row), best[row]) for row in np.flatnonzero(rows)]
    return any(margin is None or margin > bounds.near_tie() for margin in margins)


def _note_rounding(golden: Golden, subject: Subject, findings: _Findings) -> None:
    exact, stored = golden.traces[EXACT], golden.with_weights(subject.precision)
    if kl := distance(exact, stored, golden.top).kl.mean():
        findings.notes.append(
            f"Its weights have {subject.precision} precision; that rounding alone moves the model by a KL of {kl:.1e}."
        )


def _causes_in_states(bounds: Bounds, outcome: Outcome, first: LayerError | None) -> list[str]:
    expected, found = bounds.expected.hidden, outcome.trace.hidden
    if first is None or first.part == "head" or expected is None or found is None:
        return []
    site = 0 if first.layer is None else site_of(first.layer, first.part)
    return diagnosis.causes_in_states(bounds.golden.rows, expected[site], found[site], first)


def _summary(verdict: str, subject: Subject, outcome: Outcome, first: LayerError | None) -> str:
    name = "merged folder" if subject.kind == "merged" else subject.kind
    if verdict == "verified":
        how = "" if outcome.trace.present.any() else ", by its greedy tokens only"
        tail = "; no engine was run" if outcome.tokens is None else how
        return f"{name} verified on {outcome.ran_on}{tail}"
    if verdict == "inconclusive":
        return f"inconclusive: the {name} passed its checks on {outcome.ran_on}, but they prove too little"
    where = f"; it first diverges at {diagnosis.describe_place(first)}" if first else ""
    return f"mismatch: on {outcome.ran_on}, the {name} does not compute the reference model{where}"


def _whereabouts(golden: Golden, row: int) -> dict[str, Any]:
    rows = golden.rows
    phase = "decode" if rows.decoding[row] else "prompt"
    return {"prompt": int(rows.prompt[row]), "position": int(rows.position[row]), "phase": phase}


def _disagreements(bounds: Bounds, tokens: dict[int, int]) -> tuple[Disagreement, ...]:
    """The clearest first."""
    golden, found = bounds.golden, []
    for row, token in tokens.items():
        where = _whereabouts(golden, row)
        seen = golden.rows.prompts[where["prompt"]].fed[: where["position"] + 1]
        found.append(
            Disagreement(
                **where,
                context=golden.text(*seen[-_CONTEXT_TOKENS:]),
                expected=golden.text(int(bounds.expected.best[row])),
                found=golden.text(token),
                margin=_margin(bounds, row, token),
            )
        )
    found.sort(key=lambda item: -math.inf if item.margin is None else -item.margin)
    return tuple(found[:_MOST_DISAGREEMENTS])
