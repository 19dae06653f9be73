"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one."""

from dataclasses import replace

from pydantic import AliasChoices, Field, PositiveInt

from llmconv.convert.families import qwen2_moe, qwen3
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(qwen2_moe.MixtureKeys):
    num_key_value_heads: PositiveInt | None = 4
    moe_intermediate_size: PositiveInt = 768
    num_experts: PositiveInt = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 8


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    dense = qwen3.qwen3_like(hf, c, "Qwen3MoeForCausalLM", "qwen3_moe")
    window = c.sliding_window if c.use_sliding_window else None  # on every layer, unlike Qwen3's
    return c.mixture(hf, replace(dense, windows=[window] * c.num_hidden_layers))
