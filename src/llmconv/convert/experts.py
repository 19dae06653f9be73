"""The rules for a mixture of experts. Source tensors have the names that hf/experts.py gives.

The experts are divided into equal groups (--moe-ep-size), and each expert's channels into equal
slices (--moe-tp-size). Tensor-parallel rank t holds slice t // groups of group t % groups.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from llmconv.convert.rules import (
    Linear,
    MLPOutput,
    Operand,
    Rule,
    Shard,
    ShardContext,
    Sizes,
    stacked,
)
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.errors import InputError
from llmconv.options import Layout

_GATED = {"silu": "swiglu", "gelu_new": "geglu", "gelu_pytorch_tanh": "geglu"}
_MOST_EXPERTS = 4096  # a larger count is a typing error


@dataclass(frozen=True)
class ExpertStack(Rule):
    """The same matrix of each of a rank's experts, in one tensor: [experts, outputs, inputs]."""

    split_axis: ClassVar[int]  # the axis of one expert's matrix along which it is sliced

    @abstractmethod
    def slice_of(self, context: ShardContext, expert: int) -> Shard:
        """Return this rank's slice of one expert's matrix."""

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        held = context.sizes.experts // context.layout.expert_groups
        first = context.tp_rank % context.layout.expert_groups * held
        slices = [self.slice_of(context, expert) for expert in range(first, first + held)]
        rows = tuple(run for each in slices for run in each.rows)
        yield "weight", Shard((held, *slices[0].shape), rows, slices[0].columns)


def place_of_expert(expert: int, sizes: Sizes, layout: Layout) -> tuple[range, int]:
    """Return the ranks that hold an expert's slices, in order, and its index in their stacks."""
    group, index = divmod(expert, sizes.experts // layout.expert_groups)
    return range(group, layout.tp_size, layout.expert_groups), index


def _channels(context: ShardContext) -> range:
    """Return this rank's channels of each of its experts."""
    width = context.sizes.intermediate // context.layout.expert_slices
    start = context.tp_rank // context.layout.expert_groups * width
    return range(start, start + width)


def _weight(context: ShardContext, expert: int, module: str) -> str:
    return f"{context.prefix}mlp.experts.{expert}.{module}.weight"


class ExpertInputs(ExpertStack):
    """The experts' input matrices. Each is stored as [this rank's up rows; its gate rows]."""

    split_axis = 0

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        sizes = context.sizes
        for expert in range(sizes.experts):
            for module in ("gate_proj", "up_proj"):
                yield _weight(context, expert, module), (sizes.intermediate, sizes.hidden)

    def slice_of(self, context: ShardContext, expert: int) -> Shard:
        halves = (Operand(_weight(context, expert, m)) for m in ("up_proj", "gate_proj"))
        return stacked([(half, _channels(context)) for half in halves], context, "weight")


class ExpertOutputs(ExpertStack):
    split_axis = 1

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        sizes = context.sizes
        for expert in range(sizes.experts):
            yield _weight(context, expert, "down_proj"), (sizes.hidden, sizes.intermediate)

    def slice_of(self, context: ShardContext, expert: int) -> Shard:
        channels, hidden = _channels(context), context.sizes.hidden
        rows = ((Operand(_weight(context, expert, "down_proj")), range(hidden)),)
        columns = channels if len(channels) < context.sizes.intermediate else None
        return Shard((hidden, len(channels)), rows, columns)


class SharedExpertInput(Linear):
    """Qwen2-MoE's extra expert is split like a dense MLP. Each rank gets [up rows; gate rows]."""

    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        names = (f"{self.module}.{half}_proj" for half in ("gate", "up"))
        return [(name, sizes.shared_expert, sizes.hidden) for name in names]

    def shard(self, context: ShardContext, kind: str) -> Shard:
        share = context.slice_of(context.sizes.shared_expert)
        halves = (self.operand(context, kind, f"{self.module}.{h}_proj") for h in ("up", "gate"))
        return stacked([(half, share) for half in halves], context, kind)


class SharedExpertOutput(MLPOutput):
    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, sizes.hidden, sizes.shared_expert)]


@dataclass(frozen=True)
class Gate(Rule):
    """The router, or the shared expert's gate. Every rank gets all of it."""

    module: str
    outputs: int
    in_float32: bool = False

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{context.prefix}{self.module}.weight", (self.outputs, context.sizes.hidden)

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        ((name, shape),) = self.source_shapes(context)
        rows = (Operand(name, in_float32=self.in_float32), range(self.outputs))
        yield "weight", Shard(shape, (rows,))


def with_experts(
    hf: HFConfig, dense: ModelSpec, count: int, top_k: int, renormalised: bool, shared: int = 0
) -> ModelSpec:
    """Replace a Llama-like model's MLP with `count` experts of its width."""
    if not top_k <= count <= _MOST_EXPERTS:
        raise InputError(
            f"{hf.where} routes each token to {top_k} of {count} experts",
            fix="restore the config.json that came with the model",
        )
    if count == 1:
        raise hf.unsupported("one expert", "TensorRT-LLM treats a model with one expert as dense")
    if (activation := dense.config["hidden_act"]) not in _GATED:
        raise hf.unsupported(
            f"the activation {activation}",
            "TensorRT-LLM's experts support only SiLU and the tanh GELU",
        )
    layer = {name: rule for name, rule in dense.layer.items() if not name.startswith("mlp.")}
    layer |= {
        "mlp.router": Gate("mlp.gate", count, in_float32=True),
        "mlp.fc": ExpertInputs(),
        "mlp.proj": ExpertOutputs(),
    }
    if shared:
        layer |= {
            "mlp.shared_expert.fc": SharedExpertInput("mlp.shared_expert"),
            "mlp.shared_expert.proj": SharedExpertOutput("mlp.shared_expert.down_proj"),
            "mlp.shared_expert_gate": Gate("mlp.shared_expert_gate", 1),
        }
    routing = {"num_experts": count, "top_k": top_k, "normalization_mode": int(renormalised)}
    return replace(
        dense,
        sizes=replace(dense.sizes, experts=count, shared_expert=shared),
        config=dense.config | {"hidden_act": _GATED[activation], "moe": routing},
        layer=layer,
    )
