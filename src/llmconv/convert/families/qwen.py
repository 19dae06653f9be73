"""Qwen2 and Qwen2.5, with a QKV bias, and Qwen3, with QK norm."""

from dataclasses import replace

from pydantic import PositiveInt

from llmconv.convert import rules
from llmconv.convert.families.llama import SharedKeys, llama_like
from llmconv.convert.qkv import SeparateQKV
from llmconv.convert.spec import HFConfig, ModelSpec


class Qwen2Keys(SharedKeys):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768


class Qwen3Keys(Qwen2Keys):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False


def describe_qwen2(hf: HFConfig) -> ModelSpec:
    spec = llama_like(hf, hf.read(Qwen2Keys), "Qwen2ForCausalLM", bias=True)
    return _qwen(spec, "qwen2", {"attention.dense": rules.AttentionOutput("self_attn.o_proj")})


def describe_qwen3(hf: HFConfig) -> ModelSpec:
    c = hf.read(Qwen3Keys)
    if c.attention_bias:
        raise hf.unsupported("attention_bias", "its Qwen has no bias on the attention output")
    layer: dict[str, rules.Rule] = {
        "attention.qkv": SeparateQKV("self_attn", qk_norm=True),
        "attention.q_layernorm": rules.HeadNorm("self_attn.q_norm"),
        "attention.k_layernorm": rules.HeadNorm("self_attn.k_norm"),
    }
    return _qwen(llama_like(hf, c, "Qwen3ForCausalLM"), "qwen3", layer)


def _qwen(spec: ModelSpec, qwen_type: str, layer: dict[str, rules.Rule]) -> ModelSpec:
    # seq_length is mandatory, though only logn scaling, which is off, would use it.
    config = {"qwen_type": qwen_type, "seq_length": spec.sizes.positions}
    return replace(spec, config=spec.config | config, layer=spec.layer | layer)
