"""A mixture of experts. Each rank adds up its own experts' slices, and an all-reduce follows."""

import torch
from torch import Tensor

from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import Experts
from llmconv.validate.executor.linear import Module, linear
from llmconv.validate.executor.mlp import ACTIVATIONS

_GATES = {"swiglu": ACTIVATIONS["silu"], "geglu": ACTIVATIONS["gelu"]}


def mixture(
    module: Module, x: Tensor, experts: Experts, config: CheckpointConfig, chosen: Tensor | None
) -> Tensor:
    """Run the mixture. `chosen` is [tokens, top_k]: the reference's experts, to settle ties."""
    groups, activation = config.mapping.expert_groups, _GATES[config.hidden_act]
    held, total = experts.count // groups, torch.zeros_like(x[0])

    def expert(weights: Module, rank: int, states: Tensor, index: int = 0) -> Tensor:
        up, gate = linear(weights / "fc", rank, states, expert=index).chunk(2, -1)
        return linear(weights / "proj", rank, up * activation(gate), expert=index)

    for rank in range(len(module.ranks)):
        states = x[rank % len(x)]
        weights, picks = route(linear(module / "router", rank, states), experts, chosen)
        for index in range(held):
            tokens, slots = torch.where(picks == rank % groups * held + index)
            if len(tokens):
                output = expert(module, rank, states[tokens], index)
                total.index_add_(0, tokens, output * weights[tokens, slots, None])
        if experts.shared_width:
            share = linear(module / "shared_expert_gate", rank, states).sigmoid()
            total += share * expert(module / "shared_expert", rank, states)
    return total[None]


def route(logits: Tensor, experts: Experts, chosen: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights, both [tokens, top_k]."""
    fits = chosen is not None and chosen.shape[1] == experts.top_k and chosen.max() < experts.count
    picks = chosen if chosen is not None and fits else logits.topk(experts.top_k).indices
    weights = logits.softmax(-1).gather(1, picks)
    if experts.renormalised:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, picks
