"""The rules from which each family's conversion table is built.

A rule describes one module of the checkpoint. It names the Hugging Face tensors that the module
is made from, and says which of their rows and columns each tensor-parallel rank gets.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from llmconv.convert.heads import HeadLayout
from llmconv.options import Layout


@dataclass(frozen=True)
class Operand:
    """A Hugging Face tensor, and what is done to it before it is split: (W.T / divisor) @ times."""

    name: str
    transposed: bool = False
    divisor: float = 1
    times: "Operand | None" = None
    # These two start from the model's own values, not from values rounded to the output dtype.
    plus_one: bool = False
    in_float32: bool = False

    @property
    def key(self) -> str:
        return self.name if self == Operand(self.name) else repr(self)


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    vocabulary: int
    positions: int
    layers: int
    heads: HeadLayout
    experts: int = 0  # in a mixture of experts, `intermediate` is the width of one expert
    shared_expert: int = 0  # the width of the expert that every token uses


@dataclass(frozen=True)
class ShardContext:
    """The layer and the tensor-parallel rank that a rule is applied for."""

    sizes: Sizes
    prefix: str = ""  # of the layer's Hugging Face names, such as "model.layers.3."
    layer: int = 0
    layout: Layout = field(default_factory=Layout)
    tp_rank: int = 0

    def slice_of(self, total: int) -> range:
        """Return this rank's ceil(total / ranks) indices. The last rank's may run past `total`."""
        count = -(-total // self.layout.tp_size)
        return range(self.tp_rank * count, (self.tp_rank + 1) * count)


Rows = tuple[Operand, range]


@dataclass(frozen=True)
class Shard:
    """One rank's tensor: ranges of source rows, stacked, then padded with zeros to `shape`."""

    shape: tuple[int, ...]
    rows: tuple[Rows, ...] = ()
    columns: range | None = None  # None for whole rows

    @property
    def in_float32(self) -> bool:
        return any(operand.in_float32 for operand, _ in self.rows)


class Rule(ABC):
    @abstractmethod
    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name of each source tensor, with the shape that the config implies."""

    @abstractmethod
    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        """Yield this rank's "weight", and its "bias" if there is one."""


@dataclass(frozen=True)
class Norm(Rule):
    """An RMS norm or layer norm over the hidden state. Every rank gets all of it."""

    module: str
    bias: bool = False
    plus_one: bool = field(default=False, kw_only=True)  # Gemma multiplies by 1 + weight

    def width(self, sizes: Sizes) -> int:
        return sizes.hidden

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        for kind in ("weight", "bias") if self.bias else ("weight",):
            yield f"{context.prefix}{self.module}.{kind}", (self.width(context.sizes),)

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        for name, shape in self.source_shapes(context):
            operand = Operand(name, plus_one=self.plus_one)
            yield name.rpartition(".")[2], Shard(shape, ((operand, range(shape[0])),))


class RMSNorm(Norm):
    pass


@dataclass(frozen=True)
class LayerNorm(Norm):
    bias: bool = True


class HeadNorm(Norm):
    def width(self, sizes: Sizes) -> int:
        return sizes.heads.head_size


@dataclass(frozen=True)
class Linear(Rule):
    """A linear layer, with a weight of [outputs, inputs] and an optional bias of [outputs]."""

    module: str
    bias: bool = False
    zero_bias: bool = field(default=False, kw_only=True)  # write zeros where HF has no bias
    conv1d: bool = field(default=False, kw_only=True)  # stored as [in, out]
    split_axis: ClassVar[int] = 0  # the axis along which the weight is split among the ranks

    @abstractmethod
    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        """Return the name, outputs and inputs of each Hugging Face module in this linear."""

    @abstractmethod
    def shard(self, context: ShardContext, kind: str) -> Shard: ...

    def module_names(self, sizes: Sizes) -> list[str]:
        return [name for name, _, _ in self.modules(sizes)]

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module, outputs, inputs in self.modules(context.sizes):
            name = context.prefix + module
            yield f"{name}.weight", (inputs, outputs) if self.conv1d else (outputs, inputs)
            if self.bias:
                yield f"{name}.bias", (outputs,)

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        weight = self.shard(context, "weight")
        yield "weight", weight
        if self.bias:
            yield "bias", self.shard(context, "bias")
        elif self.zero_bias:
            yield "bias", Shard(weight.shape[:1])

    def operand(
        self, context: ShardContext, kind: str, module: str = "", divisor: float = 1
    ) -> Operand:
        name = f"{context.prefix}{module or self.module}.{kind}"
        return Operand(name, self.conv1d and kind == "weight", divisor)


