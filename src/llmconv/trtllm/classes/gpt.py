"""GPT, the most general class. Follows tensorrt_llm/models/gpt/model.py."""

from dataclasses import replace

from pydantic import PositiveFloat

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


class Keys(Section):
    bias: bool = True
    q_scaling: PositiveFloat = 1.0
    apply_query_key_layer_scaling: bool = False
    embedding_scale: float = 1.0


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    depth = config.num_hidden_layers if keys.apply_query_key_layer_scaling else 1
    return replace(
        plain_graph(config).with_biases(keys.bias, keys.bias, keys.bias),
        position_table=config.position_embedding_type == "learned_absolute",
        q_scaling=keys.q_scaling * depth,
        embedding_scale=keys.embedding_scale,
    )


CLASS = ModelClass(
    architectures=(
        "GPTForCausalLM",
        "GPT2LMHeadModel",
        "GPTBigCodeForCausalLM",
        "Starcoder2ForCausalLM",
    ),
    computes=("gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "opt", "starcoder2"),
    pipelined=True,
    graph=_graph,
    keys=Keys,
)
