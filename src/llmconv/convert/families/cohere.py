"""Cohere's Command R: a parallel block with one layer norm, and scaled logits."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert.families.llama import SharedKeys, llama_like
from llmconv.convert.qkv import NormOfEachHead, SeparateQKV
from llmconv.convert.rotary import TABLE_SCALINGS, read_rope, rotary
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.errors import InputError


class Keys(SharedKeys):
    vocab_size: PositiveInt = 256000
    hidden_size: PositiveInt = 8192
    intermediate_size: PositiveInt = 22528
    num_hidden_layers: PositiveInt = 40
    num_attention_heads: PositiveInt = 64
    max_position_embeddings: PositiveInt = 8192
    layer_norm_eps: PositiveFloat = 1e-5
    logit_scale: PositiveFloat = 0.0625
    attention_bias: bool = False
    use_qk_norm: bool = False


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    heads = hf.heads(c.hidden_size, c.num_attention_heads, c.num_key_value_heads, c.head_dim)
    if heads.query_rows != c.hidden_size:
        raise hf.unsupported(
            f"head_dim = {c.head_dim}",
            "TensorRT-LLM's Cohere derives the head size from the hidden size",
        )
    if not (stated := read_rope(hf, base=0)).base:
        raise InputError(
            f"{hf.where} has no rope_theta",
            cause="transformers 4 defaults to 10000, and transformers 5 to 500000",
            fix="add the rope_theta that the model was trained with",
        )
    rope = rotary(hf, stated, heads.head_size, c.max_position_embeddings, TABLE_SCALINGS)
    spec = llama_like(hf, c, "CohereForCausalLM", c.attention_bias, rope=rope)
    layer = {name: rule for name, rule in spec.layer.items() if name != "post_layernorm"}
    if c.use_qk_norm:
        layer |= {
            "attention.qkv": SeparateQKV("self_attn", c.attention_bias, qk_norm=True),
            "attention.q_layernorm": NormOfEachHead("self_attn.q_norm"),
            "attention.k_layernorm": NormOfEachHead("self_attn.k_norm", of_keys=True),
        }
    config = {
        "position_embedding_type": "rope_gptj",
        "norm_epsilon": c.layer_norm_eps,
        "output_multiplier_scale": c.logit_scale,
        "qk_layernorm": c.use_qk_norm,
    }
    return replace(spec, config=spec.config | config, layer=layer, always_splits_embedding=(0,))
