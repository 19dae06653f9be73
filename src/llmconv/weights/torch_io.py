"""Read tensor sources into torch."""

import ctypes
import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch

from llmconv.errors import MachineError
from llmconv.weights.source import TensorInfo, TensorSource

_BLOCK_ELEMENTS = 1 << 20  # a block then stays in the processor's cache from one step to the next
_FEWEST_ROWS = 96  # below this, matrix products slow down
_CALLS_PER_RELEASE, _calls = 48, itertools.count(1)


def row_blocks(shape: tuple[int, ...]) -> Iterator[range]:
    """Return the row ranges in which torch should read a tensor of this shape."""
    info = TensorInfo("F32", shape)
    _keep_freed_memory()
    step = max(_FEWEST_ROWS, _BLOCK_ELEMENTS // max(1, info.columns))
    return (range(start, min(start + step, info.rows)) for start in range(0, info.rows, step))


@cache
def _keep_freed_memory() -> None:
    """Free one large buffer, after which glibc stops returning smaller ones to the kernel."""
    np.empty(30 << 20, np.uint8)


def release_gaps() -> None:
    """Call this after each matrix of which something small is kept.

    Those small results pin the freed blocks around them, which glibc then cannot use again. With
    thousands of experts, the gaps would add up to gigabytes.
    """
    if not next(_calls) % _CALLS_PER_RELEASE and (
        trim := getattr(ctypes.CDLL(None), "malloc_trim", None)
    ):
        trim(0)


def read_tensor(source: TensorSource, name: str, rows: range | None = None) -> torch.Tensor:
    """Return [rows, columns] in the stored dtype. Without `rows`, keep the tensor's shape."""
    info = source.tensors[name]
    stored = source.read(name, range(info.rows) if rows is None else rows)
    if info.dtype == "BF16":
        tensor = torch.from_numpy(stored.view("int16")).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(stored)
    return tensor.reshape(info.shape) if rows is None else tensor


def require_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise MachineError(
            "--device cuda needs a GPU that torch can use, and there is none",
            found=f"torch {torch.__version__}",
            fix="use --device cpu, or install a CUDA build of torch on a machine with a GPU",
        )
