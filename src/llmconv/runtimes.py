"""Which Hugging Face folders TensorRT-LLM's PyTorch backend and vLLM load, and on which GPUs.

Every function takes config.json and hf_quant_config.json (the side header, or None) as parsed
JSON, so it can judge a folder that is not written yet. The facts are from the source of
TensorRT-LLM 1.3.0rc3 and vLLM 0.32.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from llmconv.kernels import GROUP_SIZES, HOPPER_SM, OLDEST_SM, is_blackwell_server
from llmconv.text import command, in_words

Json = dict[str, Any]

RUNTIMES = ("trtllm", "vllm")
RUNTIME_NAMES = {"trtllm": "TensorRT-LLM's PyTorch backend", "vllm": "vLLM"}

# The classes that generate text, as this release registers them. Later releases add more.
TRTLLM_RELEASE = "1.3.0rc3"
_CAUSAL = """
    DeciLM DeepseekV3 DeepseekV32 Exaone4 ExaoneMoE Gemma3 Glm4Moe GptOss HCXVision HunYuanDenseV1
    HunYuanMoEV1 Llama MiniMaxM2 Mistral MistralLarge3 Mixtral Nemotron NemotronH Phi3 Phi4MM Qwen2
    Qwen2Moe Qwen3 Qwen3Moe Qwen3Next SeedOss Starcoder2
"""
_MULTIMODAL = (
    "Gemma3 Llama4 LlavaNext Mistral3 Mllama Pixtral Qwen2VL Qwen2_5_VL Qwen3VL Qwen3VLMoe"
)
TRTLLM_ARCHITECTURES = frozenset(
    [f"{name}ForCausalLM" for name in _CAUSAL.split()]
    + [f"{name}ForConditionalGeneration" for name in _MULTIMODAL.split()]
)
# vLLM runs most classes that it lacks through transformers, so only the exceptions are listed.
_LACKING = """
    Bamba Bart BigBird BigBirdPegasus BioGpt Blenderbot BlenderbotSmall Blt CodeGen CpmAnt Git
    GPTNeo GPTNeoXJapanese Marian MBart MegatronBert MiniMax MPT Mpt Mvp Pegasus PLBart ProphetNet
    RemBert RoFormer Rwkv TrOCR Whisper XGLM xLSTM Zamba
"""
_NOT_IN_VLLM = frozenset(f"{name}ForCausalLM" for name in _LACKING.split())
_NO_FLOAT16_IN_VLLM = ("gemma2", "gemma3", "gemma3_text", "glm4", "plamo2")

_FP8, _FP8_ROWS, _FP8_BLOCKS = "FP8 per tensor", "FP8 per row", "FP8 in blocks"
_NVFP4, _MXFP4, _INT4, _INT8 = "NVFP4", "MXFP4", "INT4", "INT8"
_MODELOPT, _COMPRESSED = "modelopt", "compressed-tensors"
_MODELOPT_SCHEMES = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_ROWS,
    "fp8_pb_wo": _FP8_BLOCKS,
    "NVFP4": _NVFP4,
    "W4A16_AWQ": _INT4,
}

# For each container and scheme that a runtime loads, whether it also loads quantized experts.
_LOADS_EXPERTS = {
    "trtllm": {
        (_MODELOPT, _FP8): True,
        (_MODELOPT, _FP8_ROWS): False,
        (_MODELOPT, _FP8_BLOCKS): False,
        (_MODELOPT, _NVFP4): True,
        (_MODELOPT, _INT4): False,
        (_COMPRESSED, _FP8_BLOCKS): False,  # it skips the experts' scales, without an error
        ("fp8", _FP8_BLOCKS): True,
        ("mxfp4", _MXFP4): True,
    },
    "vllm": {
        (_MODELOPT, _FP8): True,
        (_MODELOPT, _FP8_ROWS): False,
        (_MODELOPT, _FP8_BLOCKS): False,
        (_MODELOPT, _NVFP4): True,
        **{(_COMPRESSED, s): True for s in (_FP8, _FP8_ROWS, _FP8_BLOCKS, _NVFP4, _INT4, _INT8)},
        ("fp8", _FP8): True,
        ("fp8", _FP8_BLOCKS): True,
        ("mxfp4", _MXFP4): True,
        ("gptq", _INT4): True,
        ("awq", _INT4): True,
    },
}
_VLLM_GROUP_SIZES = (32, 64, 128)

_TURING_SM, _ADA_SM, _BLACKWELL_SM = 75, 89, 100
_GENERATIONS = {
    "Turing": _TURING_SM,
    "Ampere": OLDEST_SM,
    "Ada": _ADA_SM,
    "Hopper": HOPPER_SM,
    "data-center Blackwell": _BLACKWELL_SM,
    "desktop Blackwell": 120,
}
# The first GPU that multiplies in the scheme's own type. Before it, vLLM quantizes only weights.
_NATIVE_FROM = {_FP8: _ADA_SM, _FP8_ROWS: _ADA_SM, _FP8_BLOCKS: _ADA_SM, _NVFP4: _BLACKWELL_SM}


@dataclass(frozen=True)
class _Storage:
    """How a folder's weights are stored, by the header that one runtime reads."""

    container: str
    scheme: str
    settings: Json  # the part of the header that describes the weights

    def __str__(self) -> str:
        return f"{self.scheme} in the {self.container} format"


