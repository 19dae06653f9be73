"""The head sizes, lengths and matrix shapes that TensorRT-LLM's kernels take."""

from math import ceil

from llmconv.errors import InputError
from llmconv.kernels import Kernels, SplitMatrix, expert_misfit, misfit
from llmconv.text import listing
from llmconv.trtllm.classes import class_of, graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.quantization import WEIGHT_ONLY_BITS, scheme_of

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
    """Refuse a length beyond the model's positions. Only ALiBi without windows has no limit."""
    positions = config.max_position_embeddings
    is_unbounded = config.position_embedding_type.startswith("alibi") and not config.windows
    if max_seq_len > positions and not is_unbounded:
        raise InputError(
            f"--max-seq-len {max_seq_len} is more than the model's {positions} positions",
            cause="the checkpoint's position tables and attention windows end at that length",
            fix=f"build with --max-seq-len {positions} or less; or, if the model was trained for "
            "more, raise max_position_embeddings in its config.json and convert again",
        )


def config_misfit(
    config: CheckpointConfig, ranks: int, group_size: int = 0, expert_groups: int = 1
) -> str | None:
    """Describe the first matrix that the kernels cannot take on so many ranks. None if all fit."""
    scheme = scheme_of(config.quantization)
    if class_of(config) is None:
        return None
    scheme = scheme.in_groups_of(group_size or scheme.group_size)
    graph, hidden = graph_of(config), config.hidden_size
    if graph.experts:
        count, slices = graph.experts.count // expert_groups, max(1, ranks // expert_groups)
        if found := expert_misfit(scheme, count, hidden, graph.intermediate // slices):
            return found
    if scheme.name in WEIGHT_ONLY_BITS and has_no_plugin(config):
        return None
    queries = graph.heads * graph.head_size
    keys = ceil(graph.kv_heads / ranks) * ranks * graph.head_size
    matrices = [
        SplitMatrix("attention.qkv", (queries + 2 * keys, hidden), 0, graph.kv_heads < ranks),
        SplitMatrix("attention.dense", (hidden, queries), 1),
    ]
    # An MLP's first matrices fit wherever its last one does.
    if not graph.experts:
        matrices.append(SplitMatrix("mlp.proj", (hidden, graph.intermediate), 1))
    elif width := graph.experts.shared_width:
        matrices.append(SplitMatrix("mlp.shared_expert.proj", (hidden, width), 1))
    return misfit(scheme, matrices, ranks)


def kernels_for(config: CheckpointConfig) -> Kernels:
    graph = graph_of(config)
    return Kernels(scheme_of(config.quantization), graph.caps_attention, bool(graph.experts))


def has_no_plugin(config: CheckpointConfig) -> bool:
    """Return whether TensorRT multiplies weight-only matrices itself, without the plugin."""
    return bool(config.other("disable_weight_only_quant_plugin"))
