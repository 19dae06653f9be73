"""How NVIDIA's Model Optimizer stores each scheme in a Hugging Face folder."""

from collections.abc import Sequence

from llmconv.files.documents import Json, json_bytes
from llmconv.quantize.types import Packing, QuantizedMatrix
from llmconv.schemes import Scheme
from llmconv.version import __version__
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo

ONE_SCALE = TensorInfo("F32", ())
KV_CACHE_SCALES = {"k_proj": "k_scale", "v_proj": "v_scale"}  # by the module that each belongs to
# Loaders recognise the format by this producer's name.
_PRODUCER = {"name": "modelopt", "version": "0.37.0", "written_by": f"llmconv {__version__}"}
_STATIC_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}


class _Fp8(Packing):
    def config(self, scheme: Scheme) -> Json:
        group = {"input_activations": _STATIC_FP8, "weights": _STATIC_FP8, "targets": ["Linear"]}
        return {"quant_algo": "FP8", "producer": _PRODUCER, "config_groups": {"group_0": group}}

    def tensors(self, scheme: Scheme, outputs: int, inputs: int) -> dict[str, TensorInfo]:
        weight = TensorInfo("F8_E4M3", (outputs, inputs))
        return {"weight": weight, "weight_scale": ONE_SCALE, "input_scale": ONE_SCALE}

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        assert matrix.input_scale is not None
        scales = {"weight_scale": matrix.scales, "input_scale": matrix.input_scale}
        return {"weight": matrix.codes, **scales}


PACKINGS: dict[str | None, Packing] = {"fp8": _Fp8()}


def headers(scheme: Scheme, ignored: Sequence[str]) -> tuple[Json, dict[str, bytes]]:
    """Return the folder's quantization_config, and hf_quant_config.json, which repeats it."""
    config = {"quant_method": "modelopt", **PACKINGS[scheme.name].config(scheme), "ignore": ignored}
    if scheme.kv_cache:
        config["kv_cache_scheme"] = _STATIC_FP8
    settings = {
        "quant_algo": config["quant_algo"],
        "kv_cache_quant_algo": scheme.kv_cache.name.upper() if scheme.kv_cache else None,
        "exclude_modules": ignored,
    }
    file = json_bytes({"producer": _PRODUCER, "quantization": settings})
    return config, {"hf_quant_config.json": file}
