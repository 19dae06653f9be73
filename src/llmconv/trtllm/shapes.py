"""The head sizes, lengths and matrix shapes that TensorRT-LLM's kernels take."""

from math import ceil

from llmconv.errors import InputError
from llmconv.text import listing
from llmconv.trtllm.classes import class_of, graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.quantization import IN_GROUPS, ROWWISE, WEIGHT_ONLY_BITS

_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_HEAD_SIZES_WITH_CAP = (128, 256)


def check_head_size(config: CheckpointConfig) -> None:
    graph = graph_of(config)
    sizes = _HEAD_SIZES_WITH_CAP if graph.caps_attention else _HEAD_SIZES
    if graph.head_size not in sizes:
        condition = "with a soft cap on the scores, " if graph.caps_attention else ""
        raise InputError(
            f"TensorRT-LLM's attention kernels do not take a head size of {graph.head_size}",
            cause=f"{condition}they take {listing(sizes)}",
            fix="serve this model with transformers; no build flag changes the head size",
        )


def check_length(config: CheckpointConfig, max_seq_len: int) -> None:
    """Only ALiBi without windows has nothing that ends at the model's positions."""
    positions = config.max_position_embeddings
    is_unbounded = config.position_embedding_type.startswith("alibi") and not config.windows
    if max_seq_len > positions and not is_unbounded:
        raise InputError(
            f"--max-seq-len {max_seq_len} is more than the model's {positions} positions",
            cause="the checkpoint's position tables and attention windows hold only that far",
            fix=f"build with --max-seq-len {positions} or less; or, if the model was trained for "
            "more, raise max_position_embeddings in its config.json and convert again",
        )


def misfit(config: CheckpointConfig, ranks: int, group_size: int | None = None) -> str | None:
    """The first matrix that the scheme's kernels cannot take, when it is split over `ranks`."""
    algorithm, is_fp8 = config.quantization.quant_algo, False
    if algorithm in IN_GROUPS:
        unit = group_size or config.quantization.group_size
    elif algorithm in WEIGHT_ONLY_BITS and not has_no_plugin(config):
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


def has_no_plugin(config: CheckpointConfig) -> bool:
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
