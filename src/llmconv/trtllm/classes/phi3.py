"""Phi-3. Follows tensorrt_llm/models/phi3/model.py."""

from dataclasses import replace

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


def _graph(config: CheckpointConfig, _: Section) -> Graph:
    graph = plain_graph(config, reads_head_size=False)
    graph = graph.with_biases(qkv=False, dense=False, mlp=False)
    return replace(graph, rms=True, mlp="swiglu" if config.hidden_act == "swiglu" else "plain")


CLASS = ModelClass(
    architectures=("Phi3ForCausalLM",),
    computes=("phi3",),
    mandatory_keys=("rotary_pct",),
    graph=_graph,
)
