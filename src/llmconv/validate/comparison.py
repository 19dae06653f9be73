"""Compares any subject with the recorded reference, check by check, and reaches a verdict."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmconv.results import Answer, Disagreement, PositionError, ValidationResult
from llmconv.text import in_words
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.measures import finite
from llmconv.validate.judge.checks import margin_of
from llmconv.validate.judge.cost import check_cost, cost_of
from llmconv.validate.judge.diagnosis import describe_site
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.topics import TOKENIZER_PARTS, topics_of
from llmconv.validate.subjects.base import Comparison, Observation, Subject

_MOST_LISTED = 50
_CONTEXT_TOKENS = 8
_BOUND_OPTIONS = ("max_kl", "max_logit_error", "min_top1", "max_hidden_error")


def compare(subject: Subject, comparison: Comparison) -> tuple[ValidationResult, Observation]:
    """Run every check on a subject, and return the result.

    1. Check its model: the weights and settings that can be read, its outputs and its adapter.
    2. Check its tokenizer, chat template and stop ids.
    3. If it is quantized, compare the accuracy lost with the budget.
    """
    golden, options = comparison.golden, comparison.options
    findings = Findings(
        notes=list(golden.description.notes),
        descriptions=subject.descriptions,
        unsupported=golden.gaps.checks,
    )
    observed = subject.check_model(comparison, findings)
    subject.check_tokenizer(comparison, findings)
    faithful, cost = not findings.failed, None
    if subject.scheme and observed.trace and observed.trace.present.any():
        cost = cost_of(golden, observed.trace, subject.scheme)
        check_cost(cost, subject.scheme, options, findings)
    result = _result(subject, comparison, observed, findings)
    result = replace(result, faithful=faithful if subject.scheme else None, quantization=cost)
    return replace(result, topics=topics_of(result)), observed


def _result(
    subject: Subject, comparison: Comparison, observed: Observation, findings: Findings
) -> ValidationResult:
    golden, options, verdict = comparison.golden, comparison.options, findings.verdict
    for cause, fix in findings.doubts if verdict == "inconclusive" else ():
        findings.explain([cause], fix)
    overridden = tuple(
        f"{option.flag} {value:g}"
        for option in options.declared()
        if option.name in _BOUND_OPTIONS and (value := getattr(options, option.name)) is not None
    )
    summary = _summary(subject, observed, findings)
    model, *adapters = (record.location for record in golden.description.inputs)
    return ValidationResult(
        verdict=verdict,
        summary=summary + (f" (bounds overridden: {' '.join(overridden)})" if overridden else ""),
        subject=subject.kind,
        subject_dir=Path() if observed.url else Path(subject.folders[0].label),
        url=observed.url,
        ran_on=observed.ran_on,
        reference=comparison.reference,
        model=model,
        adapters=tuple(adapters),
        precision=observed.precision,
        prompt_positions=int((observed.covered & ~observed.decoded).sum()),
        decode_positions=int((observed.covered & observed.decoded).sum()),
        values_checked=observed.values_checked,
        checks=findings.final_checks(),
        not_run=tuple(findings.not_run),
        overridden=overridden,
        first_divergence=observed.first_divergence,
        causes=tuple(dict.fromkeys(findings.causes)),
        fixes=tuple(findings.fixes),
        notes=tuple(findings.notes),
        limits=tuple(dict.fromkeys(findings.limits)),
        prompts=tuple(golden.text(*prompt.ids) for prompt in golden.rows.prompts),
        layers=tuple(observed.layers),
        weight_faults=tuple(observed.weight_faults[:_MOST_LISTED]),
        positions=tuple(
            PositionError(**_whereabouts(golden, observed, row), error=finite(error))
            for row, error in observed.logit_errors.items()
        ),
        disagreements=_disagreements(golden, observed),
        answers=tuple(_answer(golden, *item) for item in observed.answers.items()),
        next_command=subject.next_command(golden) if verdict == "verified" else None,
    )


def _summary(subject: Subject, observed: Observation, findings: Findings) -> str:
    noun, place = subject.noun, subject.place(observed)
    failed = [check for check in findings.checks if not check.passed]
    topics = {check.topic for check in failed}
    if findings.verdict == "verified":
        verified = f"{noun} verified {place}{subject.caveat(observed, findings)}"
        return "; ".join([verified, *dict.fromkeys(findings.limits)])
    if not failed:
        return (
            f"inconclusive: no check failed {place}, "
            f"but the checks cannot show that the {noun} matches the reference"
        )
    if topics == {"quantization"}:
        return f"mismatch: {place}, the {noun} is faithful, but costs too much accuracy"
    if topics <= {"tokenizer", "files", "quantization"}:
        if "files" in topics:
            return f"mismatch: the {noun} has lost files since it was written"
        parts = in_words(TOKENIZER_PARTS[c.name] for c in failed if c.topic == "tokenizer")
        return f"mismatch: the {noun} does not have the reference's {parts}"
    if observed.url and [check.name for check in failed] == ["checkpoint_faults"]:
        return f"mismatch: {subject.folders[0].label} is not faithful to the reference"
    first = observed.first_divergence
    where = f"; it first diverges at {describe_site(first)}" if first else ""
    return f"mismatch: {place}, the {noun} does not compute the reference model{where}"


def _whereabouts(golden: Golden, observed: Observation, row: int) -> dict[str, Any]:
    rows, phase = golden.rows, "decode" if observed.decoded[row] else "prompt"
    return {"prompt": int(rows.prompt[row]), "position": int(rows.position[row]), "phase": phase}


def _answer(golden: Golden, index: int, found: str) -> Answer:
    prompt = golden.rows.prompts[index]
    context = golden.text(*prompt.ids[-2 * _CONTEXT_TOKENS :])
    expected = golden.text(*prompt.continuation)
    return Answer(prompt=index, context=context, expected=expected, found=found)


def _disagreements(golden: Golden, observed: Observation) -> tuple[Disagreement, ...]:
    """Return the positions at which the subject chose another token, the clearest first."""
    bounds, found = observed.bounds, []
    for row, (token, text) in observed.choices.items():
        where = _whereabouts(golden, observed, row)
        seen = golden.rows.prompts[where["prompt"]].fed[: where["position"] + 1]
        found.append(
            Disagreement(
                **where,
                context=golden.text(*seen[-_CONTEXT_TOKENS:]),
                expected=golden.text(int(bounds.expected.best[row])),
                found=text,
                margin=margin_of(bounds, row, token),
            )
        )
    found.sort(key=lambda item: -math.inf if item.margin is None else -item.margin)
    return tuple(found[:_MOST_LISTED])
