"""A rank's stored tensors, and the linear layers and embeddings that use them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmconv.trtllm.graph import Graph
from llmconv.validate.executor.lora import WithTerms
from llmconv.validate.stored.decoded import Decoded
from llmconv.weights.source import TensorSource
from llmconv.weights.torch_io import read_tensor, row_blocks


@dataclass(frozen=True)
class Module:
    """The tensors under one name, such as transformer.layers.0.mlp, on each rank of a stage."""

    ranks: Sequence[TensorSource]
    path: str

    def __truediv__(self, child: str) -> "Module":
        return Module(self.ranks, f"{self.path}.{child}")

    def rounded(self, rank: int, x: Tensor) -> Tensor:
        """Apply any quantization to a linear's input, or to attention's keys and values."""
        source = self.ranks[rank]
        source = source.inner if isinstance(source, WithTerms) else source
        return source.rounded(self.path, x) if isinstance(source, Decoded) else x

    def copies(self, kind: str) -> Tensor:
        """Return a vector that every rank holds whole, as [copies, width]."""
        name = f"{self.path}.{kind}"
        return distinct([read_tensor(rank, name).float() for rank in self.ranks])


def distinct(copies: list[Tensor]) -> Tensor:
    """Stack the ranks' copies, or only the first if all are equal."""
    return copies[0][None] if all(map(copies[0].equal, copies)) else torch.stack(copies)


def linear(module: Module, rank: int, x: Tensor, bias: bool = False, expert: int = 0) -> Tensor:
    """x @ weight.T + bias, with one rank's weight, which is read a block of rows at a time.

    `expert` picks the matrix, if the weight is a stack of them.
    """
    source, name = module.ranks[rank], f"{module.path}.weight"
    shape, x = source.tensors[name].shape[-2:], module.rounded(rank, x)
    out, own = torch.empty(len(x), shape[0]), range(expert * shape[0], (expert + 1) * shape[0])
    for rows in row_blocks(shape):
        block = slice(rows.start, rows.stop)
        out[:, block] = x @ read_tensor(source, name, own[block]).float().T
    return out.add_(read_tensor(source, f"{module.path}.bias")) if bias else out


def column_parallel(module: Module, x: Tensor, bias: bool) -> list[Tensor]:
    """Each rank computes some of the outputs, from its copy of the hidden state."""
    return [linear(module, rank, x[rank % len(x)], bias) for rank in range(len(module.ranks))]


def row_parallel(module: Module, inputs: list[Tensor], bias: bool, graph: Graph) -> Tensor:
    """Each rank takes some of the inputs, and an all-reduce sums their outputs."""
    before_sum = bias and graph.bias_on_every_rank
    total = linear(module, 0, inputs[0], before_sum)
    for rank in range(1, len(inputs)):
        total += linear(module, rank, inputs[rank], before_sum)
    if not bias or before_sum:
        return total[None]
    biases = module.copies("bias")[:, None]
    return total + (biases[:1] if graph.first_rank_bias else biases)


def embed(module: Module, ids: Tensor, split: int | None) -> Tensor:
    """Look up rows. A table that is split by rows gives zeros for the other ranks' ids."""
    name, by_rows = f"{module.path}.weight", split == 0
    parts = []
    for rank, source in enumerate(module.ranks):
        info = source.tensors[name]
        parts.append(part := torch.zeros(len(ids), info.columns))
        first_id = rank * info.rows if by_rows else 0
        for token, row in enumerate((ids - first_id).tolist()):
            if 0 <= row < info.rows:
                part[token] = read_tensor(source, name, range(row, row + 1))
    if split is None:
        return distinct(parts)
    return (torch.stack(parts).sum(0) if by_rows else torch.cat(parts, dim=-1))[None]
