"""Check that a quantized checkpoint can be built, whichever converter wrote it."""

from itertools import product

from llmconv.build.flags import Flags
from llmconv.errors import InputError, MachineError
from llmconv.events import note, warn
from llmconv.kernels import GROUP_SIZES, HOPPER_SM
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.classes import class_of, graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.quantization import GROUPWISE, IN_GROUPS, ROWWISE, WEIGHT_ONLY_BITS
from llmconv.trtllm.shapes import config_misfit, has_no_plugin
from llmconv.trtllm.stages import pads_alike

_ATTENTION_IN_16_BITS: Flags = {
    "--use_fp8_context_fmha": ["disable"],
    "--use_paged_context_fmha": ["disable"],
}


def check_scheme(config: CheckpointConfig, flags: Flags) -> None:
    algorithm, group_size = config.quantization.quant_algo, config.quantization.group_size
    if algorithm and config.dtype == "float32":
        raise InputError(
            f"{algorithm} cannot be built from a float32 checkpoint",
            cause="the quantized kernels take only 16-bit activations",
            fix="convert again with --dtype float16 or bfloat16",
        )
    if algorithm in IN_GROUPS and group_size not in GROUP_SIZES:
        raise InputError(
            f"TensorRT-LLM's kernels do not take groups of {group_size}",
            fix="quantize again with --group-size 64 or 128",
        )
    if algorithm and graph_of(config).experts:
        _check_experts(config, flags)
    if found := config_misfit(config, config.mapping.tp_size, 0, config.mapping.expert_groups):
        raise InputError(
            f"this checkpoint's shapes do not suit {algorithm} with TP {config.mapping.tp_size}",
            found=found,
            cause="TensorRT-LLM's kernels take no other sizes, and its loader does not pad them",
            fix=_what_fits(config),
        )
    if algorithm == ROWWISE:
        _check_rowwise(config, flags)
    if algorithm == "NVFP4" and flags.get("--lora_plugin", ["disable"]) != ["disable"]:
        raise InputError(
            "NVFP4 takes no adapters at run time, which --lora_plugin asks for",
            fix="merge the adapter, or convert again with `llmconv convert --quantize fp8`",
        )


def stored_layout(checkpoint: Checkpoint) -> str | None:
    """Return the GPUs that NVIDIA's converter ordered the weights for. None if any GPU will do."""
    config, rank = checkpoint.config, checkpoint.ranks[0]
    algorithm = config.quantization.quant_algo
    bits = WEIGHT_ONLY_BITS.get(algorithm or "")
    codes = [info for info in rank.tensors.values() if info.dtype == "I8"]
    is_gptq = algorithm == "W4A16_GPTQ" and any(name.endswith(".zero") for name in rank.tensors)
    if not (is_gptq or (bits and codes and not has_no_plugin(config))):
        return None
    from llmconv.trtllm import kernel_layouts  # imports torch, which other builds do not need

    if bits and (layout := kernel_layouts.proven(rank, bits)):
        return layout
    raise InputError(
        f"{checkpoint.folder.label} stores its {algorithm} weights for a GPU that it does not name",
        cause="Hopper's kernels read quantized weights in a different order from other GPUs', and "
        "the wrong order silently computes garbage; these weights do not show their order",
        fix="convert the float model with `llmconv convert --quantize`, "
        "so that the build orders the weights for its own GPU",
    )


def attention_defaults(config: CheckpointConfig, flags: Flags) -> Flags:
    """Return the flags that keep soft-capped attention in 16 bits. Empty if none are needed."""
    if not _caps_fp8_attention(config, flags):
        return {}
    note("prompts' attention stays in 16 bits: only Hopper has an FP8 kernel with a soft cap")
    return _ATTENTION_IN_16_BITS


def require_attention_kernel(config: CheckpointConfig, flags: Flags, gpu: str, sm: int) -> None:
    """Refuse soft-capped attention in FP8 on any GPU but Hopper."""
    if sm != HOPPER_SM and _caps_fp8_attention(config, flags):
        raise MachineError(
            f"the {gpu} has no FP8 attention kernel with a soft cap",
            fix=f"leave out {' and '.join(_ATTENTION_IN_16_BITS)}, or build on an H100 or H200",
        )


def _caps_fp8_attention(config: CheckpointConfig, flags: Flags) -> bool:
    return graph_of(config).caps_attention and _attends_in_fp8(config, flags)


