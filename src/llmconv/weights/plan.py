"""Output files, described as spans of source tensors."""

from dataclasses import dataclass
from functools import cached_property

from llmconv.weights.dtypes import Array
from llmconv.weights.header import Header, encode_header
from llmconv.weights.source import TensorInfo, TensorSource


@dataclass(frozen=True)
class Span:
    """Consecutive rows of a source tensor."""

    tensor: str
    rows: range
    columns: range | None = None  # None for whole rows


@dataclass(frozen=True)
class OutputTensor:
    """A tensor made of its spans, stacked by rows. Other rows are zero until filled in."""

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


@dataclass(frozen=True)
class ComputedTensor:
    """The values of an output tensor that has no spans, such as a quantized matrix."""

    file: int  # an index into the output's files
    name: str
    values: Array
    first_row: int = 0  # for a part of the tensor


def read_spans(tensor: OutputTensor, source: TensorSource, rows: range | None = None) -> Array:
    """Return these rows of an output tensor (by default all), as the writer would write them."""
    import numpy as np

    from llmconv.weights.floats import storage_type

    rows = range(tensor.info.rows) if rows is None else rows
    values = np.zeros((len(rows), tensor.info.columns), storage_type(tensor.info.dtype))
    first = 0  # the output row at which the span starts
    for span in tensor.spans:
        wanted = span.rows[max(0, rows.start - first) : max(0, rows.stop - first)]
        columns = slice(span.columns.start, span.columns.stop) if span.columns else slice(None)
        # Read whole blocks, as the writer does: the block size can affect a merge's last bits.
        for block in source.tensors[span.tensor].blocks(wanted) if wanted else ():
            start, stop = max(block.start, wanted.start), min(block.stop, wanted.stop)
            kept = source.read(span.tensor, block)[start - block.start : stop - block.start]
            at = first + start - span.rows.start - rows.start
            values[at : at + len(kept)] = kept[:, columns]
        first += len(span.rows)
    return values
