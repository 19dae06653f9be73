"""Qwen2 and Qwen3, dense or with experts. Follows tensorrt_llm/models/qwen/model.py."""

from dataclasses import replace

from pydantic import NonNegativeInt

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


class Keys(Section):
    attn_bias: bool = True
    mlp_bias: bool = False
    qwen_type: str | None = None
    moe_intermediate_size: NonNegativeInt = 0
    moe_shared_expert_intermediate_size: NonNegativeInt = 0


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    graph = plain_graph(config).with_biases(qkv=keys.attn_bias, dense=False, mlp=keys.mlp_bias)
    shared = keys.moe_shared_expert_intermediate_size if keys.qwen_type == "qwen2_moe" else 0
    graph = graph.with_experts(config, keys.moe_intermediate_size, shared)
    return replace(graph, rms=True, mlp="gated", qk_norm=keys.qwen_type in ("qwen3", "qwen3_moe"))


CLASS = ModelClass(
    architectures=(
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen2MoeForCausalLM",
        "Qwen3MoeForCausalLM",
    ),
    computes=("qwen2", "qwen3", "qwen2_moe", "qwen3_moe"),
    mandatory_keys=("qwen_type", "seq_length"),
    pipelined=True,
    takes_lora=True,
    graph=_graph,
    keys=Keys,
)
