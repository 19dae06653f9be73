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
from llmconv.validate.judge.source import SourceComparison, compare_source
from llmconv.validate.judge.weights import compare_weights
from llmconv.validate.stored.headers import RESCALES, unreadable
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorSource

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows

_IN_WEIGHTS, _IN_LOGITS = "adapter_missing_in_weights", "adapter_missing_in_logits"
_ROWS_TO_DOUBT_ZEROS = 32
UNREADABLE = "an engine's weights cannot be read; validate its checkpoint"


@dataclass(frozen=True)
class StoredFindings:
    """What reading the weights showed. The defaults are for weights that were not compared."""

    faults: list[WeightFault] = field(default_factory=list)
    values: int = 0
    slack: float | None = None
    shares: list[AdapterShare] = field(default_factory=list)
    pairings: Sequence[Pairing] = ()
    hides_adapter: bool = False  # rounding noise hides the adapter's change to the weights
    is_nearest: bool = False  # the weights are the reference's, rounded to the nearest
    is_unfolded: bool = False  # Q and K lack the factor that makes up for a fixed QK-norm epsilon
    # The relative change of the quantized weights that could go unnoticed, if nothing records
    # what they were made from.
    blind_spot: float | None = None


@dataclass(frozen=True)
class PairedWeights:
    """A subject's weights, paired with the reference's."""

    pairings: Sequence[Pairing]
    dtype: str  # of most tensors
    precision: str  # the coarsest dtype that holds all values
    rounding: str | None  # nearest or stochastic, if llmconv rounded the reference's own inputs
    has_lora: bool  # an adapter's term is added at run time
    must_fold: bool  # it runs in TensorRT-LLM, whose QK-norm epsilon is fixed
    sketches: TensorSource | None  # llmconv's record of what it quantized
    same_base: bool  # the manifest names the reference's own base


def check_weights(
    golden: Golden, weights: PairedWeights, reference: "ReferenceRows | None", findings: Findings
) -> StoredFindings:
    """Compare the float weights, the quantized ones, and the terms of a run-time adapter."""
    stored = _check_floats(golden, weights, reference, findings)
    telling, precision = list(weights.pairings), weights.precision
    is_exact = stored.is_nearest or (weights.has_lora and reference is not None)
    if any(pairing.stored.coded_in for pairing in telling):
        stored, is_exact = _check_codes(golden, stored, reference, findings), False
        if weights.sketches:
            source = compare_source(
                golden, telling, weights.sketches, weights.dtype, precision, weights.same_base
            )
            stored = _with_source(golden, stored, source, findings)
            telling = [p for p in telling if not p.stored.coded_in] + source.pairings
            is_exact = source.precision == "float32"
        elif reference is None:
            _doubt_zero_columns(telling, findings)
    shares, hidden = adapter.share_of_each(golden, telling, precision)
    stored = replace(stored, shares=stored.shares + shares)
    if hidden and not is_exact:
        cause = f"The adapter {hidden[0]} is not proven to be present: rounding noise hides it."
        findings.doubts.append((cause, "make the subject with llmconv, from the base and adapters"))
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
            "The weights were not rounded to the nearest value, so a golden file cannot reveal a "
            "fault as small as that rounding. Use --model-dir to compare every value."
        )
    elif (
        golden.has_adapter
        and not (rounding or weights.has_lora or faults)
        and not compared.is_nearest
    ):
        findings.notes.append(
            "The weights were rounded more than once, as in a 16-bit merge. The bounds are "
            "therefore wider, and a fault as small as that rounding would pass."
        )
    findings.at_most("wrong_weight_rows", sum(fault.count for fault in faults), 0)
    entries = [pairing.reference.entry for pairing in pairings if pairing.reference]
    is_folded = any(entry.origin == "folded" and entry.kind == "linear" for entry in entries)
    unfolded = weights.must_fold and golden.facts.fold == "epsilon" and not is_folded
    floats = [pairing for pairing in pairings if not pairing.stored.coded_in]
    samples = adapter.sketched_samples(golden.unfolded_weights(), floats, precision)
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
    return replace(
        stored,
        faults=sorted(compared.faults + stored.faults, key=lambda fault: fault.layer or 0),
        shares=stored.shares + compared.shares,
        hides_adapter=compared.hides_adapter,
        is_nearest=False,
        blind_spot=compared.blind_spot,
    )


