"""A subject whose weights can be read, and that runs in float32: a merged folder or checkpoint."""

import math
from abc import abstractmethod
from collections.abc import Sequence

from llmconv.errors import InputError
from llmconv.options import ValidateOptions
from llmconv.results import LayerError
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import HALF_DTYPES, OLDER_GOLDEN, Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.golden.trace import SubjectOutput
from llmconv.validate.judge import adapter, checks, contents, origin, quantization
from llmconv.validate.judge.bounds import Bounds, cpu_bounds
from llmconv.validate.judge.contents import PairedWeights, StoredFindings
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.settings import check_same_arithmetic
from llmconv.validate.judge.source import open_sketches
from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.rows import Pairing
from llmconv.validate.stored.stand_ins import Dequantized, Dithered, Restored
from llmconv.validate.subjects.base import Comparison, Observation
from llmconv.validate.subjects.folder import FolderSubject, Runs, require_sketches
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorSource

_LARGE_MODEL = 5e8  # parameters; a smaller one runs all the built-in prompts in seconds


class Readable(FolderSubject):
    decoded: Sequence[Decoded] = ()  # by rank, if it is quantized

    @abstractmethod
    def paired_rows(self, golden: Golden) -> list[Pairing]:
        """Return every stored row, paired with the reference's row that it stands for."""

    @abstractmethod
    def probed_rows(self, golden: Golden) -> list[Array]:
        """Return the subject's values for each of the golden file's probes."""

    @abstractmethod
    def run(self, golden: Golden, precision: str) -> SubjectOutput:
        """Run the prompts with its stored tensors, which must be floats."""

    @abstractmethod
    def run_with(
        self, golden: Golden, precision: str, ranks: Sequence[TensorSource], label: str
    ) -> SubjectOutput:
        """Run the prompts with other tensors. Those that are `Decoded` round activations too."""

    @property
    def holds_codes(self) -> bool:
        return any(rank.holds_codes(name) for rank in self.decoded for name in rank.matrices)

    def noise_dtypes(self, facts: ModelFacts) -> tuple[str, ...]:
        # The run is in float32, but the model may be unstable in a dtype it was not published in.
        return (self.dtype,) if self.dtype in set(HALF_DTYPES) - {facts.dtype} else ()

    def needs(self, facts: ModelFacts, has_adapter: bool) -> tuple[LengthLimits, Coverage]:
        limits, coverage = super().needs(facts, has_adapter)
        # Measuring the cost of quantization needs all the prompts, and a run of the bare base.
        brief = facts.parameters > _LARGE_MODEL and not self.scheme
        return limits, coverage.model_copy(update={"brief": brief})

    def check_weights(
        self, comparison: Comparison, precision: str, findings: Findings
    ) -> StoredFindings:
        golden, live = comparison.golden, comparison.weights
        origin.warn_of_other_origin(golden, self.manifest, self.folder.label)
        if self.holds_codes:
            require_sketches(golden, "quantized weights")
            if self.lora and not live:
                raise InputError(
                    "a golden file cannot tell an unmerged adapter from quantization noise",
                    fix="pass --model-dir and --adapter-dir instead of --golden",
                )
        if not findings.supports("wrong_weight_rows"):
            samples = adapter.probed_samples(golden, self.probed_rows(golden), precision)
            return StoredFindings(shares=adapter.shares_in_weights(samples))
        weights = PairedWeights(
            self.paired_rows(golden),
            self.dtype,
            precision,
            rounding=origin.own_rounding(golden, self.manifest, precision),
            has_lora=self.lora is not None,
            must_fold=self.is_trtllm_graph,
            sketches=open_sketches(self.folder, self.manifest),
            same_base=origin.has_same_base(golden, self.manifest),
        )
        stored = contents.check_weights(golden, weights, live, findings)
        findings.notes += [note for rank in self.decoded[:1] for note in rank.notes]
        if stored.blind_spot and not self.is_trtllm_graph:
            contents.refuse_rescaled(golden, stored.faults, self.folder.label)
        if stored.blind_spot or (stored.slack and not self.holds_codes):
            origin.doubt_other_origin(golden, self.manifest, findings)
        if stored.blind_spot:
            percent = math.ceil(100 * stored.blind_spot)
            findings.limits.append(f"weights that differ by less than {percent}% could pass too")
        return stored

    def runs(
        self, comparison: Comparison, precision: str, stored: StoredFindings, findings: Findings
    ) -> Runs:
        """Run the subject. A quantized one runs twice: once for its cost, once for the checks."""
        golden, ranks, live = comparison.golden, self.decoded, comparison.weights
        bounds = cpu_bounds(golden, self.dtype, precision, stored.slack)
        if not ranks:
            output = self.run(golden, precision)
            return Runs(bounds, output, output)
        own = self.run_with(golden, precision, ranks, "simulating quantization")
        wrong_scales = quantization.check_static_scales(ranks, findings)
        if not self.holds_codes:
            judged = self.run(golden, precision)
        elif live:
            restored = [Restored(rank, stored.pairings, live, precision) for rank in ranks]
            judged = self.run_with(golden, precision, restored, "running with float weights")
        else:  # a golden file has no float weights, so the bounds must allow for the rounding
            noisy = self.run_with(
                golden, precision, [*map(Dithered, ranks)], "measuring quantization noise"
            )
            judged = own
            self._check_arithmetic(bounds, stored, findings)
            bounds = quantization.with_quantization_noise(bounds, own.trace, noisy.trace)
        is_restored = self.holds_codes and live is not None
        return Runs(bounds, judged, own, True, is_restored, wrong_scales)

    def _check_arithmetic(self, bounds: Bounds, stored: StoredFindings, findings: Findings) -> None:
        """Check the settings whose effect could hide in the quantization noise."""
        from llmconv.validate.reference.on_subject import run_on_subjects_weights

        golden, files = bounds.golden.first_prompt(), bounds.golden.description.files
        if files is None:
            findings.skip("settings_logit_error", because=OLDER_GOLDEN)
            findings.limits.append("a wrong activation or scale could pass with this golden file")
        elif stored.faults or stored.is_unfolded:
            findings.skip("settings_logit_error", because="the weights are not the reference's")
        else:
            floats = [*map(Dequantized, self.decoded)]
            found = self.run_with(golden, "float32", floats, "checking its settings").trace
            expected = run_on_subjects_weights(golden, files.config, stored.pairings)
            check_same_arithmetic(bounds, expected, found, self.make_again, findings)

    def check_run(
        self, runs: Runs, options: ValidateOptions, findings: Findings
    ) -> list[LayerError]:
        return checks.check_hidden(runs.bounds, runs.judged.trace, options, findings)

    def caveat(self, observed: Observation, findings: Findings) -> str:
        return "; no engine was run"
