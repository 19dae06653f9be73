"""The steps of checking a subject that lies in a folder, whether or not its weights can be read."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from llmconv.errors import InputError
from llmconv.files.folders import Folder
from llmconv.options import ValidateOptions
from llmconv.results import LayerError
from llmconv.store.manifest import Manifest, lost_files
from llmconv.text import listing
from llmconv.trtllm.lora import LoadedAdapter
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import EXACT, HALF_DTYPES, RECORD_AGAIN, Coverage, Golden
from llmconv.validate.golden.measures import Distance, distance
from llmconv.validate.golden.prompts import LengthLimits, untested
from llmconv.validate.golden.trace import SubjectOutput, shared_length, site_of
from llmconv.validate.judge import adapter, checks, diagnosis, lora, origin, quantization
from llmconv.validate.judge.bounds import Bounds, too_noisy
from llmconv.validate.judge.contents import StoredFindings, check_adapter
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.served_configs import check_other_readers
from llmconv.validate.judge.settings import Settings, check_settings, check_tanh_gelu
from llmconv.validate.judge.tokenizer import check_tokenizer, served_folders
from llmconv.validate.judge.triton_files import check_triton_files
from llmconv.validate.subjects.base import Comparison, Observation, Subject


@dataclass(frozen=True)
class Runs:
    """A subject's outputs. A quantized subject on the CPU has two runs, and any other has one."""

    bounds: Bounds
    judged: SubjectOutput  # the run that the bounds are for
    own: SubjectOutput  # the run with all of its quantization
    # a simulation measures the cost, so the bounds test only faithfulness
    is_simulated: bool = False
    is_restored: bool = False  # `judged` ran with the reference's weights, adapter included
    wrong_scales: Sequence[quantization.WrongScale] = ()


