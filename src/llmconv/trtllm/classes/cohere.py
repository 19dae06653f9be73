"""Cohere. Follows tensorrt_llm/models/commandr/model.py."""

from dataclasses import replace

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


class Keys(Section):
    attn_bias: bool = False
    qk_layernorm: bool = False


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    graph = plain_graph(config).with_biases(keys.attn_bias, keys.attn_bias, mlp=False)
    is_stated = "output_multiplier_scale" in config.model_fields_set
    return replace(
        graph,
        block="parallel",
        mlp="gated",
        mlp_norm=None,
        norm_bias=False,
        qk_norm=keys.qk_layernorm,
        qk_norm_by_head=keys.qk_layernorm,
        embedding_split=0 if config.mapping.tp_size > 1 else None,
        logit_scale=graph.logit_scale if is_stated else 1 / 16,
    )


CLASS = ModelClass(
    architectures=("CohereForCausalLM",),
    computes=("cohere",),
    pipelined=True,
    graph=_graph,
    keys=Keys,
)
