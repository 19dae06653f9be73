"""The types that pass between calibration, the quantizers and the output formats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llmconv.files.documents import Json
from llmconv.files.kinds import SKETCH_FILE
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import OutputFile, OutputTensor
from llmconv.weights.source import TensorInfo

# In place of a module's name: the input of an expert's first matrices, and of its last.
EXPERT_INPUT, EXPERT_ACTIVATION = "an expert's input", "an expert's activation"


@dataclass(frozen=True)
class LinearGroup:
    """Linear layers that read the same input, and that a runtime fuses into one matrix.

    They must share any scale that covers a whole tensor. Otherwise the runtime would round the
    matrices with the smaller scales a second time.
    """

    input_module: str  # the transformers module, within its layer, whose input they all read
    shapes: Mapping[str, tuple[int, int]]  # (outputs, inputs), by each matrix's name in the output
    expert: int | None = None  # for an expert, `input_module` is one of the two constants above

    @property
    def weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.shapes.values())


@dataclass(frozen=True)
class QuantizedMatrix:
    codes: Array  # the quantized values: [outputs, inputs], one byte each
    scales: Array  # in float32, [rows, columns]: each covers an equal rectangle of the codes
    input_scale: Array | None = None  # [1]
    decode: Callable[[Array], Array] | None = None  # for codes that are not their own values
    tensor_scale: Array | None = None  # [1]; in NVFP4, it multiplies every scale
    # [outputs, 3]: sketches of the source, of the source in the output's dtype, and of the result.
    sketches: Array | None = None

    def dequantized(self, rows: slice) -> Array:
        """Return these rows as the float32 weights that a runtime multiplies by."""
        import numpy as np

        codes = self.codes[rows]
        values = self.decode(codes) if self.decode else codes.astype(np.float32)
        rows_per_scale = len(self.codes) // len(self.scales)
        scales = self.scales[np.arange(*rows.indices(len(self.codes))) // rows_per_scale]
        if self.tensor_scale is not None:
            scales *= self.tensor_scale
        groups = values.reshape(len(codes), scales.shape[1], -1)
        groups *= scales[..., None]
        return groups.reshape(codes.shape)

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


def two_per_byte(codes: Array, axis: int) -> Array:
    """Pack 4-bit codes along an axis: 2i in the low nibble of byte i, and 2i + 1 in the high."""
    low, high = (codes[0::2], codes[1::2]) if axis == 0 else (codes[:, 0::2], codes[:, 1::2])
    packed: Array = (low & 15) | (high << 4)
    return packed


def largest_magnitude(matrices: Sequence[Array]) -> float:
    return max(max(-float(matrix.min()), float(matrix.max())) for matrix in matrices)


def sketch_file(rows: Mapping[str, int]) -> OutputFile:
    """Return the plan of the file that holds the sketches of matrices with so many rows."""
    tensors = {name: OutputTensor(TensorInfo("F32", (n, 3)), ()) for name, n in rows.items()}
    return OutputFile(SKETCH_FILE, tensors)


@dataclass(frozen=True)
class QuantizedLayer:
    matrices: dict[str, QuantizedMatrix]  # by the names in the layer's groups
    kv_cache_scale: Array | None  # [1]


class Packing(ABC):
    """How a checkpoint stores one scheme. Tensor names are relative to their module."""

    @abstractmethod
    def config(self, scheme: Scheme) -> Json:
        """Return the config entries that describe the scheme to a loader."""

    @abstractmethod
    def tensors(self, scheme: Scheme, outputs: int, inputs: int) -> dict[str, TensorInfo]:
        """Return the name, dtype and shape of each tensor that stores one quantized matrix."""

    @abstractmethod
    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        """Return the values of those tensors."""
