"""The one comparison: a subject against a Golden, check by check, to a verdict."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from llmconv.options import ValidateOptions
from llmconv.results import Answer, LayerError, PositionError, ValidationResult
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.measures import Distance, distance, finite
from llmconv.validate.golden.prompts import untested
from llmconv.validate.golden.trace import Trace, shared_length, site_of
from llmconv.validate.judge import checks, contents, diagnosis, origin, quantization, verdict
from llmconv.validate.judge.bounds import Bounds, bounds_for, too_noisy
from llmconv.validate.judge.contents import StoredFindings
from llmconv.validate.judge.cost import cost_of
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.lora import precision_unmerged
from llmconv.validate.judge.quantization import Runs, WrongScale
from llmconv.validate.judge.tokenizer import check_tokenizer
from llmconv.validate.subjects.base import Subject, SubjectOutput
from llmconv.weights.dtypes import Array

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows


def compare(
    golden: Golden,
    subject: Subject,
    precision: str,
    options: ValidateOptions,
    reference: str,
    weights: "ReferenceRows | None" = None,
) -> ValidationResult:
    """Read the subject's weights and settings, run it, and hold all against the reference.

    `weights` are a live reference's. They are read only where a sketch is too coarse.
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
    if source := subject.simulated_by:
        own_precision = source.precision(golden.facts, golden.has_adapter)
        own_precision = precision_unmerged(golden, own_precision) if source.lora else own_precision
        on_cpu, trace = _compare(golden, source, own_precision, options, reference, weights)
        quantization.adopt(on_cpu, findings)
        bounds = quantization.engine_bounds(bounds, trace)
    if subject.decoded:
        runs = quantization.run_on_cpu(bounds, subject, precision, stored.pairings, weights)
    else:
        output = subject.run(golden, precision)
        runs = Runs(bounds, judged=output, simulated=output)
    wrong_scales = quantization.check_static_scales(subject, findings)
    bounds, output, own = runs.bounds, runs.judged, runs.simulated

    rows, compared = golden.rows, output.trace.present
    findings.notes += [*output.notes, *untested(golden.facts, output.lengths)]
    apart = distance(bounds.expected, output.trace, golden.top)
    choices, covered = checks.token_choices(golden, output)
    layers = _check_outputs(runs, subject, apart, choices, covered, options, findings)
    proof = None if runs.is_restored else output
    shares = contents.check_adapter(bounds, precision, stored, proof, covered, findings)

    computes_otherwise, first = findings.failed, None
    if computes_otherwise:
        first, symptoms = _diagnose(runs, stored, wrong_scales, layers, apart)
        if not stored.faults:  # wrong weights make later activations wrong too
            quantization.explain_scales(wrong_scales, findings)
        contents.explain(golden, subject, stored, shares, symptoms, findings)
        origin.explain_other_origin(golden, subject, findings)
    check_tokenizer(golden, subject.folder, findings)
    faithful, cost = not findings.failed, None
    if subject.quantization and own.trace.present.any():
        cost = cost_of(golden, own.trace, subject.quantization)
        quantization.check_cost(cost, subject.quantization, options, findings)
    coded_in = [shard for pairing in stored.pairings for shard in pairing.stored.coded_in]
    if coded_in and (coded_in[0].in_groups or not weights):
        origin.doubt_other_origin(golden, subject, findings)
    if options.max_kl is None and (doubt := too_noisy(golden, subject, precision)):
        findings.doubts.append(doubt)

    differing = np.flatnonzero(compared & (own.trace.best != bounds.expected.best))
    tokens = {int(row): int(own.trace.best[row]) for row in differing} | choices
    result = verdict.result_of(
        golden,
        findings,
        options,
        _summary(findings.verdict, subject, output, first, computes_otherwise, faithful),
        subject=subject.kind,
        subject_dir=Path(subject.folder.label),
        ran_on=output.ran_on,
        reference=reference,
        precision=subject.dtype if subject.on_gpu else precision,
        prompt_positions=int((covered & ~rows.decoding).sum()),
        decode_positions=int((covered & rows.decoding).sum()),
        first_divergence=first,
        layers=tuple(layers),
        positions=tuple(
            PositionError(
                **verdict.whereabouts(golden, row, rows.decoding),
                error=finite(apart.logit_error[row]),
            )
            for row in np.flatnonzero(compared).tolist()
        ),
        disagreements=verdict.disagreements(
            bounds, {row: (n, golden.text(n)) for row, n in tokens.items()}, rows.decoding
        ),
        weight_faults=tuple(stored.faults[: verdict.MOST_LISTED]),
        values_checked=stored.values,
        answers=_answers(golden, own),
        faithful=faithful if subject.quantization else None,
        quantization=cost,
    )
    return result, own.trace