def _with_source(
    golden: Golden, stored: StoredFindings, source: SourceComparison, findings: Findings
) -> StoredFindings:
    """Add what the sketches of the float source show. They are free of quantization noise."""
    findings.at_most("wrong_source_rows", sum(fault.count for fault in source.faults), 0)
    named = {fault.tensor for fault in stored.faults}  # the first check says more about these
    others = [fault for fault in source.faults if fault.tensor not in named]
    plain = golden.unfolded_weights()
    samples = adapter.sketched_samples(plain, source.pairings, source.precision)
    shares = adapter.shares_in_weights(samples)
    return replace(
        stored,
        faults=stored.faults + others,
        shares=stored.shares + shares,
        hides_adapter=stored.hides_adapter and not shares,
        blind_spot=None,
    )


def refuse_rescaled(golden: Golden, faults: Sequence[WeightFault], label: str) -> None:
    """Refuse another tool's folder if it has the marks of AWQ or SmoothQuant.

    Those give each value of a norm its own factor, in every layer, and change nothing outside them.
    """
    entries = {tensor.entry.name: tensor.entry for tensor in golden.weights}
    norms = [
        fault
        for fault in faults
        if (entry := entries.get(fault.reference or "")) and entry.kind == "norm"
        if fault.kind == "differs" and fault.count > entry.rows / 2
    ]
    in_most_layers = len({fault.layer for fault in norms}) > golden.facts.layers / 2
    if in_most_layers and all(fault.layer is not None for fault in faults):
        form = f"norms that look rescaled by AWQ or SmoothQuant, such as {norms[0].tensor}"
        raise unreadable(label, form, f"{RESCALES}; or the folder is of a model with other norms")


def _doubt_zero_columns(pairings: Sequence[Pairing], findings: Findings) -> None:
    """A golden file has no numbers for columns, so it cannot say that one should be zero."""
    for stored in (pairing.stored for pairing in pairings if pairing.stored.coded_in):
        if stored.zero_columns and len(stored.norms) >= _ROWS_TO_DOUBT_ZEROS and stored.norms.any():
            cause = f"{stored.name} has a column of zeros, which a golden file cannot confirm."
            findings.doubts.append((cause, "validate with --model-dir instead of --golden"))
            return


def check_adapter(
    bounds: Bounds,
    precision: str,
    stored: StoredFindings,
    output: SubjectOutput | None,
    covered: Array,
    findings: Findings,
) -> list[AdapterShare]:
    """Check that the adapter's change is present in the weights and in the logits.

    Returns the shares found in the weights, or else the share in the logits. `output` is None if
    the subject ran with the reference's weights, since such a run proves nothing about the adapter.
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
        findings.skip(_IN_WEIGHTS, because="the adapter's change is within the rounding noise")
    else:
        unread = "the golden file has no samples of the adapter's change"
        if output is None:
            unread = "the run-time adapter's term was compared instead"
        findings.skip(_IN_WEIGHTS, because=UNREADABLE if bounds.on_gpu else unread)
    is_proven = bool(stored.shares or stored.values) and not stored.hides_adapter
    if output is None:
        findings.skip(_IN_LOGITS, because="quantized weights show the adapter more clearly")
    elif BASE not in golden.traces:
        findings.skip(_IN_LOGITS, because="for a large model, the weights are proof enough")
    elif overall := adapter.share_in_logits(bounds, output.trace, precision):
        findings.at_most(_IN_LOGITS, finite(overall.missing), overall.tolerance)
        return stored.shares or [overall]
    else:
        findings.skip(_IN_LOGITS, because="the adapter's effect on the logits is within the noise")
        is_proven = is_proven or tokens_show_adapter(bounds, covered & ~output.trace.present)
    if not is_proven and stored.hides_adapter:
        cause = "The adapter is not proven to be present: its change is within the rounding noise."
        fix = (
            "use a finer scheme or dtype, or pass --model-dir and --adapter-dir instead of --golden"
        )
        findings.doubts.append((cause, fix))
    elif not is_proven:
        cause = (
            "The adapter is not proven to be present: its effect on these prompts is within the "
            "noise."
        )
        fix = "pass --prompts that the adapter was trained for, or use a finer dtype"
        findings.doubts.append((cause, fix))
    return stored.shares