@dataclass(frozen=True)
class LengthLimit:
    """The longest sequence for which the PyTorch backend computes the same model, and why."""

    tokens: int
    cause: str


def obstacle(
    runtime: str,
    config: Json,
    side_header: Json | None,
    has_experts: bool,
    *,
    tp_size: int = 1,
    largest_cache_scale: float = 1,
    architectures: Container[str] = TRTLLM_ARCHITECTURES,
) -> str | None:
    """Return why the runtime would refuse the folder or compute it wrongly. None if all is right.

    `largest_cache_scale` is the largest of the stored scales of an FP8 KV cache. `architectures`
    are the classes that TensorRT-LLM has.
    """
    storage = _storage(runtime, config, side_header)
    if runtime == "trtllm":
        reason = (
            _trtllm_model_obstacle(config, architectures)
            or _storage_obstacle(runtime, storage, has_experts)
            or _trtllm_storage_obstacle(config, side_header, storage, tp_size, largest_cache_scale)
        )
    else:
        reason = _vllm_obstacle(config, storage) or _storage_obstacle(runtime, storage, has_experts)
    return reason and f"{RUNTIME_NAMES[runtime]} {reason}"


def runs_on(runtime: str, config: Json, side_header: Json | None, sm: int) -> bool:
    """Return whether the runtime has kernels for the folder on a GPU of this compute capability."""
    storage = _storage(runtime, config, side_header)
    scheme = storage and storage.scheme
    if runtime == "vllm":
        is_modelopt_fp8 = storage and storage.container == _MODELOPT and scheme != _NVFP4
        needs_ampere = _dtype(config) == "bfloat16" or is_modelopt_fp8 or scheme == _MXFP4
        return sm >= (OLDEST_SM if needs_ampere else _TURING_SM)
    if scheme == _FP8_ROWS:
        return sm == HOPPER_SM
    if scheme == _FP8_BLOCKS:
        return sm == HOPPER_SM or is_blackwell_server(sm)
    if scheme == _INT4:
        return OLDEST_SM <= sm <= HOPPER_SM or is_blackwell_server(sm)
    return sm >= {**_NATIVE_FROM, _MXFP4: HOPPER_SM}.get(scheme or "", OLDEST_SM)


def gpus_for(runtime: str, config: Json, side_header: Json | None) -> str:
    """Name the GPUs that run the folder, such as "Ada, Hopper and Blackwell"."""
    storage = _storage(runtime, config, side_header)
    native_from = _NATIVE_FROM.get(storage.scheme, 0) if storage else 0
    fit = [name for name, sm in _GENERATIONS.items() if runs_on(runtime, config, side_header, sm)]
    native = [name for name in fit if _GENERATIONS[name] >= native_from]
    older = [name for name in fit if name not in native]
    if "desktop Blackwell" in native:
        native[-2:] = ["Blackwell"]
    return in_words(native) + (f"; weights only on {in_words(older)}" if older else "")


