"""Where a streamed model gets its weights."""

from abc import ABC, abstractmethod

import torch

TORCH_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Weights(ABC):
    @abstractmethod
    def fill(self, name: str, out: torch.Tensor) -> None:
        """Write the parameter of this name, as a live transformers model calls it, into `out`."""

    def load(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        out = torch.empty(shape)
        self.fill(name, out)
        return out
