"""What every format of a quantized folder provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from llmconv.files.documents import Json
from llmconv.quantize.types import QuantizedMatrix
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import FLOAT_CODES, Array
from llmconv.weights.source import TensorInfo


@dataclass(frozen=True)
class Headers:
    inline: Json  # quantization_config in config.json
    beside: Json | None = None  # hf_quant_config.json


@dataclass(frozen=True)
class FolderFormat(ABC):
    """One scheme in one container. Tensor names are relative to their module."""

    scheme: Scheme
    dtype: str  # the model's

    @abstractmethod
    def headers(self, ignored: Sequence[str]) -> Headers:
        """Describe the folder to its loaders. The `ignored` modules stay in floats."""

    @abstractmethod
    def multiples(self) -> tuple[int, int]:
        """Return what the kernels need a matrix's outputs and inputs to be multiples of."""

    @abstractmethod
    def tensors(self, outputs: int, inputs: int, is_fused: bool) -> dict[str, TensorInfo]:
        """Return the tensors that store one matrix. `is_fused` says that its group has others."""

    @abstractmethod
    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        """Return the values of those tensors."""

    def cache_scales(self, modules: Sequence[str]) -> dict[str, TensorInfo]:
        """Return the KV cache's scales for an attention with these modules, if it has a place."""
        return {}

    def in_model_dtype(self, values: Array) -> Array:
        from llmconv.weights.floats import narrow

        return narrow(values, FLOAT_CODES[self.dtype], "a scale")
