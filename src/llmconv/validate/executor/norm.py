"""RMS norm and layer norm, over the last axis."""

import torch
from torch import Tensor

from llmconv.validate.executor.linear import Module


def norm(module: Module, x: Tensor, epsilon: float, rms: bool) -> Tensor:
    """x is [copies, rows, width]. Layer norm is RMS norm of the centred values, plus a bias."""
    if not rms:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    x = x * module.copies("weight")[:, None]
    return x if rms else x + module.copies("bias")[:, None]
