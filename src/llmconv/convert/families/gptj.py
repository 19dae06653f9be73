"""GPT-J: one norm, attention and MLP in parallel, and rotary on neighbouring channels."""

from pydantic import AliasChoices, Field, PositiveInt

from llmconv.convert import rules
from llmconv.convert.families.gpt2 import SharedKeys
from llmconv.convert.qkv import SeparateQKV
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(SharedKeys):
    vocab_size: PositiveInt = 50400
    n_embd: PositiveInt = Field(4096, validation_alias=AliasChoices("hidden_size", "n_embd"))
    n_layer: PositiveInt = Field(28, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_head: PositiveInt = Field(16, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    n_positions: PositiveInt = Field(
        2048, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    rotary_dim: PositiveInt | None = 64


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    sizes = c.sizes(hf)
    hf.require_epsilon("layer_norm_epsilon", c.layer_norm_epsilon)
    if sizes.intermediate != 4 * sizes.hidden:
        raise hf.unsupported(
            f"n_inner = {c.n_inner}", "TensorRT-LLM's GPT-J fixes the MLP at 4 times n_embd"
        )
    channels = c.rotary_dim or c.n_embd
    if channels % 2 or channels > sizes.heads.head_size:
        raise hf.unsupported(
            f"rotary_dim = {c.rotary_dim}", "TensorRT-LLM rotates a head's channels in pairs"
        )
    return ModelSpec(
        architecture="GPTJForCausalLM",
        pipeline_architecture=None,
        sizes=sizes,
        head_evidence="this family has a KV head for each query head",
        config={
            "hidden_act": hf.activation(c.activation_function),
            "position_embedding_type": "rope_gptj",
            "rotary_dim": channels,
        },
        first={"transformer.vocab_embedding": rules.Embedding("transformer.wte")},
        layer_prefix="transformer.h",
        layer={
            "attention.qkv": SeparateQKV("attn"),
            "attention.dense": rules.AttentionOutput("attn.out_proj"),
            "mlp.fc": rules.ColumnParallel("mlp.fc_in", True),
            "mlp.proj": rules.MLPOutput("mlp.fc_out", True, bias_once=True),
            "input_layernorm": rules.LayerNorm("ln_1"),
        },
        last={
            "transformer.ln_f": rules.LayerNorm("transformer.ln_f"),
            "lm_head": rules.Head(bias=True),
        },
    )
