"""Find out where a function on tensors moves each row, without any values.

The function runs on meta tensors, each of which gets its own range of addresses. A view keeps the
addresses of its base, and each copy is noted. So an output's element leads back to an input's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo

_Shape = tuple[int, ...]
_FIRST_ADDRESS = 1 << 48  # the result of any arithmetic lies below this, and so leads nowhere
_ROWS_AT_ONCE = 1 << 15


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The outputs' rows, as rows of the inputs. Both are numbered through all their tensors."""

    shapes: tuple[_Shape, ...]  # of the outputs
    transposed: tuple[bool, ...]  # by output: its rows are counted with its last two axes swapped
    rows: Array  # for each output row, the input row
    input_rows: int

    @cached_property
    def inverse(self) -> Array:
        """For each input row, the output row. Unused ones get len(rows) plus their own number."""
        inverse = np.arange(self.input_rows, dtype=np.int32) + len(self.rows)
        inverse[self.rows] = np.arange(len(self.rows))
        return inverse


def trace(
    function: Callable[[list[Tensor]], list[Tensor]], shapes: Sequence[_Shape]
) -> Arrangement | None:
    """Return how the function arranges such inputs, or None if it does more than move rows."""
    memory, infos = _Memory(), [TensorInfo("F32", shape) for shape in shapes]
    inputs = [memory.allocate(shape) for shape in shapes]
    try:
        with memory:
            outputs = function(inputs)
    except Exception:  # the inputs do not fit together
        return None
    found = []
    for output in outputs:
        straight = _rows_of(output, memory, infos)
        swapped = (
            _rows_of(output.mT, memory, infos) if straight is None and output.ndim > 1 else None
        )
        if (rows := swapped if straight is None else straight) is None:
            return None
        found.append((rows, straight is None))
    rows = np.concatenate([own for own, _ in found])
    if np.bincount(rows).max() > 1:
        return None
    total = sum(info.rows for info in infos)
    made = tuple(tuple(output.shape) for output in outputs)
    return Arrangement(made, tuple(transposed for _, transposed in found), rows, total)


def _rows_of(output: Tensor, memory: "_Memory", inputs: Sequence[TensorInfo]) -> Array | None:
    """Return the input row that each row of an output is, judging by four of its columns."""
    matrix = output if output.ndim > 1 else output.reshape(-1, 1)
    width, widths = matrix.shape[-1], np.array([info.columns for info in inputs])
    first_offsets = np.cumsum([0, *(info.elements for info in inputs[:-1])])
    first_rows = np.cumsum([0, *(info.rows for info in inputs[:-1])])
    columns = np.array([0, min(1, width - 1), width // 2, width - 1])
    strides, count, found = np.array(matrix.stride()), math.prod(matrix.shape[:-1]), []
    for start in range(0, count, _ROWS_AT_ONCE):
        numbers = np.arange(start, min(start + _ROWS_AT_ONCE, count))
        firsts = strides[:-1] @ np.unravel_index(numbers, matrix.shape[:-1])
        addresses = matrix.storage_offset() + firsts[:, None] + strides[-1] * columns
        offsets = memory.original(addresses) - _FIRST_ADDRESS
        owners = first_offsets.searchsorted(offsets[:, 0], "right") - 1
        if (owners < 0).any() or (widths[owners] != width).any():
            return None
        offsets -= first_offsets[owners, None]
        rows = offsets[:, 0] // width
        if (offsets != rows[:, None] * width + columns).any():
            return None
        found.append((first_rows[owners] + rows).astype(np.int32))
    return np.concatenate(found)


class _Memory(TorchDispatchMode):
    """Hands out addresses, and notes what each copy was made from."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._space, self._free = torch.empty(1 << 56, device="meta"), _FIRST_ADDRESS
        self._copies: list[tuple[Tensor, list[Tensor], int]] = []  # a result, its parts, their axis

    def allocate(self, shape: Sequence[int]) -> Tensor:
        start, self._free = self._free, self._free + math.prod(shape)
        return self._space[start : self._free].view(tuple(shape))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("cat", "stack"):
            axis = args[1] if len(args) > 1 else 0
            parts = [part.unsqueeze(axis) if name == "stack" else part for part in args[0]]
        elif name in ("clone", "_to_copy"):
            axis, parts = 0, [args[0]]
        else:
            return func(*args, **kwargs or {})
        sizes = np.array([part.shape for part in parts])
        if np.delete(sizes - sizes[0], axis, axis=1).any():
            raise ValueError("the parts do not fit together")
        sizes[0, axis] = sizes[:, axis].sum()
        self._copies.append((result := self.allocate(sizes[0].tolist()), parts, axis))
        return result

    def original(self, addresses: Array) -> Array:
        """Follow addresses back through the copies, to those in the inputs."""
        for result, parts, axis in reversed(self._copies):
            offsets = addresses - result.storage_offset()
            if not (inside := (offsets >= 0) & (offsets < result.numel())).any():
                continue
            index = np.stack(np.unravel_index(offsets[inside], result.shape), axis=1)
            starts = np.cumsum([0] + [part.shape[axis] for part in parts])
            owner = starts.searchsorted(index[:, axis], "right") - 1
            index[:, axis] -= starts[owner]
            strides = np.array([part.stride() for part in parts])[owner]
            bases = np.array([part.storage_offset() for part in parts])[owner]
            addresses[inside] = bases + (strides * index).sum(axis=1)
        return addresses
