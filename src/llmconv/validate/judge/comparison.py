"""The one comparison: a subject's outcome against a Golden, check by check, to a verdict."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from llmconv.options import ValidateOptions
from llmconv.results import Disagreement, LayerError, PositionError, ValidationResult
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.measures import distance, finite
from llmconv.validate.golden.prompts import untested
from llmconv.validate.golden.trace import site_of
from llmconv.validate.judge import checks, diagnosis
from llmconv.validate.judge.bounds import Bounds, bounds_for, too_noisy
from llmconv.validate.subjects.base import Subject, SubjectOutput

_MOST_DISAGREEMENTS = 50
_CONTEXT_TOKENS = 8


def compare(
    golden: Golden,
    subject: Subject,
    outcome: SubjectOutput,
    overrides: ValidateOptions,
    reference: str,
) -> ValidationResult:
    bounds = bounds_for(golden, subject)
    rows, compared = golden.rows, outcome.trace.present
    apart = distance(bounds.expected, outcome.trace, golden.top)
    layers = diagnosis.layer_errors(bounds, outcome.trace, overrides.max_hidden_error)
    choices, covered = checks.token_choices(golden, outcome)
    notes = [*golden.description.notes, *outcome.notes, *untested(golden.facts, outcome.lengths)]
    findings = checks.Findings(notes=notes)

    if compared.any():
        findings.checks.extend(checks.logit_checks(bounds, apart, compared, overrides))
    if layers:
        findings.checks.append(checks.hidden_check(layers))
    findings.checks.extend(checks.window_checks(golden.facts, subject))
    if subject.on_gpu:
        checks.check_tokens(bounds, choices, covered, overrides, findings)
    shares = checks.check_adapter(bounds, subject, outcome, covered, findings)
    if overrides.max_kl is None and (reason := too_noisy(golden, subject)):
        findings.doubts.append(reason)
    checks.note_rounding(golden, subject, findings)

    failed = not all(check.passed for check in findings.checks)
    lost = [share for share in shares if not share.missing <= share.tolerance]
    first, causes = None, findings.doubts
    if failed:
        limit = bounds.logit_error()
        largest = apart.logit_error[compared].max(initial=0)
        first = diagnosis.first_divergence(layers, lost, largest, limit)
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


def _causes_in_states(
    bounds: Bounds, outcome: SubjectOutput, first: LayerError | None
) -> list[str]:
    expected, found = bounds.expected.hidden, outcome.trace.hidden
    if first is None or first.part == "head" or expected is None or found is None:
        return []
    site = 0 if first.layer is None else site_of(first.layer, first.part)
    return diagnosis.causes_in_states(bounds.golden.rows, expected[site], found[site], first)


def _summary(
    verdict: str, subject: Subject, outcome: SubjectOutput, first: LayerError | None
) -> str:
    name = "merged folder" if subject.kind == "merged" else subject.kind
    if verdict == "verified":
        how = "" if outcome.trace.present.any() else ", by its greedy tokens only"
        tail = how if subject.on_gpu else "; no engine was run"
        return f"{name} verified on {outcome.ran_on}{tail}"
    if verdict == "inconclusive":
        return f"inconclusive: on {outcome.ran_on}, the {name} passed checks that prove too little"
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
                margin=checks.margin_of(bounds, row, token),
            )
        )
    found.sort(key=lambda item: -math.inf if item.margin is None else -item.margin)
    return tuple(found[:_MOST_DISAGREEMENTS])