def trtllm_length_limit(config: Json) -> LengthLimit | None:
    """Return the length beyond which the PyTorch backend computes another model, if there is one.

    vLLM needs no limit. It applies windows, and by default stops at LongRoPE's original length.
    """
    text, limits = _text_config(config), []
    positions = text.get("max_position_embeddings")
    if (window := _ignored_window(text)) and not (
        isinstance(positions, int) and window >= positions
    ):
        limits.append(LengthLimit(window, "it ignores this model's sliding window"))
    rope = _section(text, "rope_scaling") or _section(text, "rope_parameters")
    if "short_factor" in rope:
        key = "original_max_position_embeddings"
        original = text.get(key) or rope.get(key) or 4096
        limits.append(LengthLimit(original, "it uses one LongRoPE table for every request"))
    return min(limits, key=lambda limit: limit.tokens, default=None)


def serve_command(
    folder: str,
    config: Json,
    side_header: Json | None,
    has_experts: bool,
    *,
    runtimes: Sequence[str] = RUNTIMES,
    largest_cache_scale: float = 1,
) -> str | None:
    """Return the command of the first runtime that serves the folder rightly. None if none does."""
    for runtime in runtimes:
        scale = largest_cache_scale
        if not obstacle(runtime, config, side_header, has_experts, largest_cache_scale=scale):
            return command_for(runtime, folder, config)
    return None


def command_for(runtime: str, folder: str, config: Json, tp_size: int = 1) -> str:
    """Return the command that serves a folder in a runtime that is known to load it."""
    folder = f"./{folder}" if folder.startswith("-") else folder
    if runtime == "vllm":
        ranks = ["--tensor-parallel-size", tp_size] if tp_size > 1 else []
        return command("vllm", "serve", folder, *ranks)
    limit = trtllm_length_limit(config)
    length = ["--max_seq_len", limit.tokens] if limit else []
    return command(
        "trtllm-serve", folder, *length, *(["--tp_size", tp_size] if tp_size > 1 else [])
    )


def _storage(runtime: str, config: Json, side_header: Json | None) -> _Storage | None:
    """Read the header that the runtime reads. The two look for theirs in opposite orders."""
    inline = _section(config, "quantization_config")
    if side_header is not None and (runtime == "trtllm" or not inline):
        return _modelopt_storage(_section(side_header, "quantization"))
    if not inline:
        return None
    container = str(inline.get("quant_method"))
    if container == _MODELOPT:
        return _modelopt_storage(inline)
    if container == _COMPRESSED:
        groups = _section(inline, "config_groups")
        weights = _section(_section(groups, next(iter(groups), "")), "weights")
        return _Storage(container, _compressed_scheme(weights), weights)
    if container == "fp8":
        return _Storage(container, _FP8_BLOCKS if inline.get("weight_block_size") else _FP8, inline)
    scheme = _MXFP4 if container == "mxfp4" else f"INT{inline.get('bits', '')}"
    return _Storage(container, "quantized weights" if scheme == "INT" else scheme, inline)


def _modelopt_storage(settings: Json) -> _Storage:
    algorithm = str(settings.get("quant_algo") or "a KV cache alone")
    return _Storage(_MODELOPT, _MODELOPT_SCHEMES.get(algorithm, algorithm), settings)


def _compressed_scheme(weights: Json) -> str:
    bits, strategy = weights.get("num_bits"), str(weights.get("strategy"))
    if weights.get("type") != "float":
        return f"INT{bits}"
    if bits == 4:
        return _NVFP4 if weights.get("group_size") == 16 else _MXFP4
    return {"tensor": _FP8, "channel": _FP8_ROWS, "block": _FP8_BLOCKS}.get(
        strategy, "FP8 in groups"
    )


def _storage_obstacle(runtime: str, storage: _Storage | None, has_experts: bool) -> str | None:
    if storage is None:
        return None
    loads_experts = _LOADS_EXPERTS[runtime].get((storage.container, storage.scheme))
    if loads_experts is None:
        return f"does not load {storage}"
    if has_experts and not loads_experts:
        return f"does not load a mixture of experts as {storage}"
    return None


def _trtllm_model_obstacle(config: Json, architectures: Container[str]) -> str | None:
    if (name := architecture(config)) not in architectures:
        return f"has no {name}" if name else "needs the `architectures` key in config.json"
    if _dtype(config) == "float32":
        return "keeps the folder's float32, and its kernels take only 16-bit floats"
    rope = _section(_text_config(config), "rope_parameters")
    if any(isinstance(value, dict) for value in rope.values()):
        return "refuses a config.json that sets rope_parameters by layer type"
    return None


