"""Phi-2. Follows tensorrt_llm/models/phi/model.py."""

from dataclasses import replace

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


def _graph(config: CheckpointConfig, _: Section) -> Graph:
    graph = plain_graph(config, reads_head_size=False).with_fixed_epsilon()
    return replace(graph, block="parallel", mlp_norm=None, kv_heads=graph.heads, head_bias=True)


CLASS = ModelClass(
    architectures=("PhiForCausalLM",),
    computes=("phi",),
    mandatory_keys=("rotary_pct",),
    graph=_graph,
)
