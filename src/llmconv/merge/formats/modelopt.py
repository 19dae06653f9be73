"""The formats of NVIDIA's Model Optimizer."""

from collections.abc import Sequence

from llmconv.files.documents import Json
from llmconv.merge.formats.base import FolderFormat, Headers
from llmconv.quantize.types import QuantizedMatrix, two_per_byte
from llmconv.schemes import Scheme
from llmconv.version import __version__
from llmconv.weights.dtypes import FLOAT_CODES, Array
from llmconv.weights.source import TensorInfo

_ONE_SCALE = TensorInfo("F32", ())
# Loaders recognise the format by this producer's name.
_PRODUCER = {"name": "modelopt", "version": "0.37.0", "written_by": f"llmconv {__version__}"}


def side_header(scheme: Scheme, algorithm: str, ignored: Sequence[str], **more: object) -> Json:
    """Return hf_quant_config.json. TensorRT-LLM takes every key as a setting, so add none."""
    cache = scheme.kv_cache.name.upper() if scheme.kv_cache else None
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": cache, **more}
    return {"producer": _PRODUCER, "quantization": settings | {"exclude_modules": ignored}}


class _Modelopt(FolderFormat):
    def _inline(self, algorithm: str, ignored: Sequence[str]) -> Json:
        header: Json = {"quant_method": "modelopt", "quant_algo": algorithm, "producer": _PRODUCER}
        if self.scheme.kv_cache:
            header["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        return header | {"ignore": ignored}

    def cache_scales(self, modules: Sequence[str]) -> dict[str, TensorInfo]:
        own = [name for name in modules if name.endswith((".k_proj", ".v_proj"))]
        return {f"{name}.{name.rpartition('.')[2][0]}_scale": _ONE_SCALE for name in own}


class Nvfp4(_Modelopt):
    def headers(self, ignored: Sequence[str]) -> Headers:
        size = self.scheme.group_size
        fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": size}
        groups = {"group_0": {"targets": ["Linear"], "weights": fp4, "input_activations": fp4}}
        inline = self._inline("NVFP4", ignored) | {"config_groups": groups}
        return Headers(inline, side_header(self.scheme, "NVFP4", ignored, group_size=size))

    def multiples(self) -> tuple[int, int]:
        return 16, 32

    def tensors(self, outputs: int, inputs: int, is_fused: bool) -> dict[str, TensorInfo]:
        return {
            "weight": TensorInfo("U8", (outputs, inputs // 2)),
            "weight_scale": TensorInfo("F8_E4M3", (outputs, inputs // 16)),
            "weight_scale_2": _ONE_SCALE,
            "input_scale": _ONE_SCALE,
        }

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        from llmconv.quantize import e4m3

        assert matrix.tensor_scale is not None
        assert matrix.input_scale is not None
        return {
            "weight": two_per_byte(matrix.codes, axis=1),
            "weight_scale": e4m3.encode(matrix.scales),
            "weight_scale_2": matrix.tensor_scale,
            "input_scale": matrix.input_scale,
        }


class Int4(_Modelopt):
    def headers(self, ignored: Sequence[str]) -> Headers:
        settings = {"group_size": self.scheme.group_size, "has_zero_point": False}
        beside = side_header(self.scheme, "W4A16_AWQ", ignored, **settings, pre_quant_scale=True)
        return Headers(self._inline("W4A16_AWQ", ignored), beside)

    def multiples(self) -> tuple[int, int]:
        assert self.scheme.group_size is not None
        return 64, self.scheme.group_size

    def tensors(self, outputs: int, inputs: int, is_fused: bool) -> dict[str, TensorInfo]:
        tensors = {
            "weight": TensorInfo("U8", (outputs // 2, inputs)),
            "weight_scale": TensorInfo("F32", (outputs, inputs // self.multiples()[1])),
        }
        if not is_fused:  # TensorRT-LLM requires AWQ's factors on these, so they get ones
            tensors["pre_quant_scale"] = TensorInfo(FLOAT_CODES[self.dtype], (inputs,))
        return tensors

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        import numpy as np

        return {
            "weight": two_per_byte(matrix.codes, axis=0),
            "weight_scale": matrix.scales,
            "pre_quant_scale": self.in_model_dtype(np.ones(matrix.codes.shape[1], np.float32)),
        }
