"""The quantized forms that TensorRT-LLM's loader takes, as far as llmconv knows them."""

from collections.abc import Mapping

from llmconv.trtllm.config import CheckpointConfig, Quantization
from llmconv.weights.dtypes import FLOAT_CODES
from llmconv.weights.source import TensorInfo

ROWWISE, GROUPWISE = "FP8_PER_CHANNEL_PER_TOKEN", "W4A16_AWQ"
IN_GROUPS = (GROUPWISE, "W4A16_GPTQ", "W4A8_AWQ")
WEIGHT_ONLY_BITS = {"W8A16": 8, "W4A16": 4}
PREQUANT = "prequant_scaling_factor"
# NVIDIA's tools write these too. They repeat what the config or another tensor says.
OPTIONAL = ("k_cache_scaling_factor", "v_cache_scaling_factor", "clamp_val")
_NAMES = {
    "W8A16": "INT8 weights",
    "W4A16": "INT4 weights",
    GROUPWISE: "INT4 weights in groups of {group_size}",
    "FP8": "FP8 weights and activations",
    ROWWISE: "FP8 weights by row and activations by token",
}
_MATRICES = ("attention.qkv", "attention.dense", "mlp.fc", "mlp.gate", "mlp.proj")
_ONE_SCALE = TensorInfo("F32", (1,))


def describe_quantization(settings: Quantization) -> str:
    algorithm, cache = settings.quant_algo, settings.kv_cache_quant_algo
    weights = algorithm and _NAMES.get(algorithm, algorithm).replace(
        "{group_size}", str(settings.group_size)
    )
    return ", with ".join(filter(None, (weights, cache and f"an {cache} KV cache")))


def is_quantized_matrix(name: str) -> bool:
    return name.endswith(tuple(f".{matrix}.weight" for matrix in _MATRICES))


def unmodelled_quantization(config: CheckpointConfig) -> str | None:
    settings = config.quantization
    algorithm, cache = settings.quant_algo, settings.kv_cache_quant_algo
    if algorithm not in (None, *_NAMES) or cache not in (None, "FP8", "INT8"):
        return f"{cache if algorithm in (None, *_NAMES) else algorithm} quantization"
    if algorithm is None:
        return None
    # A list replaces the default exclusions, and weight-only would then quantize the embedding.
    allowed = [None] if algorithm in WEIGHT_ONLY_BITS else [None, ["lm_head"]]
    faults = {
        "quantized experts": config.moe.num_experts > 1,
        f"exclude_modules = {settings.exclude_modules}": settings.exclude_modules not in allowed,
        "use_meta_recipe": settings.other("use_meta_recipe"),
        f"groups of {settings.group_size}": (
            algorithm == GROUPWISE and settings.group_size not in (64, 128)
        ),
    }
    return next((fault for fault, applies in faults.items() if applies), None)


def as_quantized(
    floats: Mapping[str, TensorInfo], config: CheckpointConfig, stored: Mapping[str, TensorInfo]
) -> dict[str, TensorInfo]:
    """The tensors that a rank needs in place of a float checkpoint's. `stored` are those it has."""
    tensors: dict[str, TensorInfo] = {}
    for name, info in floats.items():
        module = name.removesuffix("weight")
        parts = {name: info}
        if config.quantization.quant_algo and is_quantized_matrix(name):
            is_float = name not in stored or stored[name].dtype != "I8"
            parts = {module + k: v for k, v in _matrix(config, info.shape, is_float).items()}
        tensors |= parts
        if config.quantization.kv_cache_quant_algo and name.endswith(".qkv.weight"):
            tensors[module.removesuffix("qkv.") + "kv_cache_scaling_factor"] = _ONE_SCALE
    return tensors


def _matrix(
    config: CheckpointConfig, shape: tuple[int, ...], is_float: bool
) -> dict[str, TensorInfo]:
    settings, dtype = config.quantization, FLOAT_CODES[config.dtype]
    outputs, inputs = shape[-2:]
    if settings.quant_algo == "FP8":
        scales = dict.fromkeys(("weights_scaling_factor", "activation_scaling_factor"), _ONE_SCALE)
        return {"weight": TensorInfo("F8_E4M3", shape), **scales}
    if settings.quant_algo == ROWWISE:
        return {
            "weight": TensorInfo("F8_E4M3", shape),
            "per_channel_scale": TensorInfo("F32", (outputs,)),
        }
    if settings.quant_algo == GROUPWISE:
        groups = -(-inputs // settings.group_size)
        return {
            "weight": TensorInfo("I8", (outputs // 2, inputs)),
            "weights_scaling_factor": TensorInfo("F32", (outputs, groups)),
            **({PREQUANT: TensorInfo(dtype, (inputs,))} if settings.pre_quant_scale else {}),
            **({"zero": TensorInfo(dtype, (groups, outputs))} if settings.has_zero_point else {}),
        }
    if (bits := WEIGHT_ONLY_BITS.get(settings.quant_algo or "")) and not is_float:
        return {
            "weight": TensorInfo("I8", (inputs, outputs * bits // 8)),
            "per_channel_scale": TensorInfo(dtype, (outputs,)),
        }
    return {"weight": TensorInfo(dtype, shape)}  # for weight-only, the loader quantizes it
