"""The one comparison: a subject against a Golden, check by check, to a verdict."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from llmconv.options import ValidateOptions
from llmconv.results import Answer, Disagreement, LayerError, PositionError, ValidationResult
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.measures import distance, finite
from llmconv.validate.golden.prompts import untested
from llmconv.validate.golden.trace import Trace, shared_length, site_of
from llmconv.validate.judge import checks, contents, diagnosis, quantization
from llmconv.validate.judge.bounds import Bounds, bounds_for, too_noisy
from llmconv.validate.judge.cost import cost_of
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.lora import precision_unmerged
from llmconv.validate.judge.tokenizer import check_tokenizer
from llmconv.validate.subjects.base import Subject, SubjectOutput

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows

_MOST_LISTED = 50
_CONTEXT_TOKENS = 8
_BOUND_OPTIONS = ("max_kl", "max_logit_error", "min_top1", "max_hidden_error")


def compare(
    golden: Golden,
    subject: Subject,
    precision: str,
    options: ValidateOptions,
    reference: str,
    weights: "ReferenceRows | None" = None,
) -> ValidationResult:
    """Read the subject's weights and settings, run it, and hold all against the reference.

    `weights` are a live reference's, which only a quantized subject needs.
    """
    return _compare(golden, subject, precision, options, reference, weights)[0]


def _compare(
    golden: Golden,
    subject: Subject,
    precision: str,
    options: ValidateOptions,
    reference: str,
    weights: "ReferenceRows | None",
) -> tuple[ValidationResult, Trace]:
    findings = Findings(notes=list(golden.description.notes))
    stored = contents.check_contents(golden, subject, precision, weights, findings)
    bounds = bounds_for(golden, subject, precision, stored.slack)
    wrong_scales, is_restored = [], False
    if subject.decoded:
        runs = quantization.run_on_cpu(bounds, subject, precision, stored.pairings, weights)
        bounds, output, own, is_restored = (
            runs.bounds,
            runs.judged,
            runs.simulated,
            runs.is_restored,
        )
        wrong_scales = quantization.check_static_scales(subject, findings)
    else:
        if source := subject.simulated_by:
            own_precision = source.precision(golden.facts, golden.has_adapter)
            if source.lora:
                own_precision = precision_unmerged(golden, own_precision)
            on_cpu, trace = _compare(golden, source, own_precision, options, reference, weights)
            quantization.adopt(on_cpu, findings)
            bounds = quantization.engine_bounds(bounds, trace)
        output = own = subject.run(golden, precision)
    # For a simulated subject, these two options set the budget, and not what counts as faithful.
    is_simulated = bool(subject.decoded or subject.simulated_by)
    limits = replace(options, max_kl=None, min_top1=None) if is_simulated else options

    rows, compared = golden.rows, output.trace.present
    findings.notes += [*output.notes, *untested(golden.facts, output.lengths)]
    apart = distance(bounds.expected, output.trace, golden.top)
    checks.check_logits(bounds, apart, compared, limits, findings)
    layers = _check_hidden(bounds, subject, output, limits, findings)
    choices, covered = checks.token_choices(golden, output)
    if subject.on_gpu:
        checks.check_tokens(bounds, choices, covered, limits, findings)
    if subject.quantization and not is_simulated:
        quantization.keep_only_given_bounds(options, findings)
    proof = None if is_restored else output
    shares = contents.check_adapter(bounds, precision, stored, proof, covered, findings)

    computes_otherwise = findings.failed
    first = None
    if computes_otherwise:
        damaged = {(fault.layer, fault.part) for fault in stored.faults}
        damaged |= {(layer, part) for layer, part, _ in wrong_scales}
        damaged |= {
            diagnosis.site_of_tensor(s.tensor)
            for s in stored.shares
            if s.is_lost and s.is_of_tensor
        }
        limit, errors = bounds.logit_error(), apart.logit_error
        first = diagnosis.first_divergence(layers, damaged, errors[compared].max(initial=0), limit)
        causes = diagnosis.causes_in_positions(rows, compared, compared & ~(errors <= limit))
        causes += _causes_in_states(bounds, output, first)
        if not stored.faults:  # wrong weights make later activations wrong too
            quantization.explain_scales(wrong_scales, findings)
        contents.explain(golden, subject, stored, shares, causes, findings)
    check_tokenizer(golden, subject.folder, findings)
    faithful, cost = not findings.failed, None
    if subject.quantization and own.trace.present.any():
        cost = cost_of(golden, own.trace, subject.quantization)
        quantization.check_cost(cost, subject.quantization, options, findings)
    if options.max_kl is None and (doubt := too_noisy(golden, subject, precision)):
        findings.doubts.append(doubt)

    verdict = "mismatch" if findings.failed else "inconclusive" if findings.doubts else "verified"
    for cause, fix in findings.doubts if verdict == "inconclusive" else ():
        findings.explain([cause], fix)
    overridden = tuple(
        f"{option.flag} {value:g}"
        for option in options.declared()
        if option.name in _BOUND_OPTIONS and (value := getattr(options, option.name)) is not None
    )
    summary = _summary(verdict, subject, output, first, computes_otherwise, faithful)
    differing = np.flatnonzero(compared & (own.trace.best != bounds.expected.best))
    model, *adapters = (record.location for record in golden.description.inputs)
    result = ValidationResult(
        verdict=verdict,
        summary=summary + (f" (bounds overridden: {' '.join(overridden)})" if overridden else ""),
        subject=subject.kind,
        subject_dir=Path(subject.folder.label),
        ran_on=output.ran_on,
        reference=reference,
        precision=subject.dtype if subject.on_gpu else precision,
        prompt_positions=int((covered & ~rows.decoding).sum()),
        decode_positions=int((covered & rows.decoding).sum()),
        checks=findings.final_checks(),
        first_divergence=first,
        causes=tuple(dict.fromkeys(findings.causes)),
        notes=tuple(findings.notes),
        prompts=tuple(golden.text(*prompt.ids) for prompt in rows.prompts),
        layers=tuple(layers),
        positions=tuple(
            PositionError(**_whereabouts(golden, int(row)), error=finite(apart.logit_error[row]))
            for row in np.flatnonzero(compared)
        ),
        disagreements=_disagreements(
            bounds, {int(row): int(own.trace.best[row]) for row in differing} | choices
        ),
        fixes=tuple(findings.fixes),
        not_run=tuple(findings.not_run),
        overridden=overridden,
        weight_faults=tuple(stored.faults[:_MOST_LISTED]),
        values_checked=stored.values,
        answers=_answers(golden, own),
        model=model,
        adapters=tuple(adapters),
        faithful=faithful if subject.quantization else None,
        quantization=cost,
    )
    return result, own.trace


def _check_hidden(
    bounds: Bounds,
    subject: Subject,
    output: SubjectOutput,
    options: ValidateOptions,
    findings: Findings,
) -> list[LayerError]:
    layers = diagnosis.layer_errors(bounds, output.trace, options.max_hidden_error)
    if subject.on_gpu:
        findings.skip("hidden_error", because="TensorRT-LLM does not return hidden states")
    elif bounds.golden.predates_qk_folding:
        findings.skip("hidden_error", because="this golden file predates the folded QK norm")
        return []
    elif bounds.golden.is_format_1 and bounds.golden.facts.model_type == "bloom":
        findings.skip("hidden_error", because="this golden file has BLOOM's residual in its states")
        return []
    elif not layers:
        findings.skip("hidden_error", because="not every layer has an attention and an MLP module")
    else:
        checks.check_hidden(layers, findings)
    return layers


def _causes_in_states(bounds: Bounds, output: SubjectOutput, first: LayerError | None) -> list[str]:
    expected, found = bounds.expected.hidden, output.trace.hidden
    if first is None or first.part == "head" or expected is None or found is None:
        return []
    site = 0 if first.layer is None else site_of(first.layer, first.part)
    if not diagnosis.exceeds(first):
        return []
    return diagnosis.causes_in_states(bounds.golden.rows, expected[site], found[site], first)


def _summary(
    verdict: str,
    subject: Subject,
    output: SubjectOutput,
    first: LayerError | None,
    computes_otherwise: bool,
    faithful: bool,
) -> str:
    name = "merged folder" if subject.kind == "merged" else subject.kind
    name = f"quantized {name}" if subject.quantization else name
    name += f" with the adapter in {subject.lora.folder.label}" if subject.lora else ""
    if verdict == "mismatch" and faithful:
        return f"mismatch: on {output.ran_on}, the {name} is faithful, but costs too much"
    if verdict == "verified":
        how = "" if output.trace.present.any() else ", by its greedy tokens only"
        return (
            f"{name} verified on {output.ran_on}{how if subject.on_gpu else '; no engine was run'}"
        )
    if verdict == "inconclusive":
        return f"inconclusive: on {output.ran_on}, the {name} passed checks that prove too little"
    if not computes_otherwise:
        return (
            f"mismatch: the {name} would not be served with the reference's tokenizer or stop ids"
        )
    where = f"; it first diverges at {diagnosis.describe_site(first)}" if first else ""
    return f"mismatch: on {output.ran_on}, the {name} does not compute the reference model{where}"


def _answers(golden: Golden, output: SubjectOutput) -> tuple[Answer, ...]:
    """On the CPU the subject is fed the reference's tokens, so its answer ends where they part."""
    answers = []
    for index, prompt in enumerate(golden.rows.prompts):
        first, theirs = golden.rows.row(index, len(prompt.ids) - 1), prompt.continuation
        ours = output.trace.best[first : first + len(theirs)].tolist()
        ours = ours[: shared_length(ours, theirs) + 1]
        if ours := ours if output.tokens is None else output.tokens.get(index):
            texts = {"expected": golden.text(*theirs), "found": golden.text(*ours)}
            context = golden.text(*prompt.ids[-2 * _CONTEXT_TOKENS :])
            answers.append(Answer(prompt=index, context=context, **texts))
    return tuple(answers)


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
    return tuple(found[:_MOST_LISTED])
