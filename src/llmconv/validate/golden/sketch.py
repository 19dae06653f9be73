"""A sketch of a weight matrix: one number for each row, which changes if any value in it does.

For a matrix W of [outputs, inputs], the sketch is W @ v, where v is a fixed random vector whose
entries are far from zero. It is linear, so a matrix that is split by columns has the sum of its
shards' sketches, and one that is scaled has its sketch scaled. Any subject whose rows can be read
as floats can be sketched, whether or not a prompt ever reaches them.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from llmconv.validate.golden.weights import Sketch, group_count


@lru_cache(maxsize=16)
def direction(length: int) -> Tensor:
    """Random signs, and sizes from 0.75 to 1.25. It is part of the golden format."""
    uniform = np.random.RandomState(length).uniform(-0.5, 0.5, length)  # the same in every numpy
    return torch.from_numpy(uniform + np.copysign(0.75, uniform)).float()


def finite_bound(scalar: Tensor) -> Tensor:
    """Return a scalar as it is sketched. It may be infinite, as the bound of a clamp."""
    return scalar.nan_to_num(nan=torch.nan, posinf=2.0**15, neginf=-(2.0**15))


class Sketcher:
    """Sketches a matrix from its blocks of rows, in order."""

    def __init__(self, shape: tuple[int, int], heads: int, lengths: bool = False) -> None:
        self._u, self._v = direction(shape[0]), direction(shape[1])
        self._groups = group_count(shape[1], heads)
        self._rows, self._columns = torch.empty(shape[0]), torch.zeros(shape[1])
        self._lengths, self._filled = torch.empty(shape[0]) if lengths else None, 0

    def add(self, block: Tensor) -> None:
        rows = slice(self._filled, self._filled + len(block))
        self._rows[rows], self._filled = block @ self._v, rows.stop
        self._columns += self._u[rows] @ block
        if self._lengths is not None:
            self._lengths[rows] = torch.linalg.vector_norm(block, dim=1)

    @property
    def zero_columns(self) -> int:
        return int((self._columns == 0).sum())

    def sketch(self) -> Sketch:
        groups = (self._columns * self._v).view(self._groups, -1).sum(1)
        lengths = None if self._lengths is None else self._lengths.numpy()
        return Sketch(self._rows.numpy(), groups.numpy(), lengths)
