"""GPT-NeoX. Follows tensorrt_llm/models/gptneox/model.py."""

from dataclasses import replace

from pydantic import PositiveFloat

from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph


class Keys(Section):
    rotary_emb_base: PositiveFloat | None = None


def _graph(config: CheckpointConfig, keys: Keys) -> Graph:
    return replace(
        plain_graph(config, reads_head_size=False).with_fixed_epsilon(),
        kv_heads=config.num_attention_heads,
        intermediate=4 * config.hidden_size,
        block="parallel",
        mlp_norm="post_attention_layernorm",
        kernel_rotary_base=keys.rotary_emb_base,
    )


CLASS = ModelClass(
    architectures=("GPTNeoXForCausalLM",),
    computes=("gpt_neox",),
    mandatory_keys=("rotary_pct", "rotary_emb_base"),
    graph=_graph,
    keys=Keys,
)