def _check_outputs(
    runs: Runs,
    subject: Subject,
    apart: Distance,
    choices: dict[int, int],
    covered: Array,
    options: ValidateOptions,
    findings: Findings,
) -> list[LayerError]:
    # With a simulation, these two options set the budget, and not what counts as faithful.
    is_simulated = bool(subject.decoded or subject.simulated_by)
    limits = replace(options, max_kl=None, min_top1=None) if is_simulated else options
    checks.check_logits(runs.bounds, apart, runs.judged.trace.present, limits, findings)
    layers = _check_hidden(runs.bounds, subject, runs.judged, limits, findings)
    if subject.on_gpu:
        checks.check_tokens(runs.bounds, choices, covered, limits, findings)
    if subject.quantization and not is_simulated:
        quantization.keep_only_given_bounds(options, findings)
    return layers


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


def _diagnose(
    runs: Runs,
    stored: StoredFindings,
    wrong_scales: list[WrongScale],
    layers: list[LayerError],
    apart: Distance,
) -> tuple[LayerError | None, list[str]]:
    """Where it first goes wrong, and what its outputs suggest."""
    bounds, compared = runs.bounds, runs.judged.trace.present
    damaged = {(fault.layer, fault.part) for fault in stored.faults}
    damaged |= {(scale.layer, scale.part) for scale in wrong_scales}
    lost = (share.tensor for share in stored.shares if share.is_lost and share.is_of_tensor)
    damaged |= set(map(diagnosis.site_of_tensor, lost))
    limit, errors = bounds.logit_error(), apart.logit_error
    first = diagnosis.first_divergence(layers, damaged, errors[compared].max(initial=0), limit)
    wrong = compared & ~(errors <= limit)
    causes = diagnosis.causes_in_positions(bounds.golden.rows, compared, wrong)
    return first, causes + _causes_in_states(bounds, runs.judged, first)


def _causes_in_states(bounds: Bounds, output: SubjectOutput, first: LayerError | None) -> list[str]:
    expected, found = bounds.expected.hidden, output.trace.hidden
    if first is None or first.part == "head" or expected is None or found is None:
        return []
    site = 0 if first.layer is None else site_of(first.layer, first.part)
    if not diagnosis.exceeds(first):
        return []
    return diagnosis.causes_in_states(bounds.golden.rows, expected[site], found[site], first)


def _summary(
    outcome: str,
    subject: Subject,
    output: SubjectOutput,
    first: LayerError | None,
    computes_otherwise: bool,
    faithful: bool,
) -> str:
    name = "merged folder" if subject.kind == "merged" else subject.kind
    name = f"quantized {name}" if subject.quantization else name
    name += f" with the adapter in {subject.lora.folder.label}" if subject.lora else ""
    if outcome == "mismatch" and faithful:
        return f"mismatch: on {output.ran_on}, the {name} is faithful, but costs too much"
    if outcome == "verified":
        how = "" if output.trace.present.any() else ", by its greedy tokens only"
        caveat = how if subject.on_gpu else "; no engine was run"
        return f"{name} verified on {output.ran_on}{caveat}"
    if outcome == "inconclusive":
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
        if output.tokens is not None:
            ours = output.tokens.get(index, [])
        if ours:
            answers.append(verdict.answer_to(golden, index, golden.text(*ours)))
    return tuple(answers)
