"""What pipeline stages rule out."""

from llmconv.build.flags import Flags, gathers_context_logits
from llmconv.build.quantized import misfit
from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.engine import WAITS_FOR_LOGITS, pads_alike


def check_stages(config: CheckpointConfig, flags: Flags) -> None:
    ranks, stages, tokens = config.mapping.tp_size, config.mapping.pp_size, config.vocab_size
    if stages == 1:
        return
    if not pads_alike(tokens, ranks, stages):
        raise InputError(
            f"a vocabulary of {tokens} cannot be served with TP {ranks} and PP {stages}",
            found=f"the head has {tokens + -tokens % ranks} rows, "
            f"and the runtime expects {tokens + -tokens % (ranks * stages)}",
            cause="by TensorRT-LLM's source, the head is padded to a multiple of TP, "
            "and the runtime's logits to one of TP x PP",
            fix="convert again with --tp-size {} --pp-size {}".format(*_nearest_layout(config)),
        )
    if gathers_context_logits(flags):
        raise InputError(
            "an engine with pipeline stages cannot gather context logits",
            cause=WAITS_FOR_LOGITS,
            fix="leave out --gather-context-logits and --gather_all_token_logits, "
            "or convert again with --pp-size 1",
        )
    if "--gather_generation_logits" in flags:
        warn("an engine with pipeline stages may hang when it gathers logits; leave that flag out")


def _nearest_layout(config: CheckpointConfig) -> tuple[int, int]:
    """Of those that work, the nearest in its number of GPUs; of two as near, the smaller."""
    graph, gpus = graph_of(config), config.mapping.world_size
    widths = (graph.heads, graph.intermediate, graph.experts.shared_width if graph.experts else 0)
    layouts = [
        (ranks, stages)
        for ranks in range(1, graph.heads + 1)
        if not any(width % ranks for width in widths)
        and (graph.kv_heads % ranks == 0 or ranks % graph.kv_heads == 0)
        and not (ranks > 1 and misfit(config, ranks))
        for stages in range(1, config.num_hidden_layers + 1)
        if pads_alike(config.vocab_size, ranks, stages)
    ]

    def distance(layout: tuple[int, int]) -> tuple[int, int, int]:
        ranks, stages = layout
        return abs(ranks * stages - gpus), ranks * stages, stages

    return min(layouts, key=distance)
