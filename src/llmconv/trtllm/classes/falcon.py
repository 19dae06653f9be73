"""Falcon. Follows tensorrt_llm/models/falcon/model.py."""

from dataclasses import replace

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import FIXED_EPSILON, Graph, ModelClass, plain_graph


class Keys(Section):
    bias: bool = False
    parallel_attention: bool = False
    new_decoder_architecture: bool = False
    num_ln_in_parallel_attn: int = 2


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    graph = plain_graph(config, reads_head_size=False).with_biases(keys.bias, keys.bias, keys.bias)
    graph = replace(graph, final_epsilon=FIXED_EPSILON)
    if not (keys.parallel_attention or keys.new_decoder_architecture):
        return replace(graph, mlp_epsilon=FIXED_EPSILON)
    two_norms = keys.new_decoder_architecture and keys.num_ln_in_parallel_attn == 2
    mlp_norm = "mlp_layernorm" if two_norms else None
    return replace(graph, block="parallel", mlp_norm=mlp_norm, bias_on_every_rank=True)


CLASS = ModelClass(
    architectures=("FalconForCausalLM", "RWForCausalLM"),
    computes=("falcon",),
    pipelined=True,
    graph=_graph,
    keys=Keys,
)
