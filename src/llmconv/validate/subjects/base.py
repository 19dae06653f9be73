"""The interface between a subject and the comparison. This module must not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from llmconv.files.folders import Folder
from llmconv.options import ValidateOptions
from llmconv.results import LayerError, WeightFault
from llmconv.schemes import Scheme
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.golden.trace import Trace
from llmconv.validate.judge.bounds import Bounds
from llmconv.validate.judge.findings import DESCRIPTIONS, Findings
from llmconv.weights.dtypes import Array

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows


@dataclass(frozen=True)
class Comparison:
    """What a subject is compared with."""

    golden: Golden
    options: ValidateOptions
    reference: str  # its name in the result
    # A live reference's weights. They are read only where a sketch is too coarse.
    weights: "ReferenceRows | None" = None


@dataclass(frozen=True, kw_only=True)
class Observation:
    """What checking a subject's model showed. Rows are the golden file's scored positions."""

    ran_on: str
    url: str | None = None
    precision: str
    bounds: Bounds  # the bounds that were applied
    covered: Array  # by row: whether it was tested
    decoded: Array  # by row: whether it was computed through the KV cache
    logit_errors: Mapping[int, float]  # by row, where the subject gave logits
    choices: Mapping[int, tuple[int, str]]  # by row: the subject's token and text, where it differs
    answers: Mapping[int, str]  # by prompt
    trace: Trace | None = None  # its logits, with all of its quantization
    layers: Sequence[LayerError] = ()
    first_divergence: LayerError | None = None
    weight_faults: Sequence[WeightFault] = ()
    values_checked: int = 0


class Subject(ABC):
    """The thing being validated, which should compute the same model as the reference."""

    kind: ClassVar[str]  # its name in a result: merged, checkpoint, engine or server
    descriptions: ClassVar[Mapping[str, str]] = DESCRIPTIONS  # what each check's value is
    scheme = Scheme()  # as its own files state it

    @property
    @abstractmethod
    def noun(self) -> str:
        """The subject's name in a summary, such as "quantized checkpoint"."""

    @property
    def folders(self) -> list[Folder]:
        """The folders that the verdict rests on. None may change during the comparison."""
        return []

    @abstractmethod
    def needs(self, facts: ModelFacts, has_adapter: bool) -> tuple[LengthLimits, Coverage]:
        """Return what must be recorded of the reference. Raises if the two cannot be compared."""

    @abstractmethod
    def check_model(self, comparison: Comparison, findings: Findings) -> Observation:
        """Check what the subject computes, and explain any failure."""

    @abstractmethod
    def check_tokenizer(self, comparison: Comparison, findings: Findings) -> None:
        """Check what surrounds the model: the tokenizer, the chat template and the stop ids."""

    def place(self, observed: Observation) -> str:
        """Return where the subject was checked, such as "on the CPU"."""
        return f"on {observed.ran_on}"

    @abstractmethod
    def caveat(self, observed: Observation, findings: Findings) -> str:
        """Return the end of a "verified" summary, which says what the verdict does not cover."""

    @abstractmethod
    def next_command(self, golden: Golden) -> str | None:
        """Return the command to run once the subject is verified."""

    def close(self) -> None:  # noqa: B027
        """Release any open connection."""
