"""The quantized forms that TensorRT-LLM's loader takes, as far as llmconv knows them."""

from collections.abc import Mapping
from dataclasses import replace

from llmconv.kernels import GROUP_SIZES
from llmconv.schemes import FP8, INT4, INT8, NVFP4, Format, Scheme
from llmconv.trtllm.config import CheckpointConfig, Quantization
from llmconv.weights.dtypes import FLOAT_CODES
from llmconv.weights.source import TensorInfo

ROWWISE, GROUPWISE = "FP8_PER_CHANNEL_PER_TOKEN", "W4A16_AWQ"
WITH_OWN_GEMM_PLUGIN = ("FP8", "NVFP4")
WITHOUT_LORA = {ROWWISE: "rowwise quantization has no LoRA", "NVFP4": "NVFP4 has no LoRA"}
IN_GROUPS = (GROUPWISE, "W4A16_GPTQ", "W4A8_AWQ")
WEIGHT_ONLY_BITS = {"W8A16": 8, "W4A16": 4}
PREQUANT = "prequant_scaling_factor"
# NVIDIA's tools write these too. They repeat what the config or another tensor says.
OPTIONAL = ("k_cache_scaling_factor", "v_cache_scaling_factor", "clamp_val")
_FP8_BY_ROW = replace(FP8, scale_per="row")
_INT8_BY_ROW, _INT4_IN_GROUPS = replace(INT8, scale_per="row"), replace(INT4, scale_per="group")
# By quant_algo: the formats of the weights, and of a linear layer's inputs.
_FORMATS: dict[str, tuple[Format, Format | None]] = {
    "W8A16": (_INT8_BY_ROW, None),
    "W4A16": (replace(INT4, scale_per="row"), None),
    GROUPWISE: (_INT4_IN_GROUPS, None),
    "FP8": (FP8, FP8),
    ROWWISE: (_FP8_BY_ROW, _FP8_BY_ROW),
    "W4A16_GPTQ": (_INT4_IN_GROUPS, None),
    "W4A8_AWQ": (_INT4_IN_GROUPS, FP8),
    "W8A16_GPTQ": (replace(INT8, scale_per="group"), None),
    "W8A8_SQ": (_INT8_BY_ROW, INT8),  # SmoothQuant, whose several names start like this
    "NVFP4": (NVFP4, NVFP4),
    "W4A8_NVFP4_FP8": (NVFP4, FP8),
}
_CACHE_FORMATS = {"FP8": FP8, "INT8": INT8, "NVFP4": NVFP4}
# What validate/stored/trtllm.py decodes: in any matrix, and in stacks of experts.
_DECODED = ("W8A16", "W4A16", GROUPWISE, "FP8", ROWWISE, "NVFP4")
_DECODED_EXPERTS = ("W8A16", "W4A16", "FP8")
_MATRICES = (
    *("attention.qkv", "attention.dense", "mlp.fc", "mlp.gate", "mlp.proj"),
    *("mlp.shared_expert.fc", "mlp.shared_expert.proj"),
)
_ONE_SCALE = TensorInfo("F32", (1,))


def scheme_of(settings: Quantization) -> Scheme:
    """Return the scheme that a config states. For an unknown quant_algo, only the name is known."""
    algorithm = settings.quant_algo or ""
    family = "W8A8_SQ" if algorithm.startswith("W8A8_SQ") else algorithm
    weights, inputs = _FORMATS.get(family, (None, None))
    if weights and weights.scale_per == "group" and not weights.group_size:
        weights = replace(weights, group_size=settings.group_size)
    cache = _CACHE_FORMATS.get(settings.kv_cache_quant_algo or "")
    return Scheme(settings.quant_algo, weights, inputs, cache)


def is_quantized_matrix(name: str) -> bool:
    return name.endswith(tuple(f".{matrix}.weight" for matrix in _MATRICES))


def unmodelled_quantization(config: CheckpointConfig) -> str | None:
    settings = config.quantization
    algorithm, cache = settings.quant_algo, settings.kv_cache_quant_algo
    if algorithm not in (None, *_DECODED) or cache not in (None, "FP8", "INT8"):
        return f"{cache if algorithm in (None, *_DECODED) else algorithm} quantization"
    if algorithm is None:
        return None
    # A list replaces the default exclusions. Weight-only would then quantize the embedding, and any
    # scheme a mixture's router.
    has_experts = config.moe.num_experts > 1
    allowed = [None] if algorithm in WEIGHT_ONLY_BITS or has_experts else [None, ["lm_head"]]
    faults = {
        f"{algorithm} experts": has_experts and algorithm not in _DECODED_EXPERTS,
        "experts with disable_weight_only_quant_plugin": (
            has_experts and config.other("disable_weight_only_quant_plugin")
        ),
        f"exclude_modules = {settings.exclude_modules}": settings.exclude_modules not in allowed,
        "use_meta_recipe": settings.other("use_meta_recipe"),
        f"groups of {settings.group_size}": (
            algorithm == GROUPWISE and settings.group_size not in GROUP_SIZES
        ),
    }
    return next((fault for fault, applies in faults.items() if applies), None)


def unmodelled_tensors(stored: Mapping[str, TensorInfo]) -> str | None:
    """NVIDIA's converter for Hugging Face folders stores NVFP4 as the loader would leave it."""
    is_tiled = any(name.endswith("_scaling_factor_interleaved") for name in stored)
    return "NVFP4 scales that are already tiled for the kernel" if is_tiled else None


def as_quantized(
    floats: Mapping[str, TensorInfo], config: CheckpointConfig, stored: Mapping[str, TensorInfo]
) -> dict[str, TensorInfo]:
    """Return the tensors that a quantized rank needs, given the float tensors that it would have.

    `stored` are the rank's actual tensors. They show whether weight-only matrices are still floats.
    """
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
    *experts, outputs, inputs = shape
    if settings.quant_algo == "FP8":
        return {
            "weight": TensorInfo("F8_E4M3", shape),
            "weights_scaling_factor": TensorInfo("F32", (*experts, 1)),
            "activation_scaling_factor": _ONE_SCALE,
        }
    if settings.quant_algo == "NVFP4":
        return {
            "weight": TensorInfo("U8", (outputs, inputs // 2)),
            "weights_scaling_factor": TensorInfo("F8_E4M3", (outputs, inputs // 16)),
            "weights_scaling_factor_2": _ONE_SCALE,
            "activation_scaling_factor": _ONE_SCALE,
        }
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
            "weight": TensorInfo("I8", (*experts, inputs, outputs * bits // 8)),
            "per_channel_scale": TensorInfo(dtype, (*experts, outputs)),
        }
    return {"weight": TensorInfo(dtype, shape)}  # for weight-only, the loader quantizes it
