"""Recognise quantized weights, even if `quantization_config` was deleted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from llmconv.files.documents import Json
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.source import TensorInfo

_BNB_4, _BNB_8 = "4-bit bitsandbytes", "8-bit bitsandbytes"
_TELLTALE_NAMES = {
    r"weight\.(absmax|quant_map|quant_state\..*|nested_\w+)": _BNB_4,
    r"SCB|weight_format": _BNB_8,
    r"g_idx": "GPTQ",
    r"qweight|qzeros": "GPTQ or AWQ",
    r"weight_packed|weight_zero_point|weight_shape": "compressed-tensors",
    r"W_q": "HQQ",
    r"codebooks": "AQLM",
    r"weight\._data|weight\._scale": "quanto",
    r"q_weight|q_scale": "EXL2",
}
_TELLTALES = [(re.compile(rf".*\.({end})"), kind) for end, kind in _TELLTALE_NAMES.items()]
_SCALES = re.compile(r".*[._](weight_scale(_inv|_2)?|scales|input_scale)")
_LOADED_WITH = {_BNB_4: "load_in_4bit", _BNB_8: "load_in_8bit"}


@dataclass(frozen=True)
class Quantization:
    kind: str
    evidence: str

    @property
    def cause(self) -> str:
        if flag := _LOADED_WITH.get(self.kind):
            return (
                f"the model was loaded with {flag} and then saved; merging an adapter into such a "
                "model leaves it quantized, and rounds most of the adapter away"
            )
        return "llmconv needs the float weights that this model was quantized from"


def find_quantization(config: Json, tensors: Mapping[str, TensorInfo]) -> Quantization | None:
    stated, stored = _from_config(config), _from_tensors(tensors)
    if stated and stored:
        return Quantization(stated.kind, stored.evidence)
    return stated or stored


def _from_config(config: Json) -> Quantization | None:
    keys = ("quantization_config", "compression_config", "quantization")
    key = next((key for key in keys if config.get(key)), None)
    if key is None:
        return None
    settings = config[key] if isinstance(config[key], dict) else {}
    kind = str(settings.get("quant_method", "quantized"))
    kind = kind.upper() if len(kind) <= 5 else kind
    for name, flag in _LOADED_WITH.items():
        if settings.get(flag):
            kind = name
    return Quantization(kind, f"config.json has a {key}")


def _from_tensors(tensors: Mapping[str, TensorInfo]) -> Quantization | None:
    odd = next(filter(None, (_odd_weight(name, info) for name, info in tensors.items())), None)
    for pattern, kind in _TELLTALES:
        if name := next(filter(pattern.fullmatch, tensors), None):
            return Quantization(kind, odd.evidence if odd else f"the tensor {name}")
    if odd is None and (name := next(filter(_SCALES.fullmatch, tensors), None)):
        return Quantization("quantized", f"the tensor {name}")
    return odd


def _odd_weight(name: str, info: TensorInfo) -> Quantization | None:
    if not name.endswith("weight"):
        return None
    evidence = f"{name} is {info}, expected a float matrix"
    # bitsandbytes packs a matrix into one column. With a float quant_storage, only that shows.
    if len(info.shape) == 2 and info.columns == 1 and info.rows > 1 and "lora_" not in name:
        return Quantization(_BNB_4, evidence)
    if info.dtype not in FLOAT_NAMES:
        return Quantization("FP8" if info.dtype.startswith("F8") else "integer", evidence)
    return None