def _trtllm_storage_obstacle(
    config: Json,
    side_header: Json | None,
    storage: _Storage | None,
    tp_size: int,
    largest_cache_scale: float,
) -> str | None:
    if storage is None:
        return None
    settings, scheme = storage.settings, storage.scheme
    if storage.container == _MODELOPT and side_header is None:
        return "reads the modelopt format only from hf_quant_config.json, which is missing"
    if scheme == _FP8_BLOCKS:
        block = settings.get("weight_block_size") or settings.get("block_structure") or [128, 128]
        if block not in ([128, 128], (128, 128)):
            return f"takes FP8 only in blocks of [128, 128], not {block}"
        if _dtype(config) != "bfloat16":
            return f"takes {scheme} only for a bfloat16 model"
    if architecture(config) == "Phi3ForCausalLM" and scheme not in (_FP8, _NVFP4):
        return f"cannot split Phi-3's fused matrices in {scheme}"
    if scheme == _INT4 and settings.get("group_size") not in GROUP_SIZES:
        return f"takes INT4 only in groups of {in_words(GROUP_SIZES)}"
    if scheme == _INT4 and settings.get("has_zero_point"):
        return "takes INT4 only without zero points"
    if settings.get("kv_cache_quant_algo") == "FP8" and largest_cache_scale > 1:
        return "ignores the scales of an FP8 KV cache, and would clip this model's keys or values"
    kv_heads = _text_config(config).get("num_key_value_heads")
    copies_scales = scheme == _FP8_BLOCKS and architecture(config) == "Qwen3MoeForCausalLM"
    has_row_scales = scheme in (_INT4, _FP8_ROWS, _FP8_BLOCKS)
    if isinstance(kv_heads, int) and tp_size > kv_heads and has_row_scales and not copies_scales:
        return f"cannot split {scheme} over more GPUs than the model's {kv_heads} KV heads"
    return None


def _vllm_obstacle(config: Json, storage: _Storage | None) -> str | None:
    if not (name := architecture(config)):
        return "needs the `architectures` key in config.json"
    if name in _NOT_IN_VLLM:
        return f"has no {name}"
    if config.get("model_type") in _NO_FLOAT16_IN_VLLM and _dtype(config) == "float16":
        return f"refuses a {config['model_type']} model in float16"
    form = storage and (storage.container, storage.scheme)
    if name == "Mistral3ForConditionalGeneration" and form == ("fp8", _FP8_BLOCKS):
        return f"takes the scales of {name} for those of {_FP8}, and fails to load them"
    if storage and form == (_COMPRESSED, _INT4):
        if storage.settings.get("actorder") == "group":
            return "refuses INT4 whose groups are reordered (actorder: group)"
        if storage.settings.get("group_size") not in (*_VLLM_GROUP_SIZES, None, -1):
            return f"takes INT4 only in groups of {in_words(_VLLM_GROUP_SIZES)}"
    return None


def _ignored_window(config: Json) -> int | None:
    """Return the sliding window that transformers applies, and the PyTorch backend does not."""
    model_type, kinds = str(config.get("model_type")), config.get("layer_types")
    if isinstance(kinds, list) and "sliding_attention" not in kinds:
        return None
    if model_type.startswith("qwen"):
        first_limited, layers = config.get("max_window_layers"), config.get("num_hidden_layers")
        is_past_the_layers = isinstance(first_limited, int) and first_limited >= (layers or 0)
        limits_no_layer = kinds is None and is_past_the_layers and "moe" not in model_type
        if limits_no_layer or not config.get("use_sliding_window"):
            return None
    elif model_type not in ("mistral", "ministral", "mixtral", "phi3", "phi4mm"):
        return None
    default = 4096 if model_type.startswith(("qwen", "mistral", "ministral")) else None
    window = config.get("sliding_window", default)
    return window if isinstance(window, int) else None


def architecture(config: Json) -> str:
    """Return the class that both runtimes choose the model by, or "" if the config names none."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _dtype(config: Json) -> str | None:
    configs = (config, _text_config(config))
    stated = (each.get(key) for each in configs for key in ("dtype", "torch_dtype"))
    return next(filter(None, stated), None)


def _text_config(config: Json) -> Json:
    return _section(config, "text_config") or config


def _section(document: Json, key: str) -> Json:
    section = document.get(key)
    return section if isinstance(section, dict) else {}
