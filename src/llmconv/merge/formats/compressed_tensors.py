"""The formats of compressed-tensors, which vLLM, SGLang and transformers read."""

from collections.abc import Sequence
from dataclasses import replace

from llmconv.files.documents import Json
from llmconv.merge.formats.base import FolderFormat, Headers
from llmconv.merge.formats.modelopt import side_header
from llmconv.quantize.types import QuantizedMatrix, two_per_byte
from llmconv.schemes import Format
from llmconv.weights.dtypes import FLOAT_CODES, Array
from llmconv.weights.source import TensorInfo

_ONE_SCALE = TensorInfo("F32", (1,))  # transformers takes no other shape


def _arguments(values: Format, of_inputs: bool = False) -> Json:
    by_row = "token" if of_inputs else "channel"
    return {
        "num_bits": values.bits,
        "type": "float" if values.is_float else "int",
        "strategy": by_row if values.scale_per == "row" else values.scale_per,
        **({"group_size": values.group_size} if values.group_size else {}),
        "symmetric": True,
        "dynamic": of_inputs and values.scale_per == "row",
    }


class _CompressedTensors(FolderFormat):
    def headers(self, ignored: Sequence[str]) -> Headers:
        weights, inputs, cache = self.scheme.weights, self.scheme.inputs, self.scheme.kv_cache
        assert weights is not None
        group = {
            "targets": ["Linear"],
            "weights": _arguments(weights),
            "input_activations": inputs and _arguments(inputs, of_inputs=True),
        }
        header = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized" if weights.is_float else "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignored,
        }
        return Headers(header | ({"kv_cache_scheme": _arguments(cache)} if cache else {}))

    def cache_scales(self, modules: Sequence[str]) -> dict[str, TensorInfo]:
        attention = modules[0].rpartition(".")[0]
        return {f"{attention}.{part}_scale": _ONE_SCALE for part in "kv"}


class Fp8WithBothHeaders(_CompressedTensors):
    """Model Optimizer stores this scheme in the same tensors, so the folder gets its header too.

    TensorRT-LLM reads only that one. The other loaders look in config.json first.
    """

    def headers(self, ignored: Sequence[str]) -> Headers:
        return replace(super().headers(ignored), beside=side_header(self.scheme, "FP8", ignored))

    def multiples(self) -> tuple[int, int]:
        return 16, 16

    def tensors(self, outputs: int, inputs: int, is_fused: bool) -> dict[str, TensorInfo]:
        weight = TensorInfo("F8_E4M3", (outputs, inputs))
        return {"weight": weight, "weight_scale": _ONE_SCALE, "input_scale": _ONE_SCALE}

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        assert matrix.input_scale is not None
        scales = {"weight_scale": matrix.scales, "input_scale": matrix.input_scale}
        return {"weight": matrix.codes, **scales}


class Fp8Rows(_CompressedTensors):
    def multiples(self) -> tuple[int, int]:
        return 1, 1

    def tensors(self, outputs: int, inputs: int, is_fused: bool) -> dict[str, TensorInfo]:
        return {
            "weight": TensorInfo("F8_E4M3", (outputs, inputs)),
            "weight_scale": TensorInfo(FLOAT_CODES[self.dtype], (outputs, 1)),
        }

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        return {"weight": matrix.codes, "weight_scale": self.in_model_dtype(matrix.scales)}


class Int4(_CompressedTensors):
    def multiples(self) -> tuple[int, int]:
        assert self.scheme.group_size is not None
        return 8, self.scheme.group_size

    def tensors(self, outputs: int, inputs: int, is_fused: bool) -> dict[str, TensorInfo]:
        groups = inputs // self.multiples()[1]
        return {
            "weight_packed": TensorInfo("I32", (outputs, inputs // 8)),
            "weight_scale": TensorInfo(FLOAT_CODES[self.dtype], (outputs, groups)),
            "weight_shape": TensorInfo("I64", (2,)),
        }

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        """Pack eight inputs per little-endian word, the first in its lowest bits, each plus 8."""
        import numpy as np

        return {
            "weight_packed": two_per_byte(matrix.codes + 8, axis=1),
            "weight_scale": self.in_model_dtype(matrix.scales),
            "weight_shape": np.array(matrix.codes.shape, "<i8"),
        }
