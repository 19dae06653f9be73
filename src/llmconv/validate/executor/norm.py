"""RMS norm and layer norm, over the last axis."""

import torch
from torch import Tensor

from llmconv.trtllm.graph import Graph
from llmconv.validate.executor.linear import Module


def norm(module: Module, x: Tensor, epsilon: float, graph: Graph) -> Tensor:
    """x is [copies, tokens, ..., width]. Layer norm is RMS norm of the centred values."""
    if not graph.rms:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    x = x * module.copies("weight")[:, None]
    return x + module.copies("bias")[:, None] if graph.has_norm_bias else x
