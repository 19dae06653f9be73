"""The rules that a family is written in. Each knows the shapes it needs, and how it splits."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llmconv.convert.heads import HeadLayout
from llmconv.options import Layout


@dataclass(frozen=True)
class Operand:
    """A source tensor, perhaps changed before its rows are taken."""

    name: str
    transposed: bool = False
    divisor: int = 1
    times: "Operand | None" = None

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


@dataclass(frozen=True)
class Place:
    """Where a rule is applied: in which layer, for which rank."""

    sizes: Sizes
    prefix: str = ""
    layer: int = 0
    layout: Layout = field(default_factory=Layout)
    tp_rank: int = 0

    def share(self, total: int) -> range:
        """This rank's part of an axis. The last may reach past the end, into padding."""
        count = -(-total // self.layout.tp_size)
        return range(self.tp_rank * count, (self.tp_rank + 1) * count)


Rows = tuple[Operand, range]


@dataclass(frozen=True)
class Piece:
    """One output tensor: source rows, one run below the other, then zeros."""

    shape: tuple[int, ...]
    rows: tuple[Rows, ...] = ()
    columns: range | None = None


class Rule(ABC):
    @abstractmethod
    def needs(self, place: Place) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The source tensors, with the shapes that the config implies."""

    @abstractmethod
    def pieces(self, place: Place) -> Iterator[tuple[str, Piece]]:
        """One rank's "weight", and its "bias" if there is one."""


@dataclass(frozen=True)
class _Norm(Rule):
    module: str

    def kinds(self) -> tuple[str, ...]:
        return ("weight",)

    def width(self, sizes: Sizes) -> int:
        return sizes.hidden

    def needs(self, place: Place) -> Iterator[tuple[str, tuple[int, ...]]]:
        for kind in self.kinds():
            yield f"{place.prefix}{self.module}.{kind}", (self.width(place.sizes),)

    def pieces(self, place: Place) -> Iterator[tuple[str, Piece]]:
        for kind, (name, shape) in zip(self.kinds(), self.needs(place), strict=True):
            yield kind, Piece(shape, ((Operand(name), range(shape[0])),))


class RMSNorm(_Norm):
    pass


class HeadNorm(_Norm):
    def width(self, sizes: Sizes) -> int:
        return sizes.heads.head_size


class LayerNorm(_Norm):
    def kinds(self) -> tuple[str, ...]:
        return ("weight", "bias")


@dataclass(frozen=True)
class Linear(Rule):
    """A linear layer, fed by the module of that name or by those that `modules` lists."""

    module: str
    bias: bool = False
    zero_bias: bool = field(default=False, kw_only=True)  # TensorRT-LLM needs one; HF has none
    conv1d: bool = field(default=False, kw_only=True)  # stored as [in, out]

    @abstractmethod
    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        """Each source module, with its outputs and inputs."""

    @abstractmethod
    def piece(self, place: Place, kind: str) -> Piece: ...

    def needs(self, place: Place) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module, outputs, inputs in self.modules(place.sizes):
            name = place.prefix + module
            yield f"{name}.weight", (inputs, outputs) if self.conv1d else (outputs, inputs)
            if self.bias:
                yield f"{name}.bias", (outputs,)

    def pieces(self, place: Place) -> Iterator[tuple[str, Piece]]:
        weight = self.piece(place, "weight")
        yield "weight", weight
        if self.bias:
            yield "bias", self.piece(place, "bias")
        elif self.zero_bias:
            yield "bias", Piece(weight.shape[:1])

    def operand(self, place: Place, kind: str, module: str = "", divisor: int = 1) -> Operand:
        name = f"{place.prefix}{module or self.module}.{kind}"
        return Operand(name, self.conv1d and kind == "weight", divisor)


def stacked(rows: Iterable[Rows], place: Place, kind: str) -> Piece:
    """Whole rows of a layer that reads the hidden state, with adjoining runs joined."""
    runs: list[Rows] = []
    for operand, run in rows:
        if runs and runs[-1][0] == operand and runs[-1][1].stop == run.start:
            run = range(runs.pop()[1].start, run.stop)
        runs.append((operand, run))
    count = sum(len(run) for _, run in runs)
    return Piece((count, place.sizes.hidden) if kind == "weight" else (count,), tuple(runs))


class ColumnParallel(Linear):
    """From the hidden state into the MLP. Each rank takes some of the outputs."""

    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, sizes.intermediate, sizes.hidden)]

    def piece(self, place: Place, kind: str) -> Piece:
        share = place.share(place.sizes.intermediate)
        return stacked([(self.operand(place, kind), share)], place, kind)