class FolderSubject(Subject):
    """A merged folder, a checkpoint or an engine. See Readable and Opaque for its two forms."""

    make_again: ClassVar[str]  # the fix for a mismatch
    is_trtllm_graph: ClassVar[bool] = False  # if so, TensorRT-LLM's known differences apply

    def __init__(
        self, folder: Folder, manifest: Manifest | None, dtype: str, lora: LoadedAdapter | None
    ) -> None:
        """`dtype` is that of the float tensors. `lora` is an adapter applied at run time."""
        self.folder, self.manifest, self.dtype, self.lora = folder, manifest, dtype, lora
        self._precision: str | None = None

    @abstractmethod
    def check_fits(self, facts: ModelFacts) -> None:
        """Refuse a reference that is another model altogether."""

    def check_machine(self) -> None:
        """Refuse a machine that cannot run the subject."""

    @abstractmethod
    def measure_precision(self, facts: ModelFacts, has_adapter: bool) -> str:
        """Return the dtype to which the weights were rounded, perhaps by an earlier step."""

    @abstractmethod
    def noise_dtypes(self, facts: ModelFacts) -> tuple[str, ...]:
        """Return the dtypes in which the reference must run, to show their noise."""

    @abstractmethod
    def settings(self) -> Settings | None:
        """Return the settings, or None for a TensorRT-LLM class that llmconv does not know."""

    @abstractmethod
    def check_weights(
        self, comparison: Comparison, precision: str, findings: Findings
    ) -> StoredFindings: ...

    @abstractmethod
    def runs(
        self, comparison: Comparison, precision: str, stored: StoredFindings, findings: Findings
    ) -> Runs: ...

    @abstractmethod
    def check_run(
        self, runs: Runs, options: ValidateOptions, findings: Findings
    ) -> list[LayerError]:
        """Check what the run shows besides logits, and return the hidden states' errors."""

    def limits(self, facts: ModelFacts) -> LengthLimits:
        return LengthLimits(facts.positions, facts.positions)

    def other_settings(self, golden: Golden) -> tuple[tuple[str, object, object], ...]:
        """Return the differences from the reference that `settings` has no field for."""
        return ()

    def causes_in_config(self, facts: ModelFacts) -> list[str]:
        """Return the mistakes in the config that affect every position."""
        return []

    @property
    def noun(self) -> str:
        name = "merged folder" if self.kind == "merged" else self.kind
        with_lora = f" with the adapter in {self.lora.folder.label}" if self.lora else ""
        return f"{'quantized ' if self.scheme else ''}{name}{with_lora}"

    @property
    def folders(self) -> list[Folder]:
        return [self.folder]

    def needs(self, facts: ModelFacts, has_adapter: bool) -> tuple[LengthLimits, Coverage]:
        if self._precision is None:
            self.check_fits(facts)
            self.check_machine()
            self._precision = self.measure_precision(facts, has_adapter)
        return self.limits(facts), Coverage(
            sketch_dtypes=("bfloat16",) if self.dtype == "bfloat16" else HALF_DTYPES,
            weight_dtypes=() if self._precision == "float32" else (self._precision,),
            run_dtypes=self.noise_dtypes(facts),
            serving=False,
        )

    def check_model(self, comparison: Comparison, findings: Findings) -> Observation:
        """Check the weights, the settings, the outputs and the adapter, in that order."""
        golden, options = comparison.golden, comparison.options
        precision = self._precision_against(golden)
        findings.doubts += golden.gaps.doubts
        stored = self.check_weights(comparison, precision, findings)
        if self.lora:
            lora.check_loader(self.lora, not stored.pairings, findings)
            check_triton_files(self.lora, f"{lora.EXPORT}, with --triton", findings)
        self._check_settings(golden, precision, findings)

        runs = self.runs(comparison, precision, stored, findings)
        bounds, output, compared = runs.bounds, runs.judged, runs.judged.trace.present
        findings.notes += [*output.notes, *untested(golden.facts, output.lengths)]
        apart = distance(bounds.expected, output.trace, golden.top)
        # With a simulation, these two options set the budget, and not what counts as faithful.
        limits = replace(options, max_kl=None, min_top1=None) if runs.is_simulated else options
        whole = distance(golden.traces[EXACT], runs.own.trace, golden.top)
        checks.check_logits(bounds, apart, whole, compared, limits, findings)
        layers = self.check_run(runs, limits, findings)

        choices, covered = checks.token_choices(golden, output)
        proof = None if runs.is_restored else output
        shares = check_adapter(bounds, precision, stored, proof, covered, findings)
        first = None
        if findings.failed:
            first, symptoms = _diagnose(runs, stored, layers, apart)
            if not stored.faults:  # wrong weights make later activations wrong too
                quantization.explain_scales(runs.wrong_scales, findings)
            self._explain(golden, stored, shares, symptoms, findings)
        noisy = too_noisy(golden, self.noise_dtypes(golden.facts), precision, options.max_kl)
        if noisy:
            findings.doubts.append(noisy)

        best = runs.own.trace.best
        differing = np.flatnonzero(compared & (best != bounds.expected.best))
        tokens = {int(row): int(best[row]) for row in differing} | choices
        return Observation(
            ran_on=output.ran_on,
            precision=self.dtype if bounds.on_gpu else precision,
            bounds=bounds,
            covered=covered,
            decoded=golden.rows.decoding,
            logit_errors={row: apart.logit_error[row] for row in np.flatnonzero(compared).tolist()},
            choices={row: (token, golden.text(token)) for row, token in tokens.items()},
            answers=_answers(golden, runs.own),
            trace=runs.own.trace,
            layers=layers,
            first_divergence=first,
            weight_faults=stored.faults,
            values_checked=stored.values,
        )

    def check_tokenizer(self, comparison: Comparison, findings: Findings) -> None:
        check_tokenizer(comparison.golden, self.folder, findings)
        # That check accepts a missing tokenizer, since other tools' folders often have none. So
        # also check that the files in the manifest still exist.
        if lost := lost_files(self.folder, self.manifest):
            findings.at_most("lost_files", len(lost), 0)
            findings.explain(
                [f"{self.folder.label} lacks {listing(lost, 5)}, which its manifest lists."],
                "copy the whole folder again, or write it again with --force",
            )

    def _precision_against(self, golden: Golden) -> str:
        precision = self._precision or self.measure_precision(golden.facts, golden.has_adapter)
        if self.lora is None:
            return precision
        if not golden.has_adapter:
            raise InputError(
                "--lora-dir needs a reference that has the same adapter",
                fix="pass the original adapter as --adapter-dir",
            )
        require_sketches(golden, "an unmerged adapter")
        return lora.precision_unmerged(golden, precision)

    def _check_settings(self, golden: Golden, precision: str, findings: Findings) -> None:
        longest = self.limits(golden.facts).max_total
        own = self.settings()
        own = own and replace(own, others=self.other_settings(golden))
        check_settings(golden, own, longest, self.make_again, findings)
        served = served_folders(self.folder)[0]
        check_other_readers(golden, served, self.manifest is not None, findings)
        if self.is_trtllm_graph:
            check_tanh_gelu(golden, self.dtype, findings)
        if not self.scheme and (kl := golden.kl_from_exact(golden.with_weights(precision))):
            findings.notes.append(
                f"Rounding the weights to {precision} moves the model by a KL of {kl:.1e}."
            )

    def _explain(
        self,
        golden: Golden,
        stored: StoredFindings,
        shares: list[adapter.AdapterShare],
        symptoms: list[str],
        findings: Findings,
    ) -> None:
        """Add the causes of a mismatch, the most specific first. `symptoms` come from outputs."""
        fix = self.make_again
        # A tensor that is scaled as a whole moves the adapter's share, but that is not the cause.
        scaled = {fault.reference for fault in stored.faults if fault.kind == "scaled"}
        lost = {share.tensor for share in shares if share.is_lost and share.is_of_tensor}
        in_adapter, adapter_fix = adapter.explain_loss(
            [] if scaled and lost <= scaled else shares, self.dtype if stored.is_nearest else None
        )
        if self.lora:
            lora.explain_hazards(self.lora, findings)
            adapter_fix = lora.EXPORT
            fix = fix if any(f.kind != "adapter term" for f in stored.faults) else lora.EXPORT
        findings.explain(in_adapter, adapter_fix)
        findings.explain(self.causes_in_config(golden.facts), fix)
        in_weights = diagnosis.causes_in_weights(stored.faults)
        findings.explain(in_weights, adapter_fix if in_adapter else fix)
        if stored.is_unfolded and not findings.causes:
            epsilon = golden.facts.head_norm_epsilon
            cause = f"TensorRT-LLM's QK norm has an epsilon of 1e-05, and the model's is {epsilon}."
            findings.explain([cause], f"{fix}, which scales Q and K to make up for it")
        findings.explain([] if in_adapter else symptoms, fix)
        if not findings.causes:
            known = "The weights are right, so a setting in the config must be wrong."
            unknown = "The outputs differ from the reference's."
            findings.explain([known if stored.values else unknown], fix)
        origin.explain_other_origin(golden, self.manifest, findings)


