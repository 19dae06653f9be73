"""From a comparison's findings to its result. Folders and servers share this."""

import math
from collections.abc import Mapping
from typing import Any

from llmconv.options import ValidateOptions
from llmconv.results import Answer, Disagreement, ValidationResult
from llmconv.validate.golden.file import Golden
from llmconv.validate.judge.bounds import Bounds
from llmconv.validate.judge.checks import margin_of
from llmconv.validate.judge.findings import Findings
from llmconv.weights.dtypes import Array

MOST_LISTED = 50
_CONTEXT_TOKENS = 8
_BOUND_OPTIONS = ("max_kl", "max_logit_error", "min_top1", "max_hidden_error")


def result_of(
    golden: Golden, findings: Findings, options: ValidateOptions, summary: str, **fields: Any
) -> ValidationResult:
    """`fields` are those that depend on the kind of subject."""
    verdict = findings.verdict
    for cause, fix in findings.doubts if verdict == "inconclusive" else ():
        findings.explain([cause], fix)
    overridden = tuple(
        f"{option.flag} {value:g}"
        for option in options.declared()
        if option.name in _BOUND_OPTIONS and (value := getattr(options, option.name)) is not None
    )
    model, *adapters = (record.location for record in golden.description.inputs)
    return ValidationResult(
        verdict=verdict,
        summary=summary + (f" (bounds overridden: {' '.join(overridden)})" if overridden else ""),
        checks=findings.final_checks(),
        causes=tuple(dict.fromkeys(findings.causes)),
        notes=tuple(findings.notes),
        prompts=tuple(golden.text(*prompt.ids) for prompt in golden.rows.prompts),
        fixes=tuple(findings.fixes),
        not_run=tuple(findings.not_run),
        overridden=overridden,
        model=model,
        adapters=tuple(adapters),
        **fields,
    )


def whereabouts(golden: Golden, row: int, decoded: Array) -> dict[str, Any]:
    rows, phase = golden.rows, "decode" if decoded[row] else "prompt"
    return {"prompt": int(rows.prompt[row]), "position": int(rows.position[row]), "phase": phase}


def answer_to(golden: Golden, index: int, found: str) -> Answer:
    prompt = golden.rows.prompts[index]
    context = golden.text(*prompt.ids[-2 * _CONTEXT_TOKENS :])
    expected = golden.text(*prompt.continuation)
    return Answer(prompt=index, context=context, expected=expected, found=found)


def disagreements(
    bounds: Bounds, choices: Mapping[int, tuple[int, str]], decoded: Array
) -> tuple[Disagreement, ...]:
    """The clearest first. `choices` has, by row, the subject's token and its text."""
    golden, found = bounds.golden, []
    for row, (token, text) in choices.items():
        where = whereabouts(golden, row, decoded)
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
    return tuple(found[:MOST_LISTED])
