"""Output files, described as spans of source tensors."""

from dataclasses import dataclass
from functools import cached_property

from llmconv.weights.header import Header, encode_header
from llmconv.weights.source import TensorInfo


@dataclass(frozen=True)
class Span:
    """Consecutive rows of a source tensor."""

    tensor: str
    rows: range
    columns: range | None = None  # None for whole rows


@dataclass(frozen=True)
class OutputTensor:
    """Its spans, one below the other. Rows that they leave over are zero."""

    info: TensorInfo
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class OutputFile:
    name: str
    tensors: dict[str, OutputTensor]

    @cached_property
    def encoded(self) -> tuple[bytes, Header]:
        return encode_header({name: tensor.info for name, tensor in self.tensors.items()})

    @property
    def nbytes(self) -> int:
        return len(self.encoded[0]) + sum(tensor.info.nbytes for tensor in self.tensors.values())
