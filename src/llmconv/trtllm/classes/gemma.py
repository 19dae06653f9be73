"""Gemma 1, 2 and 3. Follows tensorrt_llm/models/gemma/model.py."""

import math
from dataclasses import replace

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


class Keys(Section):
    attn_bias: bool = False
    mlp_bias: bool = False
    query_pre_attn_scalar: PositiveFloat | None = None
    attn_logit_softcapping: NonNegativeFloat = 0
    final_logit_softcapping: NonNegativeFloat = 0
    pattern: PositiveInt = Field(
        1, validation_alias=AliasChoices("_sliding_window_pattern", "sliding_window_pattern")
    )
    rope_local_base_freq: PositiveFloat = 10000.0


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    graph = replace(
        plain_graph(config).with_biases(keys.attn_bias, keys.attn_bias, keys.mlp_bias),
        rms=True,
        mlp="gated",
        embedding_scale=math.sqrt(config.hidden_size),
        embedding_split=config.embedding_sharding_dim if config.mapping.tp_size > 1 else None,
    )
    if config.architecture == "GemmaForCausalLM":
        return graph
    graph = replace(
        graph,
        block="sandwich",
        mlp_norm="pre_feedforward_layernorm",
        q_scaling=math.sqrt((keys.query_pre_attn_scalar or graph.head_size) / graph.head_size),
        caps={"logits": keys.final_logit_softcapping or None},
    )
    if config.architecture == "Gemma2ForCausalLM":
        return replace(graph, caps=graph.caps | {"attention": keys.attn_logit_softcapping or None})
    return replace(
        graph,
        qk_norm=True,
        global_layer_period=keys.pattern,
        local_rotary_base=keys.rope_local_base_freq,
    )


CLASS = ModelClass(
    architectures=("GemmaForCausalLM", "Gemma2ForCausalLM", "Gemma3ForCausalLM"),
    computes=("gemma", "gemma2", "gemma3_text", "gemma3"),
    pipelined=True,
    graph=_graph,
    keys=Keys,
)
