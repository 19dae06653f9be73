"""From tensor sources to torch."""

import torch

from llmconv.weights.source import TensorSource


def read_tensor(source: TensorSource, name: str, rows: range | None = None) -> torch.Tensor:
    """[rows, columns] in the stored dtype; without rows, the whole tensor in its own shape."""
    info = source.tensors[name]
    stored = source.read(name, range(info.rows) if rows is None else rows)
    if info.dtype == "BF16":
        tensor = torch.from_numpy(stored.view("int16")).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(stored)
    return tensor.reshape(info.shape) if rows is None else tensor