class FusedGateUp(Linear):
    """HF stores [gate; up]. Each rank needs [its up; its gate]."""

    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, 2 * sizes.intermediate, sizes.hidden)]

    def piece(self, place: Place, kind: str) -> Piece:
        width, operand = place.sizes.intermediate, self.operand(place, kind)
        gate = place.share(width)
        up = range(width + gate.start, width + gate.stop)
        return stacked([(operand, up), (operand, gate)], place, kind)


@dataclass(frozen=True)
class _RowParallel(Linear):
    """Back into the hidden state. Each rank takes some of the inputs."""

    # Parallel blocks add the bias before the ranks are summed, so only one rank may hold it.
    bias_once: bool = field(default=False, kw_only=True)

    def piece(self, place: Place, kind: str) -> Piece:
        ((_, outputs, inputs),) = self.modules(place.sizes)
        rows = ((self.operand(place, kind), range(outputs)),)
        if kind == "bias":
            return Piece((outputs,), () if self.bias_once and place.tp_rank else rows)
        share = place.share(inputs)
        return Piece((outputs, len(share)), rows, share if len(share) < inputs else None)


class AttentionOutput(_RowParallel):
    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, sizes.hidden, sizes.heads.query_rows)]


class MLPOutput(_RowParallel):
    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, sizes.hidden, sizes.intermediate)]


@dataclass(frozen=True)
class Projection:
    """A matrix between a narrower table and the hidden state, to be folded into the table."""

    module: str
    width: int


@dataclass(frozen=True)
class Embedding(Rule):
    module: str
    projection: Projection | None = None

    def rows(self, sizes: Sizes) -> range:
        return range(sizes.vocabulary)

    def needs(self, place: Place) -> Iterator[tuple[str, tuple[int, ...]]]:
        width = self.projection.width if self.projection else place.sizes.hidden
        yield f"{self.module}.weight", (self.rows(place.sizes).stop, width)
        if self.projection:
            yield f"{self.projection.module}.weight", (place.sizes.hidden, width)

    def pieces(self, place: Place) -> Iterator[tuple[str, Piece]]:
        times = Operand(f"{self.projection.module}.weight", True) if self.projection else None
        operand = Operand(f"{self.module}.weight", times=times)
        rows, hidden, layout = self.rows(place.sizes), place.sizes.hidden, place.layout
        if not layout.use_parallel_embedding or layout.tp_size == 1:
            yield "weight", Piece((len(rows), hidden), ((operand, rows),))
        elif layout.embedding_sharding_dim == 0:
            share = place.share(len(rows))
            yield (
                "weight",
                Piece((len(share), hidden), ((operand, rows[share.start : share.stop]),)),
            )
        else:
            share = place.share(hidden)
            yield "weight", Piece((len(rows), len(share)), ((operand, rows),), share)


@dataclass(frozen=True)
class PositionEmbedding(Embedding):
    unused_rows: int = 0

    def rows(self, sizes: Sizes) -> range:
        return range(self.unused_rows, self.unused_rows + sizes.positions)


@dataclass(frozen=True)
class Head(Rule):
    """Split by vocabulary, which is padded with zeros to a multiple of the ranks."""

    module: str = "lm_head"
    bias: bool = False
    projection: Projection | None = None

    def needs(self, place: Place) -> Iterator[tuple[str, tuple[int, ...]]]:
        width = self.projection.width if self.projection else place.sizes.hidden
        yield f"{self.module}.weight", (place.sizes.vocabulary, width)
        if self.bias:
            yield f"{self.module}.bias", (place.sizes.vocabulary,)
        if self.projection:
            yield f"{self.projection.module}.weight", (width, place.sizes.hidden)

    def pieces(self, place: Place) -> Iterator[tuple[str, Piece]]:
        share = place.share(place.sizes.vocabulary)
        rows = range(place.sizes.vocabulary)[share.start : share.stop]
        times = Operand(f"{self.projection.module}.weight") if self.projection else None
        weight = Operand(f"{self.module}.weight", times=times)
        yield "weight", Piece((len(share), place.sizes.hidden), ((weight, rows),))
        if self.bias:
            yield "bias", Piece((len(share),), ((Operand(f"{self.module}.bias"), rows),))
