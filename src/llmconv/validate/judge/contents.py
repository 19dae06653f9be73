"""The checks on what a subject holds: its weights, its settings and its adapter."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from llmconv.events import Silent, listening
from llmconv.files.folders import local_folder
from llmconv.results import WeightFault
from llmconv.store.manifest import InputSnapshot, read_manifest
from llmconv.validate.golden.file import BASE, EXACT_GELU, RECORD_AGAIN, Golden
from llmconv.validate.golden.measures import finite
from llmconv.validate.judge import adapter, diagnosis, lora
from llmconv.validate.judge.adapter import AdapterShare
from llmconv.validate.judge.bounds import Bounds, known_difference_bound
from llmconv.validate.judge.checks import tokens_show_adapter
from llmconv.validate.judge.codes import compare_codes
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.neighbours import distant_values
from llmconv.validate.judge.settings import wrong_settings
from llmconv.validate.judge.weights import compare_weights
from llmconv.validate.subjects.base import Subject, SubjectOutput
from llmconv.validate.subjects.stored_rows import Pairing
from llmconv.weights.dtypes import Array

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows

_MAKE_AGAIN = {
    "merged": "merge it again with `llmconv merge --force`",
    "checkpoint": "convert it again with `llmconv convert --force`",
    "engine": "validate its checkpoint: if that fails convert again, and if not build again",
}
_IN_WEIGHTS, _IN_LOGITS = "adapter_missing_in_weights", "adapter_missing_in_logits"
_UNREADABLE = "an engine's weights cannot be read; validate its checkpoint"


@dataclass(frozen=True)
class StoredFindings:
    """What reading the weights showed. The defaults are for weights that were not compared."""

    faults: list[WeightFault] = field(default_factory=list)
    values: int = 0
    slack: float | None = None
    shares: list[AdapterShare] = field(default_factory=list)
    pairings: Sequence[Pairing] = ()
    hides_adapter: bool = False  # rounding's noise leaves its change in the weights unclear
    is_nearest: bool = False  # they are the reference's weights, rounded to the nearest
    is_unfolded: bool = False  # its Q and K lack the factor that cancels a fixed QK-norm epsilon


def check_contents(
    golden: Golden,
    subject: Subject,
    precision: str,
    reference: "ReferenceRows | None",
    findings: Findings,
) -> StoredFindings:
    stored = _check_weights(golden, subject, precision, reference, findings)
    if any(pairing.stored.coded_in for pairing in stored.pairings):
        stored = _check_codes(golden, stored, reference, findings)
    if subject.lora:
        lora.check_loader(subject.lora, not stored.pairings, findings)
    if subject.lora and reference and stored.pairings:
        faults = lora.wrong_terms(golden, stored.pairings, reference)
        findings.at_most("wrong_adapter_rows", sum(fault.count for fault in faults), 0)
        named = {(fault.tensor, fault.ranks) for fault in faults}
        others = [fault for fault in stored.faults if (fault.tensor, fault.ranks) not in named]
        stored = replace(stored, faults=faults + others)
    _check_settings(golden, subject, findings)
    if golden.facts.adopts_tanh_gelu and subject.config is not None:
        kl = finite(golden.kl_from_exact(golden.traces[EXACT_GELU]))
        findings.at_most("tanh_gelu_kl", kl, known_difference_bound(golden, subject))
        if not findings.checks[-1].passed:
            cause = "TensorRT-LLM computes GELU with tanh, which moves this model beyond its noise."
            findings.explain([cause], "serve this model with transformers")
    if not subject.quantization and (kl := golden.kl_from_exact(golden.with_weights(precision))):
        findings.notes.append(
            f"Its weights have {precision} precision; "
            f"that rounding alone moves the model by a KL of {kl:.1e}."
        )
    return stored


def _check_weights(
    golden: Golden,
    subject: Subject,
    precision: str,
    reference: "ReferenceRows | None",
    findings: Findings,
) -> StoredFindings:
    if golden.is_format_1:
        findings.skip("wrong_weight_rows", because="a golden file of format 1 has no sketches")
        findings.notes.append(
            "This golden file has format 1, which cannot cover weights that no prompt reads, "
            f"rotary scaling factors, known differences or the tokenizer; {RECORD_AGAIN}."
        )
        if golden.predates_qk_folding and (golden.facts.norm_epsilon or 0) > 1e-5:
            cause = "This golden file's reference had TensorRT-LLM's QK-norm epsilon, not its own."
            findings.doubts.append((cause, RECORD_AGAIN))
        probed = subject.probed_rows(golden)
        samples = adapter.probed_samples(golden, probed, precision) if probed else []
        return StoredFindings(shares=adapter.shares_in_weights(samples))
    if subject.simulated_by:
        return StoredFindings()  # they are compared there
    if (pairings := subject.paired_rows(golden)) is None:
        findings.skip("wrong_weight_rows", because=_UNREADABLE)
        return StoredFindings()
    rounding = _own_rounding(golden, subject, precision)
    compared = compare_weights(golden, pairings, subject.dtype, precision, rounding)
    faults, stochastic = compared.faults, [] if subject.lora else compared.stochastic
    if stochastic and reference:
        distant = distant_values(golden, stochastic, reference, precision, bool(rounding))
        faults = sorted(faults + distant, key=lambda fault: fault.layer or 0) if distant else faults
    elif stochastic and not faults:
        findings.notes.append(
            "Its weights were not rounded to the nearest value, so against a golden file a fault "
            "as small as that rounding would pass. With --model-dir, every value is compared."
        )
    elif (
        golden.has_adapter and not (rounding or subject.lora or faults) and not compared.is_nearest
    ):
        findings.notes.append(
            "Its weights were rounded more than once, as in a 16-bit merge, so the bounds are "
            "wider, and a change as small as that rounding would pass."
        )
    findings.at_most("wrong_weight_rows", sum(fault.count for fault in faults), 0)
    entries = [pairing.reference.entry for pairing in pairings if pairing.reference]
    is_folded = any(entry.origin == "folded" and entry.kind == "linear" for entry in entries)
    unfolded = subject.config is not None and golden.facts.fold == "epsilon" and not is_folded
    floats = [pairing for pairing in pairings if not pairing.stored.coded_in]
    samples = adapter.sketched_samples(golden, floats, precision)
    shares = adapter.shares_in_weights(samples)
    return StoredFindings(
        faults,
        compared.values,
        max(compared.slack, float(unfolded)),
        shares,
        pairings,
        hides_adapter=bool(samples) and not shares,
        is_nearest=compared.is_nearest and not faults and not subject.lora,
        is_unfolded=unfolded,
    )


def _check_codes(
    golden: Golden, stored: StoredFindings, reference: "ReferenceRows | None", findings: Findings
) -> StoredFindings:
    compared = compare_codes(golden, stored.pairings, reference)
    findings.at_most("wrong_quantized_rows", sum(fault.count for fault in compared.faults), 0)
    if reference is None:
        findings.notes.append(
            "A golden file has two numbers for each row of weights, so a fault that is no larger "
            "than quantization's own noise would pass; with --model-dir, every value is compared."
        )
    return replace(
        stored,
        faults=sorted(compared.faults + stored.faults, key=lambda fault: fault.layer or 0),
        shares=stored.shares + compared.shares,
        hides_adapter=compared.hides_adapter,
        is_nearest=False,
    )


def _own_rounding(golden: Golden, subject: Subject, precision: str) -> str | None:
    """nearest or stochastic, if the manifests show one rounding of the reference's very inputs."""
    manifest = subject.manifest
    steps, theirs = [manifest], [each.digest for each in golden.description.inputs]
    if manifest and len(manifest.inputs) == 1 and os.path.isdir(manifest.inputs[0].location):
        source = InputSnapshot.of("model", local_folder(manifest.inputs[0].location))
        with listening(Silent()):
            earlier = read_manifest(source.folder)
        is_source = source.record().digest == manifest.inputs[0].digest
        if earlier and is_source and [manifest.inputs[0].digest] != theirs:
            steps.append(manifest := earlier)
    if manifest is None or manifest.options.get("dtype") not in ("auto", "float32", precision):
        return None
    if [each.digest for each in manifest.inputs] != theirs:
        return None
    return "stochastic" if any(s and s.rounding == "stochastic" for s in steps) else "nearest"


