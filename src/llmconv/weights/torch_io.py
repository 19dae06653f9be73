"""Read tensor sources into torch."""

import ctypes
import time
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from llmconv.errors import MachineError
from llmconv.weights.source import TensorInfo, TensorSource

_BLOCK_ELEMENTS = 1 << 20  # a block then stays in the processor's cache from one step to the next
_FEWEST_ROWS = 96  # below this, matrix products slow down


def row_blocks(shape: tuple[int, ...]) -> Iterator[range]:
    """Return the row ranges in which torch should read a tensor of this shape."""
    info = TensorInfo("F32", shape)
    _tend_the_heap(int(time.monotonic()))
    step = max(_FEWEST_ROWS, _BLOCK_ELEMENTS // max(1, info.columns))
    return (range(start, min(start + step, info.rows)) for start in range(0, info.rows, step))


@lru_cache(maxsize=1)
def _tend_the_heap(second: int) -> None:
    """Once a second, keep glibc's allocator both fast and small.

    After one large buffer has been freed, glibc stops returning each block to the kernel. But small
    results then settle between the freed blocks, which torch's aligned tensors no longer fit into.
    Without trimming, memory would grow by a block for each matrix.
    """
    np.empty(30 << 20, np.uint8)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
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
