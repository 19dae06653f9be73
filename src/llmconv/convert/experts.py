"""The rules for a mixture of experts. Source tensors have the names that hf/experts.py gives.

The experts are divided into equal groups (--moe-ep-size), and each expert's channels into equal
slices (--moe-tp-size). Tensor-parallel rank t holds slice t // groups of group t % groups.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from llmconv.convert.rules import Operand, Rule, Shard, ShardContext
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.errors import InputError

_GATED = {"silu": "swiglu", "gelu_new": "geglu", "gelu_pytorch_tanh": "geglu"}
_MOST_EXPERTS = 4096  # a larger count is a typing error


@dataclass(frozen=True)
class _Experts(Rule):
    shared: bool = False  # Qwen2-MoE's extra expert, which is split like a dense MLP

    def modules(self, context: ShardContext) -> list[str]:
        names = [f"experts.{number}" for number in range(context.sizes.experts)]
        return [f"{context.prefix}mlp.{n}" for n in (["shared_expert"] if self.shared else names)]

    def width(self, context: ShardContext) -> int:
        return context.sizes.shared_expert if self.shared else context.sizes.intermediate

    def share(self, context: ShardContext) -> tuple[list[str], range, tuple[int, ...]]:
        """Return this rank's experts, its channels of each, and the shape of the expert axis."""
        modules, layout = self.modules(context), context.layout
        if self.shared:
            return modules, context.slice_of(self.width(context)), ()
        which_slice, group = divmod(context.tp_rank, layout.expert_groups)
        count = len(modules) // layout.expert_groups
        width = self.width(context) // layout.expert_slices
        channels = range(which_slice * width, (which_slice + 1) * width)
        return modules[group * count : (group + 1) * count], channels, (count,)


class ExpertInputs(_Experts):
    """The experts' input matrices. Each is stored as [this rank's up rows; its gate rows]."""

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module in self.modules(context):
            for matrix in ("gate_proj", "up_proj"):
                yield f"{module}.{matrix}.weight", (self.width(context), context.sizes.hidden)

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        modules, channels, stack = self.share(context)
        names = [f"{module}.{m}.weight" for module in modules for m in ("up_proj", "gate_proj")]
        rows = tuple((Operand(name), channels) for name in names)
        yield "weight", Shard((*stack, 2 * len(channels), context.sizes.hidden), rows)


class ExpertOutputs(_Experts):
    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module in self.modules(context):
            yield f"{module}.down_proj.weight", (context.sizes.hidden, self.width(context))

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        (modules, channels, stack), hidden = self.share(context), context.sizes.hidden
        rows = tuple((Operand(f"{module}.down_proj.weight"), range(hidden)) for module in modules)
        columns = channels if len(channels) < self.width(context) else None
        yield "weight", Shard((*stack, hidden, len(channels)), rows, columns)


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
            "mlp.shared_expert.fc": ExpertInputs(shared=True),
            "mlp.shared_expert.proj": ExpertOutputs(shared=True),
            "mlp.shared_expert_gate": Gate("mlp.shared_expert_gate", 1),
        }
    routing = {"num_experts": count, "top_k": top_k, "normalization_mode": int(renormalised)}
    return replace(
        dense,
        sizes=replace(dense.sizes, experts=count, shared_expert=shared),
        config=dense.config | {"hidden_act": _GATED[activation], "moe": routing},
        layer=layer,
    )
