"""Refuse the pipeline layouts that TensorRT-LLM's runtime gets wrong, and suggest one that works.

All three rules come from reading its source, and none from a run on a GPU.
"""

from collections.abc import Sequence

from llmconv.errors import InputError
from llmconv.text import listing
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.shapes import config_misfit


def check_stages(config: CheckpointConfig, windows: list[int] | None, takes_lora: bool) -> None:
    """Refuse a PP size that breaks the vocabulary's padding, adapters or attention windows.

    `windows` are those that the engine runs with, already capped at its max_seq_len.
    """
    ranks, stages, tokens = config.mapping.tp_size, config.mapping.pp_size, config.vocab_size
    if not pads_alike(tokens, ranks, stages):
        raise InputError(
            f"a vocabulary of {tokens} cannot be served with TP {ranks} and PP {stages}",
            found=f"the head has {tokens + -tokens % ranks} rows, "
            f"and the runtime expects {tokens + -tokens % (ranks * stages)}",
            cause="by TensorRT-LLM's source, the head is padded to a multiple of TP, "
            "but the runtime pads its logits to a multiple of TP x PP",
            fix=_convert_again(config, config.windows or windows, takes_lora),
        )
    if takes_lora:
        require_even_stages(config)
    if windows and not _stages_repeat(windows, config, stages):
        raise InputError(
            f"this model's attention windows would be wrong with PP {stages}",
            found=f"the windows {windows} repeat over {config.num_hidden_layers} layers, and the "
            f"stages start at {listing(layers.start for layers in config.split_into(stages))}",
            cause="the KV cache gives every stage the windows of the first, so a layer would read "
            "freed cache blocks; and a stage that lacks one of the window sizes does not start",
            fix=f"build with --max-seq-len {min(windows)}, or "
            + _convert_again(config, config.windows or windows, takes_lora),
        )


def require_even_stages(config: CheckpointConfig) -> None:
    """Refuse unequal stages. The LoRA plugin needs equal ones, even for requests to the base."""
    layers, stages = config.num_hidden_layers, config.mapping.pp_size
    if layers % stages:
        raise InputError(
            "adapters at run time need pipeline stages of equal size",
            found=f"{layers} layers in {stages} stages",
            cause="TensorRT-LLM's runtime computes a stage's first layer as the stage's number "
            "times its own layer count",
            fix=_convert_again(config, config.windows, takes_lora=True),
        )


def pads_alike(vocab_size: int, tp_size: int, pp_size: int) -> bool:
    """Return whether the LM head's padding (to a multiple of TP) is the runtime's (TP x PP)."""
    return -vocab_size % tp_size == -vocab_size % (tp_size * pp_size)


def window_of_each_layer(windows: Sequence[int], config: CheckpointConfig) -> list[int]:
    return [windows[layer % len(windows)] for layer in range(config.num_hidden_layers)]


def _stages_repeat(windows: Sequence[int], config: CheckpointConfig, stages: int) -> bool:
    """Return whether every stage starts the window pattern anew, and has every window size.

    Attention looks up a window by the layer's index in the model, but the KV cache uses its index
    in the stage. The two must agree.
    """
    by_layer = window_of_each_layer(windows, config)
    shares = (by_layer[layers.start : layers.stop] for layers in config.split_into(stages))
    return all(share == by_layer[: len(share)] and {*share} == {*by_layer} for share in shares)


def _convert_again(config: CheckpointConfig, windows: list[int] | None, takes_lora: bool) -> str:
    """Return a fix that names the working layout nearest in GPU count; on a tie, the smaller."""
    graph, gpus, layers = graph_of(config), config.mapping.world_size, config.num_hidden_layers
    widths = (graph.heads, graph.intermediate, graph.experts.shared_width if graph.experts else 0)
    tp_sizes = [1] + [
        ranks
        for ranks in range(2, graph.heads + 1)
        if not any(width % ranks for width in widths)
        and (graph.kv_heads % ranks == 0 or ranks % graph.kv_heads == 0)
        # The expert kernel needs a width that is a multiple of 8.
        and not (graph.experts and graph.intermediate // ranks % 8)
        and not config_misfit(config, ranks)
    ]

    def works(ranks: int, stages: int) -> bool:
        return (
            pads_alike(config.vocab_size, ranks, stages)
            and not (takes_lora and layers % stages)
            and (not windows or _stages_repeat(windows, config, stages))
        )

    def distance(layout: tuple[int, int]) -> tuple[int, int, int]:
        ranks, stages = layout
        return abs(ranks * stages - gpus), ranks * stages, stages

    layouts = [(ranks, stages) for ranks in tp_sizes for stages in range(1, layers + 1)]
    ranks, stages = next(layout for layout in sorted(layouts, key=distance) if works(*layout))
    return f"convert again with --tp-size {ranks} --pp-size {stages}"
