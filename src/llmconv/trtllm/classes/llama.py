"""Llama, Mixtral and Granite. Follows tensorrt_llm/models/llama/model.py."""

from dataclasses import replace

from pydantic import PositiveFloat

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


class Keys(Section):
    attn_bias: bool = False
    mlp_bias: bool = False
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    return replace(
        plain_graph(config)
        .with_biases(keys.attn_bias, keys.attn_bias, keys.mlp_bias)
        .with_experts(config),
        rms=True,
        mlp="gated",
        q_scaling=1 / keys.attention_multiplier,
        embedding_scale=keys.embedding_multiplier,
        residual_scale=keys.residual_multiplier,
    )


CLASS = ModelClass(
    architectures=(
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "MixtralForCausalLM",
        "GraniteForCausalLM",
        "GraniteMoeForCausalLM",
    ),
    computes=("llama", "mistral", "ministral", "mixtral", "granite", "granitemoe"),
    pipelined=True,
    takes_lora=True,
    graph=_graph,
    keys=Keys,
)
