"""Phi-1, Phi-1.5 and Phi-2: a parallel block with one norm, and a bias on everything."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.families.llama import SharedKeys, llama_like
from llmconv.convert.qkv import SeparateQKV
from llmconv.convert.rotary import TABLE_SCALINGS, read_rope, rotary
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(SharedKeys):
    vocab_size: PositiveInt = 51200
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 8192
    num_hidden_layers: PositiveInt = 24
    hidden_act: str = "gelu_new"
    layer_norm_eps: PositiveFloat = 1e-5
    qk_layernorm: bool = False


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    hf.require_epsilon("layer_norm_eps", c.layer_norm_eps)
    heads = hf.heads(c.hidden_size, c.num_attention_heads, c.num_key_value_heads, c.head_dim)
    if c.qk_layernorm:
        raise hf.unsupported("qk_layernorm", "TensorRT-LLM's Phi has no QK norm")
    if heads.kind != "MHA" or heads.query_rows != c.hidden_size:
        raise hf.unsupported(
            str(heads), "TensorRT-LLM's Phi has MHA, with heads that add up to the hidden size"
        )
    stated, positions = read_rope(hf, fraction=0.5), c.max_position_embeddings
    rope = rotary(hf, stated, heads.head_size, positions, TABLE_SCALINGS, partial=True)
    return replace(
        llama_like(hf, c, "PhiForCausalLM", rope=rope),
        pipeline_architecture=None,
        config={"hidden_act": hf.activation(c.hidden_act), **rope.config},
        layer={
            "attention.qkv": SeparateQKV("self_attn", True),
            "attention.dense": rules.AttentionOutput("self_attn.dense", True),
            "mlp.fc": rules.ColumnParallel("mlp.fc1", True),
            "mlp.proj": rules.MLPOutput("mlp.fc2", True),
            "input_layernorm": rules.LayerNorm("input_layernorm"),
        },
        last={
            "transformer.ln_f": rules.LayerNorm("model.final_layernorm"),
            "lm_head": rules.Head(bias=True),
        },
    )
