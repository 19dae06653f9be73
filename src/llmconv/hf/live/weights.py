"""Where a streamed model gets its weights."""

from abc import ABC, abstractmethod

import torch

from llmconv.weights.torch_io import row_blocks

TORCH_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Weights(ABC):
    """Parameters under the names that the live transformers model gives them."""

    @abstractmethod
    def read(self, name: str, rows: range) -> torch.Tensor:
        """Return float32 [rows, columns], which the caller may overwrite. A vector is a column."""

    def load(self, name: str, shape: tuple[int, ...], first_row: int = 0) -> torch.Tensor:
        whole = torch.empty(shape)
        matrix = whole.view(-1, shape[-1] if len(shape) > 1 else 1)
        for rows in row_blocks(shape):
            matrix[rows.start : rows.stop] = self.read(
                name, range(first_row + rows.start, first_row + rows.stop)
            )
        return whole
