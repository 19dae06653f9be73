"""Mixtral: Mistral, with a mixture of experts for each MLP."""

from dataclasses import replace

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from llmconv.convert.experts import with_experts
from llmconv.convert.families import mistral
from llmconv.convert.families.llama import llama_like
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(mistral.Keys):
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 2


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    dense = llama_like(hf, c, "MixtralForCausalLM", rope_base=1e6)
    dense = replace(dense, windows=[c.sliding_window] * c.num_hidden_layers)
    return with_experts(hf, dense, c.num_local_experts, c.num_experts_per_tok, renormalised=True)
