"""MPT. Follows tensorrt_llm/models/mpt/model.py."""

from dataclasses import replace

from pydantic import NonNegativeFloat, PositiveFloat

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import FIXED_EPSILON, Graph, ModelClass, plain_graph


class Keys(Section):
    bias: bool = False
    clip_qkv: NonNegativeFloat = 0
    alibi_bias_max: PositiveFloat = 8


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    return replace(
        plain_graph(config, reads_head_size=False).with_biases(keys.bias, keys.bias, keys.bias),
        norm_bias=False,
        final_epsilon=FIXED_EPSILON,
        alibi_bias_max=keys.alibi_bias_max,
        caps={"qkv": keys.clip_qkv or None},
    )


CLASS = ModelClass(
    architectures=("MPTForCausalLM", "MptForCausalLM"), computes=("mpt",), graph=_graph, keys=Keys
)
