"""GPT-J. Follows tensorrt_llm/models/gptj/model.py."""

from dataclasses import replace

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import FIXED_EPSILON, Graph, ModelClass, plain_graph


def _graph(config: CheckpointConfig, _: Section) -> Graph:
    graph = plain_graph(config, reads_head_size=False).with_biases(qkv=False, dense=False, mlp=True)
    return replace(
        graph,
        kv_heads=graph.heads,
        intermediate=4 * config.hidden_size,
        block="parallel",
        mlp_norm=None,
        final_epsilon=FIXED_EPSILON,
        head_bias=True,
        first_rank_bias=True,
        rotary_dim=graph.rotary_dim and (config.rotary_dim or 64),
    )


CLASS = ModelClass(
    architectures=("GPTJForCausalLM",),
    computes=("gptj",),
    graph=_graph,
)
