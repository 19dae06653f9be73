"""What every subject offers to the one comparison."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmconv.files.folders import Folder
from llmconv.store.manifest import Manifest
from llmconv.trtllm.config import CheckpointConfig, Quantization
from llmconv.trtllm.lora import LoadedAdapter
from llmconv.validate.executor.decoded import Decoded
from llmconv.validate.golden.facts import ModelFacts, RotaryTable
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.golden.trace import Recorder, Trace
from llmconv.validate.subjects.stored_rows import Pairing
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorSource


@dataclass(frozen=True)
class SubjectOutput:
    trace: Trace
    ran_on: str
    lengths: list[int]  # of the prompts that ran
    tokens: dict[int, list[int]] | None = None  # by prompt, where the subject chose its own
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What decides a subject's arithmetic at positions that no prompt may reach."""

    positions: int
    windows: list[int] | None  # repeated over the layers
    rotary_tables: list[tuple[RotaryTable, RotaryTable]] | None  # by layer; None if unknown
    rotary_names: tuple[str | None, float | None, str | None]  # style, base and scaling
    longrope_length: int | None
    norm_epsilons: list[float]
    head_norm_epsilon: float | None = None  # None in a checkpoint, where it is folded
    architecture: str | None = None  # these two are a merged folder's; see ModelFacts
    unmasked_window: int | None = None
    caps: dict[str, float | None] = field(default_factory=dict)  # those that it can have
    contradictions: tuple[str, ...] = ()  # between its own settings and stored tables


class Subject(ABC):
    kind: str  # merged, checkpoint or engine
    folder: Folder
    manifest: Manifest | None
    dtype: str  # in which it is stored, and in which a GPU would run it
    on_gpu = False  # in TensorRT-LLM, where it chooses its own tokens and hides its states
    config: CheckpointConfig | None = None
    ignored_tensors: tuple[str, ...] = ()
    quantization: Quantization | None = None
    decoded: Sequence[Decoded] = ()  # by rank, if it is quantized and its weights can be read
    lora: LoadedAdapter | None = None  # the adapter that is applied at run time
    simulated_by: "Subject | None" = None  # for a quantized subject on a GPU: itself, on the CPU

    @abstractmethod
    def check_fits(self, facts: ModelFacts) -> None:
        """Refuse a reference that is another model altogether."""

    @abstractmethod
    def precision(self, facts: ModelFacts, has_adapter: bool) -> str:
        """The dtype to which its weights were rounded, perhaps by an earlier step."""

    @abstractmethod
    def settings(self) -> Settings | None:
        """None for a TensorRT-LLM class that llmconv does not know."""

    @abstractmethod
    def run(self, golden: Golden, precision: str) -> SubjectOutput: ...

    def run_with(
        self, golden: Golden, precision: str, ranks: Sequence[TensorSource], label: str
    ) -> SubjectOutput:
        """Run on the CPU with other tensors. Those that are `Decoded` round activations too."""
        raise NotImplementedError

    def paired_rows(self, golden: Golden) -> list[Pairing] | None:
        """Every stored row with its reference row. None if the weights cannot be read."""
        return None

    def probed_rows(self, golden: Golden) -> list[Array] | None:
        """The subject's values for each probe in a golden file of format 1."""
        return None

    def check_machine(self) -> None:  # noqa: B027
        """Only the subjects that need TensorRT-LLM have anything to check."""

    def limits(self, facts: ModelFacts) -> LengthLimits:
        return LengthLimits(facts.positions, facts.positions)


def recorder_for(golden: Golden) -> Recorder:
    facts = golden.facts
    return Recorder(golden.rows, facts.vocab_size, facts.layers, golden.top, golden.columns)
