"""The checks on what a subject holds: its weights and its adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from llmconv.results import WeightFault
from llmconv.validate.golden.file import BASE, Golden
from llmconv.validate.golden.measures import finite
from llmconv.validate.golden.trace import SubjectOutput
from llmconv.validate.judge import adapter, lora
from llmconv.validate.judge.adapter import AdapterShare
from llmconv.validate.judge.bounds import Bounds
from llmconv.validate.judge.checks import tokens_show_adapter
from llmconv.validate.judge.codes import compare_codes
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.neighbours import distant_values
from llmconv.validate.judge.weights import compare_weights
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows

_IN_WEIGHTS, _IN_LOGITS = "adapter_missing_in_weights", "adapter_missing_in_logits"
UNREADABLE = "an engine's weights cannot be read; validate its checkpoint"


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


@dataclass(frozen=True)
class PairedWeights:
    """A subject's weights, paired with the reference's."""

    pairings: Sequence[Pairing]
    dtype: str  # of most tensors
    precision: str  # the coarsest dtype that holds all values
    rounding: str | None  # nearest or stochastic, if llmconv rounded the reference's own inputs
    has_lora: bool  # an adapter's term is added at run time
    must_fold: bool  # TensorRT-LLM runs it, and fixes the epsilon of the QK norm


def check_weights(
    golden: Golden, weights: PairedWeights, reference: "ReferenceRows | None", findings: Findings
) -> StoredFindings:
    """Compare the float weights, the quantized ones, and the terms of a run-time adapter."""
    stored = _check_floats(golden, weights, reference, findings)
    if any(pairing.stored.coded_in for pairing in stored.pairings):
        stored = _check_codes(golden, stored, reference, findings)
    if weights.has_lora and reference:
        faults = lora.wrong_terms(golden, stored.pairings, reference)
        findings.at_most("wrong_adapter_rows", sum(fault.count for fault in faults), 0)
        named = {(fault.tensor, fault.ranks) for fault in faults}
        others = [fault for fault in stored.faults if (fault.tensor, fault.ranks) not in named]
        stored = replace(stored, faults=faults + others)
    return stored


def _check_floats(
    golden: Golden, weights: PairedWeights, reference: "ReferenceRows | None", findings: Findings
) -> StoredFindings:
    pairings, precision, rounding = weights.pairings, weights.precision, weights.rounding
    compared = compare_weights(golden, pairings, weights.dtype, precision, rounding)
    faults, stochastic = compared.faults, [] if weights.has_lora else compared.stochastic
    if stochastic and reference:
        distant = distant_values(golden, stochastic, reference, precision, bool(rounding))
        faults = sorted(faults + distant, key=lambda fault: fault.layer or 0) if distant else faults
    elif stochastic and not faults:
        findings.notes.append(
            "Its weights were not rounded to the nearest value, so against a golden file a fault "
            "as small as that rounding would pass. With --model-dir, every value is compared."
        )
    elif (
        golden.has_adapter
        and not (rounding or weights.has_lora or faults)
        and not compared.is_nearest
    ):
        findings.notes.append(
            "Its weights were rounded more than once, as in a 16-bit merge, so the bounds are "
            "wider, and a change as small as that rounding would pass."
        )
    findings.at_most("wrong_weight_rows", sum(fault.count for fault in faults), 0)
    entries = [pairing.reference.entry for pairing in pairings if pairing.reference]
    is_folded = any(entry.origin == "folded" and entry.kind == "linear" for entry in entries)
    unfolded = weights.must_fold and golden.facts.fold == "epsilon" and not is_folded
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
        is_nearest=compared.is_nearest and not faults and not weights.has_lora,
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
        findings.skip(_IN_WEIGHTS, because=UNREADABLE if bounds.on_gpu else unread)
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
