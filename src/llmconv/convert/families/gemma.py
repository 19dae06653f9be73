"""Gemma 1: Llama's block, with norms that multiply by 1 + w, and a scaled embedding."""

from dataclasses import replace

from pydantic import PositiveInt

from llmconv.convert import rules
from llmconv.convert.families import mistral
from llmconv.convert.families.llama import llama_like
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(mistral.WindowKeys):
    vocab_size: PositiveInt = 256000
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 24576
    num_hidden_layers: PositiveInt = 28
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = 256
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: PositiveInt = 8192
    attention_bias: bool = False


def describe(hf: HFConfig) -> ModelSpec:
    return gemma_like(hf, hf.read(Keys), "GemmaForCausalLM")


def gemma_like(hf: HFConfig, c: Keys, architecture: str, rope_base: float = 10000.0) -> ModelSpec:
    if hf.values.get("use_bidirectional_attention"):
        raise hf.unsupported(
            "use_bidirectional_attention", "TensorRT-LLM's decoders always mask later tokens"
        )
    spec = llama_like(hf, c, architecture, c.attention_bias, rope_base=rope_base)
    norms = {"input_layernorm": "input_layernorm", "post_layernorm": "post_attention_layernorm"}
    return replace(
        spec,
        layer=spec.layer | {ours: norm(theirs) for ours, theirs in norms.items()},
        last=spec.last | {"transformer.ln_f": norm("model.norm")},
        always_splits_embedding=(0, 1),
    )


def norm(module: str) -> rules.Rule:
    return rules.RMSNorm(module, plus_one=True)
