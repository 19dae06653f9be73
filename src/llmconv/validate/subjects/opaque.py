"""A subject that TensorRT-LLM runs on a GPU, where it shows only logits and its own tokens."""

from abc import abstractmethod

from llmconv.files.folders import Folder
from llmconv.options import ValidateOptions
from llmconv.results import LayerError
from llmconv.store.manifest import Manifest
from llmconv.trtllm.lora import LoadedAdapter
from llmconv.validate.comparison import compare
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.golden.trace import SubjectOutput
from llmconv.validate.judge import checks, quantization
from llmconv.validate.judge.bounds import gpu_bounds, gpu_dtype
from llmconv.validate.judge.contents import UNREADABLE, StoredFindings
from llmconv.validate.judge.findings import Findings
from llmconv.validate.subjects.base import Comparison, Observation
from llmconv.validate.subjects.folder import FolderSubject, Runs
from llmconv.validate.subjects.readable import Readable


class Opaque(FolderSubject):
    def __init__(
        self,
        folder: Folder,
        manifest: Manifest | None,
        dtype: str,
        lora: LoadedAdapter | None,
        twin: Readable | None,
    ) -> None:
        """`twin` is its weights on the CPU, to be checked too. If quantized, they set the cost."""
        super().__init__(folder, manifest, dtype, lora)
        self._twin = twin

    @abstractmethod
    def run(self, golden: Golden) -> SubjectOutput: ...

    @property
    def folders(self) -> list[Folder]:
        return [self.folder, *(self._twin.folders if self._twin else ())]

    def noise_dtypes(self, facts: ModelFacts) -> tuple[str, ...]:
        return (gpu_dtype(self.dtype),)

    def needs(self, facts: ModelFacts, has_adapter: bool) -> tuple[LengthLimits, Coverage]:
        limits, coverage = super().needs(facts, has_adapter)
        return limits, Coverage() if self.scheme or self._twin else coverage  # a twin may need any

    def check_weights(
        self, comparison: Comparison, precision: str, findings: Findings
    ) -> StoredFindings:
        if self._twin is None:  # otherwise the twin's weights are compared
            findings.skip("wrong_weight_rows", because=UNREADABLE)
        return StoredFindings()

    def runs(
        self, comparison: Comparison, precision: str, stored: StoredFindings, findings: Findings
    ) -> Runs:
        bounds, settings = gpu_bounds(comparison.golden, self.dtype, precision), self.settings()
        if self.is_trtllm_graph and settings is None:
            cause = (
                "The settings could not be compared, and short prompts may not show a wrong one."
            )
            findings.doubts.append((cause, "build the engine from a checkpoint that llmconv wrote"))
        if self._twin:
            on_cpu, simulated = compare(self._twin, comparison)
            assert simulated.trace is not None
            quantization.adopt(on_cpu, findings)
            if self.scheme:
                bounds = quantization.engine_bounds(bounds, simulated.trace)
        if self.is_trtllm_graph and comparison.golden.facts.experts_per_token:
            findings.limits.append(
                "an expert that the build got wrong could pass too"
                if self._twin
                else "without its checkpoint, a wrong expert could pass too"
            )
        output = self.run(comparison.golden)
        return Runs(bounds, output, output, is_simulated=bool(self.scheme and self._twin))

    def check_run(
        self, runs: Runs, options: ValidateOptions, findings: Findings
    ) -> list[LayerError]:
        findings.skip("hidden_error", because="TensorRT-LLM does not return hidden states")
        choices, covered = checks.token_choices(runs.bounds.golden, runs.judged)
        checks.check_tokens(runs.bounds, choices, covered, runs.judged.trace, options, findings)
        if self.scheme and not runs.is_simulated:
            quantization.keep_only_given_bounds(options, findings)
        return []

    def caveat(self, observed: Observation, findings: Findings) -> str:
        return "" if observed.logit_errors else ", by its greedy tokens only"
