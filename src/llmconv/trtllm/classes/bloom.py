"""BLOOM. Follows tensorrt_llm/models/bloom/model.py."""

from dataclasses import replace

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


def _graph(config: CheckpointConfig, _: Section) -> Graph:
    graph = plain_graph(config, reads_head_size=False).with_fixed_epsilon()
    return replace(graph, embedding_norm=True)


CLASS = ModelClass(architectures=("BloomForCausalLM",), computes=("bloom",), graph=_graph)
