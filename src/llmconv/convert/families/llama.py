"""Llama. Most other families start from this table too."""

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.qkv import SeparateQKV
from llmconv.convert.rotary import Rotary, read_rope, rotary
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.files.documents import Document


class SharedKeys(Document):
    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048


class Keys(SharedKeys):
    attention_bias: bool = False
    mlp_bias: bool = False


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    return llama_like(hf, c, "LlamaForCausalLM", c.attention_bias, c.mlp_bias)


def llama_like(
    hf: HFConfig,
    c: SharedKeys,
    architecture: str,
    bias: bool = False,
    mlp_bias: bool = False,
    rope: Rotary | None = None,
    rope_base: float = 10000.0,
) -> ModelSpec:
    heads = hf.heads(c.hidden_size, c.num_attention_heads, c.num_key_value_heads, c.head_dim)
    rope = rope or rotary(hf, read_rope(hf, rope_base), heads.head_size, c.max_position_embeddings)
    layers = c.num_hidden_layers
    return ModelSpec(
        architecture=architecture,
        pipeline_architecture=architecture,
        sizes=rules.Sizes(
            c.hidden_size, c.intermediate_size, c.vocab_size, rope.positions, layers, heads
        ),
        head_evidence=hf.kv_evidence(),
        config={
            "hidden_act": hf.activation(c.hidden_act),
            "norm_epsilon": c.rms_norm_eps,
            "attn_bias": bias,
            "mlp_bias": mlp_bias,
            **rope.config,
        },
        first={"transformer.vocab_embedding": rules.Embedding("model.embed_tokens")},
        layer_prefix="model.layers",
        layer={
            "attention.qkv": SeparateQKV("self_attn", bias),
            "attention.dense": rules.AttentionOutput("self_attn.o_proj", bias),
            # TensorRT-LLM applies the activation to fc, so its gate is HF's up_proj.
            "mlp.fc": rules.ColumnParallel("mlp.gate_proj", mlp_bias),
            "mlp.gate": rules.ColumnParallel("mlp.up_proj", mlp_bias),
            "mlp.proj": rules.MLPOutput("mlp.down_proj", mlp_bias),
            "input_layernorm": rules.RMSNorm("input_layernorm"),
            "post_layernorm": rules.RMSNorm("post_attention_layernorm"),
        },
        last={"transformer.ln_f": rules.RMSNorm("model.norm"), "lm_head": rules.Head()},
    )
