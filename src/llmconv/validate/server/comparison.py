"""A server against a Golden, check by check, to a verdict."""

from pathlib import Path

import numpy as np

from llmconv.errors import InputError
from llmconv.events import task
from llmconv.options import ValidateOptions
from llmconv.results import Answer, PositionError, ValidationResult
from llmconv.text import listing
from llmconv.validate.golden.file import HALF_DTYPES, RECORD_AGAIN, Coverage, Golden
from llmconv.validate.golden.measures import finite
from llmconv.validate.golden.prompts import untested
from llmconv.validate.judge.checks import near_tie
from llmconv.validate.judge.findings import DESCRIPTIONS, Findings
from llmconv.validate.judge.verdict import answer_to, disagreements, result_of, whereabouts
from llmconv.validate.server.client import Server
from llmconv.validate.server.model_checks import Evidence, ServerBounds, check_model
from llmconv.validate.server.positions import observe
from llmconv.validate.server.stop_checks import STOPS, check_stops
from llmconv.validate.server.text_checks import TEMPLATE, TOKENIZER, check_texts

_PARTS = {TOKENIZER: "tokenizer", TEMPLATE: "chat template", STOPS: "stop ids"}
_DESCRIPTIONS = DESCRIPTIONS | {
    "nonfinite_positions": "positions whose log-probabilities are NaN, infinite or above zero",
    "kl": "mean KL divergence from the reference, as far as the listed tokens show it",
    "max_logit_error": "the largest error in any log-probability that the server listed",
    "adapter_missing_in_logits": "the share of the adapter's effect that its probabilities lack",
    TOKENIZER: "sample texts that it does not split into the reference's ids",
    TEMPLATE: "sample chats that it does not turn into the reference's ids",
}


def compare(
    golden: Golden, server: Server, options: ValidateOptions, reference: str
) -> ValidationResult:
    """Ask for next tokens by id, which tests the model alone. Then test what is around it."""
    _require_noise(golden)
    findings = Findings(notes=list(golden.description.notes), descriptions=_DESCRIPTIONS)
    observed = observe(golden, server)
    evidence = Evidence(golden, observed)
    bounds = check_model(evidence, options, findings)
    computes_otherwise = findings.failed
    findings.notes += [_method(evidence, server, bounds), *observed.notes]
    findings.notes += untested(golden.facts, observed.lengths or [0])
    with task("server: tokenizer, chat template and stop ids", 1):
        check_texts(golden, server, findings)
        tie = None if computes_otherwise else near_tie(bounds.whole, options)
        check_stops(golden, server, observed, tie, findings)
    hidden = ("wrong_weight_rows", "wrong_settings", "hidden_error")
    findings.skip(*hidden, because="a server shows only its outputs")

    choices = {
        int(row): (int(evidence.best[row]), observed.steps[row].text) for row in evidence.differing
    }
    return result_of(
        golden,
        findings,
        options,
        _summary(server, evidence, findings, computes_otherwise),
        subject="server",
        subject_dir=Path(),
        url=server.transport.root,
        ran_on=server.kind,
        reference=reference,
        precision=bounds.dtype,
        prompt_positions=int((evidence.covered & ~evidence.decoded).sum()),
        decode_positions=int(evidence.decoded.sum()),
        first_divergence=None,
        layers=(),
        positions=tuple(
            PositionError(
                **whereabouts(golden, int(row), evidence.decoded),
                error=finite(evidence.errors[row]),
            )
            for row in np.flatnonzero(evidence.scored)
        ),
        disagreements=disagreements(bounds.whole, choices, evidence.decoded),
        answers=_answers(evidence),
    )


def _require_noise(golden: Golden) -> None:
    """A file from the cache holds only what its subject needed."""
    needed = Coverage(sketch_dtypes=(), weight_dtypes=HALF_DTYPES, serving=False)
    if not golden.description.coverage.includes(needed):
        raise InputError("this golden file lacks runs that a server is judged by", fix=RECORD_AGAIN)


def _method(evidence: Evidence, server: Server, bounds: ServerBounds) -> str:
    count = evidence.listed_count
    given = {0: "only its tokens", 1: "each token's own log-probability"}.get(
        count, f"{count} log-probabilities at a position"
    )
    return (
        f"The model {server.transport.shown(server.model)!r} on {server.kind} gave {given}. "
        f"A server does not state its dtype, and it was held to the bounds of {bounds.dtype}."
    )


def _summary(
    server: Server, evidence: Evidence, findings: Findings, computes_otherwise: bool
) -> str:
    name, verdict = f"the server at {server.transport.root}", findings.verdict
    if verdict == "verified":
        how = "its log-probabilities" if evidence.scored.any() else "its greedy tokens only"
        unchecked = listing(_PARTS[c.name] for c in findings.not_run if c.name in _PARTS)
        caveat = f"; not checked: {unchecked}" if unchecked else ""
        return f"server verified at {server.transport.root}, by {how}{caveat}"
    if verdict == "inconclusive":
        return f"inconclusive: {name} passed checks that prove too little"
    if computes_otherwise:
        return f"mismatch: {name} does not compute the reference model"
    wrong = " or ".join(_PARTS[check.name] for check in findings.checks if not check.passed)
    return f"mismatch: {name} does not have the reference's {wrong}"


def _answers(evidence: Evidence) -> tuple[Answer, ...]:
    """The server is fed the reference's tokens, so its answer ends where they part."""
    golden, answers = evidence.golden, []
    for index, prompt in enumerate(golden.rows.prompts):
        first, found = golden.rows.row(index, len(prompt.ids) - 1), ""
        if not evidence.covered[first : first + len(prompt.continuation)].any():
            continue
        for row, token in enumerate(prompt.continuation, first):
            step = evidence.observed.steps.get(row)
            found += step.text if step else "..."
            if step and step.token != token:
                break
        answers.append(answer_to(golden, index, found))
    return tuple(answers)