def _check_settings(golden: Golden, subject: Subject, findings: Findings) -> None:
    facts, own, fix = golden.facts, subject.settings(), _MAKE_AGAIN[subject.kind]
    if own is None:
        names = ("wrong_settings", "layers_with_wrong_window")
        findings.skip(*names, because="llmconv does not know this class or its position settings")
        return
    longest = subject.limits(facts).max_total
    findings.count("wrong_settings", wrong_settings(facts, own, longest), fix)
    if not golden.is_format_1 and (facts.rotary_tables is None or own.rotary_tables is None):
        findings.notes.append(
            "This model's rotary tables cannot be read, so they were not compared."
        )
    if golden.predates_its_family:
        findings.skip("layers_with_wrong_window", because="this golden file does not record them")
    elif own.windows or any(facts.windows):
        wrong = facts.wrong_windows(own.windows, longest)
        findings.at_most("layers_with_wrong_window", wrong, 0)
        theirs, ours = facts.thresholds.get("attention window", "none"), own.windows or "none"
        cause = (
            f"A lost or wrong attention window: the model's is {theirs}, and it runs with {ours}."
        )
        findings.explain([cause] if wrong else [], fix)


def check_adapter(
    bounds: Bounds,
    precision: str,
    stored: StoredFindings,
    output: SubjectOutput | None,
    covered: Array,
    findings: Findings,
) -> list[AdapterShare]:
    """Returns the shares that tell most: those in the weights, if they could be read.

    `output` is None where the subject ran with the reference's weights, and so proves nothing.
    """
    golden = bounds.golden
    if not golden.has_adapter:
        return []
    if not adapter.has_effect(bounds):
        findings.skip(_IN_WEIGHTS, _IN_LOGITS, because="the adapter changes nothing")
        return []
    if stored.shares:
        worst = max(stored.shares, key=lambda s: (s.is_lost, s.missing / s.tolerance))
        findings.at_most(_IN_WEIGHTS, finite(worst.missing), worst.tolerance)
    elif stored.hides_adapter:
        findings.skip(_IN_WEIGHTS, because="its change is within the rounding's noise")
    else:
        unread = "its term was compared instead" if output is None else "none of it was recorded"
        findings.skip(_IN_WEIGHTS, because=_UNREADABLE if bounds.on_gpu else unread)
    is_proven = bool(stored.shares or stored.values) and not stored.hides_adapter
    if output is None:
        findings.skip(_IN_LOGITS, because="under quantization, the weights show it more clearly")
    elif BASE not in golden.traces:
        findings.skip(_IN_LOGITS, because="for a large model, its weights are proof enough")
    elif overall := adapter.share_in_logits(bounds, output.trace, precision):
        findings.at_most(_IN_LOGITS, finite(overall.missing), overall.tolerance)
        return stored.shares or [overall]
    else:
        findings.skip(_IN_LOGITS, because="its effect on these logits is within the noise")
        is_proven = is_proven or tokens_show_adapter(bounds, covered & ~output.trace.present)
    if not is_proven and stored.hides_adapter:
        cause = "The adapter's change is within the rounding's noise, so its arrival is not proven."
        fix = "use a finer scheme or dtype; against a golden file, pass --adapter-dir instead"
        findings.doubts.append((cause, fix))
    elif not is_proven:
        cause = "The adapter's effect on these prompts is within the noise, so its arrival is"
        fix = "pass --prompts that it was trained for, or use a finer dtype"
        findings.doubts.append((f"{cause} not proven.", fix))
    return stored.shares