def _attends_in_fp8(config: CheckpointConfig, flags: Flags) -> bool:
    """Return whether prompts' attention will run in FP8.

    trtllm-build overrides two of its own flags, depending on how weights and cache are quantized.
    """
    weights, cache = config.quantization.quant_algo, config.quantization.kv_cache_quant_algo
    fused, paged, in_fp8 = (
        flags.get(flag) != ["disable"]
        for flag in ("--context_fmha", "--use_paged_context_fmha", "--use_fp8_context_fmha")
    )
    if not fused or weights not in ("FP8", "NVFP4", "W4A8_AWQ") or cache == "INT8":
        return False
    return (paged or in_fp8) if cache else (in_fp8 and not paged)


def warn_of_prompt_attention(config: CheckpointConfig, flags: Flags) -> None:
    weights, cache = config.quantization.quant_algo, config.quantization.kv_cache_quant_algo
    is_paged = ["disable"] not in map(flags.get, ("--context_fmha", "--use_paged_context_fmha"))
    if _attends_in_fp8(config, flags):
        warn(
            "this engine will compute its prompts' attention in FP8 too, which costs some more "
            "accuracy; to keep it in 16 bits, without KV block reuse, pass "
            "-- --use_fp8_context_fmha disable --use_paged_context_fmha disable "
            "(in a recipe, as build.extra_args)"
        )
    elif cache and is_paged:
        warn(
            f"with an {cache} KV cache and {weights or config.dtype} weights, trtllm-build turns "
            "off paged context attention, so expect no KV block reuse and no chunked prompts"
        )


def _what_fits(config: CheckpointConfig) -> str:
    """Return the fix: the most ranks, up to the checkpoint's own, on which the shapes fit."""
    ranks, in_groups = config.mapping.tp_size, config.quantization.quant_algo in IN_GROUPS
    experts, stages = graph_of(config).experts, config.mapping.pp_size
    sizes = (config.quantization.group_size, *GROUP_SIZES) if in_groups else (0,)
    for fewer in _divisors(ranks)[::-1]:
        groups = [n for n in _divisors(fewer) if experts.count % n == 0] if experts else [1]
        for count, size in product(groups, sizes):
            if not config_misfit(config, fewer, size, count):
                flags = f"--tp-size {fewer}" + (f" --moe-ep-size {count}" if experts else "")
                flags += "" if pads_alike(config.vocab_size, fewer, stages) else " --pp-size 1"
                is_regrouped = size not in (0, config.quantization.group_size)
                return f"convert again with {flags}" + f" --group-size {size}" * is_regrouped
    return "convert again with another scheme; `llmconv inspect MODEL --gpu NAME` shows which fit"


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _check_experts(config: CheckpointConfig, flags: Flags) -> None:
    graph, settings = graph_of(config), config.quantization
    algorithm, has_shared = settings.quant_algo, graph.experts and graph.experts.shared_width
    if flags.get("--moe_plugin") == ["disable"]:
        raise InputError(
            "quantized experts need the MoE plugin", fix="leave out --moe_plugin disable"
        )
    obstacles = {
        "TensorRT-LLM's experts do not take FP8 by row": algorithm == ROWWISE,
        "TensorRT-LLM's FP8 experts take no biases": algorithm == "FP8" and graph.mlp_bias,
        "the class with a shared expert does not take weights in groups": (
            has_shared and algorithm in IN_GROUPS
        ),
        "the plugin recognises groups only by has_zero_point or pre_quant_scale; both are off": (
            algorithm == GROUPWISE and not (settings.has_zero_point or settings.pre_quant_scale)
        ),
        "with TP above 1, the engine would silently add the shared expert once for each rank": (
            has_shared and algorithm == "NVFP4" and config.mapping.tp_size > 1
        ),
    }
    if cause := next((cause for cause, applies in obstacles.items() if applies), None):
        raise InputError(
            f"{algorithm} cannot be built for this mixture of experts",
            cause=cause,
            fix="convert again with `llmconv convert --quantize fp8`, or in 16 bits",
        )


def _check_rowwise(config: CheckpointConfig, flags: Flags) -> None:
    graph = graph_of(config)
    obstacles = {
        "the rowwise attention module does not take the arguments of this class": (
            config.architecture.startswith("Qwen")
        ),
        "the rowwise attention module would drop this model's scale of the scores": (
            graph.q_scaling != 1
        ),
        "FP8 rowwise takes no adapters at run time, which --lora_plugin asks for": (
            flags.get("--lora_plugin", ["disable"]) != ["disable"]
        ),
    }
    if cause := next((cause for cause, applies in obstacles.items() if applies), None):
        raise InputError(
            f"FP8 rowwise cannot be built for this {config.architecture}",
            cause=cause,
            fix="convert again with `llmconv convert --quantize fp8`",
        )
    if class_of(config) and not graph.rms:
        warn(
            f"FP8 rowwise failed to build for {config.architecture} in TensorRT-LLM 0.17, and is "
            "untested since; `llmconv convert --quantize fp8` is the safer choice"
        )
