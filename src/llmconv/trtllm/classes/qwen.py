"""Qwen2 and Qwen3. Follows tensorrt_llm/models/qwen/model.py."""

from dataclasses import replace

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


class Keys(Section):
    attn_bias: bool = True
    mlp_bias: bool = False
    qwen_type: str | None = None


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    graph = plain_graph(config).with_biases(keys.attn_bias, False, keys.mlp_bias)
    return replace(graph, rms=True, mlp="gated", qk_norm=keys.qwen_type == "qwen3")


CLASS = ModelClass(
    architectures=("Qwen2ForCausalLM", "Qwen3ForCausalLM"),
    computes=("qwen2", "qwen3"),
    mandatory_keys=("qwen_type", "seq_length"),
    pipelined=True,
    graph=_graph,
    keys=Keys,
)