def stacked(rows: Iterable[Rows], context: ShardContext, kind: str) -> Shard:
    """Stack row ranges into [rows, hidden], or [rows] for a bias. Adjacent ranges are joined."""
    runs: list[Rows] = []
    for operand, run in rows:
        if runs and runs[-1][0] == operand and runs[-1][1].stop == run.start:
            run = range(runs.pop()[1].start, run.stop)
        runs.append((operand, run))
    count = sum(len(run) for _, run in runs)
    return Shard((count, context.sizes.hidden) if kind == "weight" else (count,), tuple(runs))


class ColumnParallel(Linear):
    """[intermediate, hidden], split by output: each rank gets intermediate / ranks rows."""

    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, sizes.intermediate, sizes.hidden)]

    def shard(self, context: ShardContext, kind: str) -> Shard:
        share = context.slice_of(context.sizes.intermediate)
        return stacked([(self.operand(context, kind), share)], context, kind)


class FusedGateUp(Linear):
    """HF stores [gate; up]. Each rank gets [its slice of up; its slice of gate]."""

    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, 2 * sizes.intermediate, sizes.hidden)]

    def shard(self, context: ShardContext, kind: str) -> Shard:
        width, operand = context.sizes.intermediate, self.operand(context, kind)
        gate = context.slice_of(width)
        up = range(width + gate.start, width + gate.stop)
        return stacked([(operand, up), (operand, gate)], context, kind)


@dataclass(frozen=True)
class _RowParallel(Linear):
    """[hidden, inputs], split by input: each rank gets inputs / ranks columns, and the bias."""

    # Parallel blocks add the bias before the ranks are summed, so only one rank may hold it.
    bias_once: bool = field(default=False, kw_only=True)
    split_axis = 1

    def shard(self, context: ShardContext, kind: str) -> Shard:
        ((_, outputs, inputs),) = self.modules(context.sizes)
        rows = ((self.operand(context, kind), range(outputs)),)
        if kind == "bias":
            return Shard((outputs,), () if self.bias_once and context.tp_rank else rows)
        share = context.slice_of(inputs)
        return Shard((outputs, len(share)), rows, share if len(share) < inputs else None)


class AttentionOutput(_RowParallel):
    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, sizes.hidden, sizes.heads.query_rows)]


class MLPOutput(_RowParallel):
    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, sizes.hidden, sizes.intermediate)]


@dataclass(frozen=True)
class Projection:
    """OPT-350m's matrix between its narrow embedding or head and the hidden state.

    The converter multiplies it into that embedding or head.
    """

    module: str
    width: int


@dataclass(frozen=True)
class Embedding(Rule):
    module: str
    projection: Projection | None = None

    def rows(self, sizes: Sizes) -> range:
        return range(sizes.vocabulary)

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        width = self.projection.width if self.projection else context.sizes.hidden
        yield f"{self.module}.weight", (self.rows(context.sizes).stop, width)
        if self.projection:
            yield f"{self.projection.module}.weight", (context.sizes.hidden, width)

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        times = Operand(f"{self.projection.module}.weight", True) if self.projection else None
        operand = Operand(f"{self.module}.weight", times=times)
        rows, hidden, layout = self.rows(context.sizes), context.sizes.hidden, context.layout
        if not layout.use_parallel_embedding or layout.tp_size == 1:
            yield "weight", Shard((len(rows), hidden), ((operand, rows),))
        elif layout.embedding_sharding_dim == 0:
            share = context.slice_of(len(rows))
            yield (
                "weight",
                Shard((len(share), hidden), ((operand, rows[share.start : share.stop]),)),
            )
        else:
            share = context.slice_of(hidden)
            yield "weight", Shard((len(rows), len(share)), ((operand, rows),), share)


@dataclass(frozen=True)
class PositionEmbedding(Embedding):
    unused_rows: int = 0

    def rows(self, sizes: Sizes) -> range:
        return range(self.unused_rows, self.unused_rows + sizes.positions)


@dataclass(frozen=True)
class Head(Rule):
    """The LM head, split by vocabulary. Zero rows pad the vocabulary to a multiple of TP."""

    module: str = "lm_head"
    bias: bool = False
    projection: Projection | None = None

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        width = self.projection.width if self.projection else context.sizes.hidden
        yield f"{self.module}.weight", (context.sizes.vocabulary, width)
        if self.bias:
            yield f"{self.module}.bias", (context.sizes.vocabulary,)
        if self.projection:
            yield f"{self.projection.module}.weight", (width, context.sizes.hidden)

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        share = context.slice_of(context.sizes.vocabulary)
        rows = range(context.sizes.vocabulary)[share.start : share.stop]
        times = Operand(f"{self.projection.module}.weight") if self.projection else None
        weight = Operand(f"{self.module}.weight", times=times)
        yield "weight", Shard((len(share), context.sizes.hidden), ((weight, rows),))
        if self.bias:
            yield "bias", Shard((len(share),), ((Operand(f"{self.module}.bias"), rows),))
