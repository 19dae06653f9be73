"""How a TensorRT-LLM checkpoint stores each scheme."""

from collections.abc import Iterator
from dataclasses import replace

from llmconv.files.documents import Json
from llmconv.quantize.types import Packing, QuantizedMatrix, two_per_byte
from llmconv.schemes import Scheme
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo

ONE_SCALE = TensorInfo("F32", (1,))
KV_CACHE_SCALE = "attention.kv_cache_scaling_factor"
_INPUT_SCALE = "activation_scaling_factor"


class _Fp8(Packing):
    def config(self, scheme: Scheme) -> Json:
        return {"quant_algo": "FP8"}

    def tensors(self, scheme: Scheme, outputs: int, inputs: int) -> dict[str, TensorInfo]:
        return {
            "weight": TensorInfo("F8_E4M3", (outputs, inputs)),
            "weights_scaling_factor": ONE_SCALE,
            _INPUT_SCALE: ONE_SCALE,
        }

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        assert matrix.input_scale is not None
        return {
            "weight": matrix.codes,
            "weights_scaling_factor": matrix.scales,
            _INPUT_SCALE: matrix.input_scale,
        }


class _Int4(Packing):
    def config(self, scheme: Scheme) -> Json:
        plain = {"pre_quant_scale": False, "has_zero_point": False}
        return {"quant_algo": "W4A16_AWQ", "group_size": scheme.group_size, **plain}

    def tensors(self, scheme: Scheme, outputs: int, inputs: int) -> dict[str, TensorInfo]:
        assert scheme.group_size is not None
        return {
            "weight": TensorInfo("I8", (outputs // 2, inputs)),
            "weights_scaling_factor": TensorInfo("F32", (outputs, inputs // scheme.group_size)),
        }

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        pairs = two_per_byte(matrix.codes, axis=0)
        return {"weight": pairs, "weights_scaling_factor": matrix.scales}


class _Nvfp4(Packing):
    """The loader tiles the groups' scales for its kernel, so they are stored in plain order."""

    def config(self, scheme: Scheme) -> Json:
        return {"quant_algo": "NVFP4"}

    def tensors(self, scheme: Scheme, outputs: int, inputs: int) -> dict[str, TensorInfo]:
        assert scheme.group_size is not None
        return {
            "weight": TensorInfo("U8", (outputs, inputs // 2)),
            "weights_scaling_factor": TensorInfo("F8_E4M3", (outputs, inputs // scheme.group_size)),
            "weights_scaling_factor_2": ONE_SCALE,
            _INPUT_SCALE: ONE_SCALE,
        }

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        from llmconv.quantize import e4m3

        assert matrix.tensor_scale is not None
        assert matrix.input_scale is not None
        return {
            "weight": two_per_byte(matrix.codes, axis=1),
            "weights_scaling_factor": e4m3.encode(matrix.scales),
            "weights_scaling_factor_2": matrix.tensor_scale,
            _INPUT_SCALE: matrix.input_scale,
        }


PACKINGS: dict[str | None, Packing] = {"fp8": _Fp8(), "int4": _Int4(), "nvfp4": _Nvfp4()}
# The quant_algo of each scheme that stays in floats, for the build to quantize for its own GPU.
_QUANTIZED_BY_THE_BUILD: dict[str | None, str | None] = {None: None, "int8": "W8A16"}


def stored_tensors(scheme: Scheme, shape: tuple[int, ...]) -> dict[str, TensorInfo]:
    """Return the tensors that store a matrix, or a stack of experts' matrices.

    In a stack, each tensor gains the experts' axis, except the input scale, which they share.
    """
    *experts, outputs, inputs = shape
    return {
        kind: info if kind == _INPUT_SCALE else replace(info, shape=(*experts, *info.shape))
        for kind, info in PACKINGS[scheme.name].tensors(scheme, outputs, inputs).items()
    }


def packed(scheme: Scheme, matrix: QuantizedMatrix, index: int) -> Iterator[tuple[str, Array, int]]:
    """Yield each tensor's name, values and first row. `index` counts the experts of a stack."""
    for kind, values in PACKINGS[scheme.name].pack(matrix).items():
        if kind != _INPUT_SCALE or index == 0:
            yield kind, values, index * len(values)


def quantization_config(scheme: Scheme) -> Json:
    """Return the `quantization` section of config.json.

    exclude_modules stays unset, because a list would replace TensorRT-LLM's own exclusions.
    """
    cache = scheme.kv_cache.name.upper() if scheme.kv_cache else None
    section = {"quant_algo": _QUANTIZED_BY_THE_BUILD.get(scheme.name), "kv_cache_quant_algo": cache}
    return section | PACKINGS[scheme.name].config(scheme) if scheme.stores_codes else section
