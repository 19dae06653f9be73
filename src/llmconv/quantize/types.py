"""The types that pass between calibration, the quantizers and the output formats."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llmconv.files.documents import Json
from llmconv.files.kinds import SKETCH_FILE
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import OutputFile, OutputTensor
from llmconv.weights.source import TensorInfo


@dataclass(frozen=True)
class LinearGroup:
    """Linear layers that read the same input, and that a runtime fuses into one matrix.

    They must share any scale that covers a whole tensor. Otherwise the runtime would round the
    matrices with the smaller scales a second time.
    """

    input_module: str  # the transformers module, within its layer, whose input they all read
    shapes: Mapping[str, tuple[int, int]]  # (outputs, inputs), by each matrix's name in the output


@dataclass(frozen=True)
class QuantizedMatrix:
    codes: Array  # the quantized values: [outputs, inputs], one byte each
    scales: Array  # [outputs or 1, groups or 1], in float32
    input_scale: Array | None = None  # [1]
    code_values: Array | None = None  # the number that each code stands for, if not the code itself
    # [outputs, 3]: sketches of the source, of the source in the output's dtype, and of the result.
    sketches: Array | None = None

    def dequantized(self, rows: slice) -> Array:
        """Return these rows as the float32 weights that a runtime multiplies by."""
        codes = self.codes[rows]
        values = codes if self.code_values is None else self.code_values[codes]
        scales = self.scales[rows] if len(self.scales) > 1 else self.scales
        restored: Array = values.reshape(len(codes), scales.shape[1], -1) * scales[..., None]
        return restored.reshape(codes.shape)

    def split(self, count: int, axis: int) -> list["QuantizedMatrix"]:
        """Cut the matrix into equal parts. A scale that spans the whole axis goes to each part."""
        import numpy as np

        def parts(values: Array | None, is_shared: bool) -> list[Any]:
            return (
                [values] * count if values is None or is_shared else np.split(values, count, axis)
            )

        codes, scales = parts(self.codes, False), parts(self.scales, self.scales.shape[axis] == 1)
        sketches = parts(self.sketches, axis == 1)  # each part keeps the sketch of whole rows
        return [
            replace(self, codes=codes[n], scales=scales[n], sketches=sketches[n])
            for n in range(count)
        ]


def sketch_file(rows: Mapping[str, int]) -> OutputFile:
    """Return the plan of the file that holds the sketches of matrices with so many rows."""
    tensors = {name: OutputTensor(TensorInfo("F32", (n, 3)), ()) for name, n in rows.items()}
    return OutputFile(SKETCH_FILE, tensors)


@dataclass(frozen=True)
class QuantizedLayer:
    matrices: dict[str, QuantizedMatrix]  # by the names in the layer's groups
    kv_cache_scale: Array | None  # [1]


class Packing(ABC):
    """How one output format stores one scheme. Tensor names are relative to their module."""

    @abstractmethod
    def config(self, scheme: Scheme) -> Json:
        """Return the config entries that describe the scheme to a loader."""

    @abstractmethod
    def tensors(self, scheme: Scheme, outputs: int, inputs: int) -> dict[str, TensorInfo]:
        """Return the name, dtype and shape of each tensor that stores one quantized matrix."""

    @abstractmethod
    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        """Return the values of those tensors."""
