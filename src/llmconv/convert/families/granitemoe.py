"""Granite-MoE: Granite, with Mixtral's experts."""

from pydantic import PositiveInt

from llmconv.convert.experts import with_experts
from llmconv.convert.families import granite
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(granite.Keys):
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2


def describe(hf: HFConfig) -> ModelSpec:
    if hf.values.get("position_embedding_type", "rope") != "rope":
        raise hf.unsupported(
            "position_embedding_type", "TensorRT-LLM's Granite always has rotary positions"
        )
    c = hf.read(Keys).model_copy(update={"mlp_bias": False})
    dense = granite.granite_like(hf, c, "GraniteMoeForCausalLM")
    return with_experts(hf, dense, c.num_local_experts, c.num_experts_per_tok, renormalised=True)
