"""Gemma 2: a norm on each side of each branch, soft caps, and a window on every other layer."""

from dataclasses import replace

from pydantic import Field, PositiveFloat, PositiveInt

from llmconv.convert.families import gemma
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(gemma.Keys):
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    hidden_act: str = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    query_pre_attn_scalar: PositiveInt | PositiveFloat = 256
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    spec = gemma2_like(hf, c, "Gemma2ForCausalLM", period=2)
    return replace(spec, config=spec.config | {"attn_logit_softcapping": c.attn_logit_softcapping})


def gemma2_like(
    hf: HFConfig, c: Keys, architecture: str, period: int, rope_base: float = 10000.0
) -> ModelSpec:
    """Describe a model like Gemma 2. Without layer_types, every `period`th layer is global."""
    spec = gemma.gemma_like(hf, c, architecture, rope_base)
    local = [(layer + 1) % period != 0 for layer in range(c.num_hidden_layers)]
    around_mlp = ("pre_feedforward_layernorm", "post_feedforward_layernorm")
    copied = c.model_dump(include={"query_pre_attn_scalar", "final_logit_softcapping"})
    return replace(
        spec,
        config=spec.config | copied,
        layer=spec.layer | {name: gemma.norm(name) for name in around_mlp},
        windows=c.windows(hf) if c.layer_types else hf.windows(c.sliding_window, local, len(local)),
    )