def explain(
    golden: Golden,
    subject: Subject,
    stored: StoredFindings,
    shares: list[AdapterShare],
    symptoms: list[str],
    findings: Findings,
) -> None:
    """Add the causes of a mismatch, the most telling first. `symptoms` come from the outputs."""
    fix = _MAKE_AGAIN[subject.kind]
    if subject.lora:
        lora.explain_hazards(subject.lora, findings)
    # A tensor that is scaled as a whole moves the adapter's share, though that is not the cause.
    scaled = {fault.reference for fault in stored.faults if " times " in fault.problem}
    lost = {share.tensor for share in shares if share.is_lost and share.is_of_tensor}
    in_adapter, adapter_fix = adapter.explain_loss(
        [] if scaled and lost <= scaled else shares, subject.dtype if stored.is_nearest else None
    )
    if subject.lora:
        adapter_fix = lora.EXPORT
        fix = fix if any(f.problem != lora.WRONG_TERM for f in stored.faults) else lora.EXPORT
    findings.explain(in_adapter, adapter_fix)
    findings.explain(diagnosis.causes_in_config(golden.facts, subject), fix)
    findings.explain(diagnosis.causes_in_weights(stored.faults), adapter_fix if in_adapter else fix)
    if stored.is_unfolded and not findings.causes:
        epsilon = golden.facts.head_norm_epsilon
        cause = f"TensorRT-LLM's QK norm has an epsilon of 1e-05, and the model's is {epsilon}."
        findings.explain([cause], f"{fix}, which scales Q and K to make up for it")
    findings.explain([] if in_adapter else symptoms, fix)
    if not findings.causes:
        known = "Its weights are right, so a setting in its config is wrong."
        findings.explain([known if stored.values else "Its outputs are not the reference's."], fix)
