"""What every subject offers to the one comparison."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from llmconv.files.folders import Folder
from llmconv.store.manifest import Manifest
from llmconv.trtllm.config import CheckpointConfig
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.golden.trace import Recorder, Trace
from llmconv.weights.source import Array


@dataclass(frozen=True)
class SubjectOutput:
    trace: Trace
    ran_on: str
    lengths: list[int]  # of the prompts that ran
    tokens: dict[int, list[int]] | None = None  # by prompt, where the subject chose its own
    probed: list[Array] | None = None  # the subject's values for each of the golden's probes
    notes: tuple[str, ...] = ()


class Subject(ABC):
    kind: str  # merged, checkpoint or engine
    folder: Folder
    manifest: Manifest | None
    dtype: str  # in which it is stored, and in which a GPU would run it
    precision: str  # of its weights, which an earlier step may have rounded further
    on_gpu = False  # in TensorRT-LLM, where it chooses its own tokens and hides its states
    config: CheckpointConfig | None = None
    windows: list[int] | None = None
    ignored_tensors: tuple[str, ...] = ()

    @abstractmethod
    def check_fits(self, facts: ModelFacts) -> None:
        """Refuse a reference that is another model altogether."""

    @abstractmethod
    def run(self, golden: Golden) -> SubjectOutput: ...

    def check_machine(self) -> None:  # noqa: B027
        """Only the subjects that need TensorRT-LLM have anything to check."""

    def limits(self, facts: ModelFacts) -> LengthLimits:
        return LengthLimits(facts.positions, facts.positions)


def recorder_for(golden: Golden) -> Recorder:
    return Recorder(golden.rows, golden.facts.vocab_size, golden.facts.layers, golden.columns)