def require_sketches(golden: Golden, judged: str) -> None:
    """Refuse a golden file that has no sketches of the weights, where `judged` needs them."""
    if reason := golden.gaps.checks.get("wrong_weight_rows"):
        raise InputError(f"this golden file cannot judge {judged}", cause=reason, fix=RECORD_AGAIN)


def _diagnose(
    runs: Runs, stored: StoredFindings, layers: list[LayerError], apart: Distance
) -> tuple[LayerError | None, list[str]]:
    """Return where the subject first goes wrong, and the causes that its outputs suggest."""
    bounds, trace = runs.bounds, runs.judged.trace
    rows, compared = bounds.golden.rows, trace.present
    damaged = {(fault.layer, fault.part) for fault in stored.faults}
    damaged |= {(scale.layer, scale.part) for scale in runs.wrong_scales}
    lost = (share.tensor for share in stored.shares if share.is_lost and share.is_of_tensor)
    damaged |= set(map(diagnosis.site_of_tensor, lost))
    limit, errors = bounds.logit_error(), apart.logit_error
    first = diagnosis.first_divergence(layers, damaged, errors[compared].max(initial=0), limit)
    causes = diagnosis.causes_in_positions(rows, compared, compared & ~(errors <= limit))
    expected, found = bounds.expected.hidden, trace.hidden
    if expected is None or found is None:
        return first, causes
    if first and first.part != "head" and diagnosis.exceeds(first):
        site = 0 if first.layer is None else site_of(first.layer, first.part)
        causes += diagnosis.causes_in_states(rows, expected[site], found[site], first)
    return first, causes


def _answers(golden: Golden, output: SubjectOutput) -> dict[int, str]:
    """Return the answer to each prompt. On the CPU, it ends at the first differing token."""
    answers = {}
    for index, prompt in enumerate(golden.rows.prompts):
        first, theirs = golden.rows.row(index, len(prompt.ids) - 1), prompt.continuation
        ours = output.trace.best[first : first + len(theirs)].tolist()
        ours = ours[: shared_length(ours, theirs) + 1]
        if output.tokens is not None:
            ours = output.tokens.get(index, [])
        if ours:
            answers[index] = golden.text(*ours)
    return answers
