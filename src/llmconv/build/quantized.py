"""What can be built from a quantized checkpoint, whichever converter wrote it."""

from math import ceil

from llmconv.build.flags import Flags
from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.classes import class_of, graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.quantization import ROWWISE, WEIGHT_ONLY_BITS

_IN_GROUPS = ("W4A16_AWQ", "W4A16_GPTQ", "W4A8_AWQ")
_GROUP_SIZES = (64, 128)


def check_scheme(config: CheckpointConfig, flags: Flags) -> None:
    algorithm, group_size = config.quantization.quant_algo, config.quantization.group_size
    if algorithm and config.dtype == "float32":
        raise InputError(
            f"{algorithm} cannot be built from a float32 checkpoint",
            cause="the quantized kernels take only 16-bit activations",
            fix="convert again with --dtype float16 or bfloat16",
        )
    if algorithm in _IN_GROUPS and group_size not in _GROUP_SIZES:
        raise InputError(
            f"TensorRT-LLM's kernels do not take groups of {group_size}",
            fix="quantize again with --group-size 64 or 128",
        )
    if found := misfit(config, config.mapping.tp_size):
        raise InputError(
            f"this checkpoint's shapes do not suit {algorithm} with TP {config.mapping.tp_size}",
            found=found,
            cause="TensorRT-LLM's kernels take no other sizes, and its loader does not pad them",
            fix=_what_fits(config),
        )
    if algorithm == ROWWISE:
        _check_rowwise(config, flags)


def misfit(config: CheckpointConfig, ranks: int, group_size: int | None = None) -> str | None:
    """The first matrix that the scheme's kernels cannot take, when it is split over `ranks`."""
    algorithm, is_fp8 = config.quantization.quant_algo, False
    if algorithm in _IN_GROUPS:
        unit = group_size or config.quantization.group_size
    elif algorithm in WEIGHT_ONLY_BITS and not _has_no_plugin(config):
        unit = 64
    elif algorithm in ("FP8", ROWWISE):
        unit, is_fp8 = 16, True
    else:
        return None
    for name, (split, whole) in _matrices(config, ranks).items():
        # The integer kernels' layers pad both sides of the unsplit matrix, as if both were split.
        for side, multiple in ((split, unit * ranks), (whole, unit if is_fp8 else unit * ranks)):
            if side % multiple:
                return f"{name} has a side of {side}, which is not a multiple of {multiple}"
    return None


def warn_of_stored_layout(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    algorithm, tensors = config.quantization.quant_algo, checkpoint.ranks[0].tensors
    has_codes = any(info.dtype == "I8" for info in tensors.values())
    laid_out = algorithm in WEIGHT_ONLY_BITS and has_codes and not _has_no_plugin(config)
    if laid_out or algorithm == "W4A16_GPTQ":
        warn(
            f"{checkpoint.folder.label} stores its {algorithm} weights in the layout of the GPU "
            "that converted them, and does not say which. Hopper's differs from the others', and "
            "a wrong one computes garbage without an error: validate the engine, or convert "
            "again with `llmconv convert --quantize`, whose output suits every GPU"
        )


def warn_of_prompt_attention(config: CheckpointConfig, flags: Flags) -> None:
    """trtllm-build overrides two of its own flags, by the weights' and the cache's schemes."""
    weights, cache = config.quantization.quant_algo, config.quantization.kv_cache_quant_algo
    fused, paged, in_fp8 = (
        flags.get(flag) != ["disable"]
        for flag in ("--context_fmha", "--use_paged_context_fmha", "--use_fp8_context_fmha")
    )
    if not fused:
        return
    if weights == "FP8" and cache != "INT8":
        if (paged or in_fp8) if cache else (in_fp8 and not paged):
            warn(
                "this engine will compute its prompts' attention in FP8 too, which costs some more "
                "accuracy; to keep it in 16 bits, without KV block reuse, pass "
                "-- --use_fp8_context_fmha disable --use_paged_context_fmha disable "
                "(in a recipe, as build.extra_args)"
            )
    elif cache and paged:
        warn(
            f"with an {cache} KV cache and {weights or config.dtype} weights, trtllm-build turns "
            "off paged context attention, so expect no KV block reuse and no chunked prompts"
        )


def _has_no_plugin(config: CheckpointConfig) -> bool:
    """Plain int8, which TensorRT multiplies itself."""
    return bool(config.other("disable_weight_only_quant_plugin"))


def _matrices(config: CheckpointConfig, ranks: int) -> dict[str, tuple[int, int]]:
    """Of each unsplit matrix, the side that the ranks share and the other. Only those we know."""
    if class_of(config) is None:
        return {}
    graph, hidden = graph_of(config), config.hidden_size
    queries = graph.heads * graph.head_size
    keys = ceil(graph.kv_heads / ranks) * ranks * graph.head_size  # with their copies
    matrices = {"attention.qkv": (queries + 2 * keys, hidden), "attention.dense": (queries, hidden)}
    return matrices if graph.experts else matrices | {"mlp.proj": (graph.intermediate, hidden)}


def _what_fits(config: CheckpointConfig) -> str:
    ranks, in_groups = config.mapping.tp_size, config.quantization.quant_algo in _IN_GROUPS
    for fewer in (size for size in range(ranks, 0, -1) if ranks % size == 0):
        if not misfit(config, fewer, min(_GROUP_SIZES)):
            finer = " --group-size 64" if in_groups and misfit(config, fewer) else ""
            return f"convert again with --tp-size {fewer}{finer}"
    return "convert again with another scheme; `llmconv inspect MODEL --gpu NAME` shows which fit"


def _check_rowwise(config: CheckpointConfig, flags: Flags) -> None:
    graph = graph_of(config)
    obstacles = {
        "the attention that it swaps in does not take the arguments of this class": (
            config.architecture.startswith("Qwen")
        ),
        "the attention that it swaps in would drop this model's scale of the scores": (
            graph.q_scaling != 1
        ),
        "it takes no adapters at run time, which --lora_plugin asks for": (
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
