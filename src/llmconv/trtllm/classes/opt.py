"""OPT. Follows tensorrt_llm/models/opt/model.py."""

from dataclasses import replace

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


class Keys(Section):
    do_layer_norm_before: bool = False


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    return replace(
        plain_graph(config, reads_head_size=False).with_fixed_epsilon(),
        kv_heads=config.num_attention_heads,
        block="sequential" if keys.do_layer_norm_before else "post_norm",
        final_norm=keys.do_layer_norm_before,
        position_table=True,
    )


CLASS = ModelClass(
    architectures=("OPTForCausalLM",),
    computes=("opt",),
    graph=_graph,
    keys=Keys,
)
