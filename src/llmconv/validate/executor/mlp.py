"""The MLP in its three forms."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from llmconv.trtllm.graph import Graph
from llmconv.validate.executor.linear import Module, column_parallel, row_parallel

_TANH_GELU = partial(functional.gelu, approximate="tanh")  # TensorRT-LLM has no other GELU
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(
        ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "openai-gelu"), _TANH_GELU
    ),
    **dict.fromkeys(("relu2", "squared-relu"), lambda x: x.relu().square()),
    "relu": functional.relu,
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_TOKENS_AT_ONCE = 1024  # the inner state is several times as wide as the hidden one


def mlp(module: Module, x: Tensor, graph: Graph, activation: str) -> Tensor:
    def forward(x: Tensor) -> Tensor:
        inner = column_parallel(module / "fc", x, graph.mlp_bias)
        if graph.mlp == "swiglu":
            inner = [up * functional.silu(gate) for up, gate in (y.chunk(2, -1) for y in inner)]
        else:
            inner = [ACTIVATIONS[activation](y) for y in inner]
        if graph.mlp == "gated":
            gates = column_parallel(module / "gate", x, graph.mlp_bias)
            inner = [y * gate for y, gate in zip(inner, gates, strict=True)]
        return row_parallel(module / "proj", inner, graph.mlp_bias, graph)

    return torch.cat([forward(part) for part in x.split(_TOKENS_AT_ONCE, dim=1)], dim=1)
