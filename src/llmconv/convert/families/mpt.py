"""MPT: ALiBi, no biases, and optionally a clamp on Q, K and V."""

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.qkv import StackedQKV
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.errors import InputError
from llmconv.files.documents import Document

# MPT's custom code reads these, but transformers ignores them, so other values cannot be validated.
_ONLY_DEFAULTS = {
    "no_bias": True, "expansion_ratio": 4, "logit_scale": None, "alibi": True, "alibi_bias_max": 8,
    "qk_ln": False, "prefix_lm": False, "attn_type": "multihead_attention",
}  # fmt: skip


class AttentionKeys(Document):
    clip_qkv: NonNegativeFloat | None = None
    softmax_scale: float | None = None


class Keys(Document):
    vocab_size: PositiveInt = 50368
    d_model: PositiveInt = Field(2048, validation_alias=AliasChoices("hidden_size", "d_model"))
    n_layers: PositiveInt = Field(
        24, validation_alias=AliasChoices("num_hidden_layers", "n_layers")
    )
    n_heads: PositiveInt = Field(
        16, validation_alias=AliasChoices("num_attention_heads", "n_heads")
    )
    max_seq_len: PositiveInt = 2048
    layer_norm_epsilon: PositiveFloat = 1e-5
    attn_config: AttentionKeys | None = None


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    hf.require_epsilon("layer_norm_epsilon", c.layer_norm_epsilon)
    attention = c.attn_config or AttentionKeys()
    if attention.softmax_scale is not None:
        raise hf.unsupported(
            "softmax_scale", "TensorRT-LLM's MPT always divides the scores by sqrt(head size)"
        )
    stated = hf.values | (hf.values.get("attn_config") or {})
    for key, default in _ONLY_DEFAULTS.items():
        if stated.get(key, default) != default:
            raise InputError(
                f"{hf.where} sets {key} = {stated[key]}, which transformers' MPT ignores",
                cause="transformers is the reference, so the checkpoint could not be validated",
                fix="run this model with the code that it came with",
            )
    hidden, heads = c.d_model, hf.heads(c.d_model, c.n_heads, None)
    return ModelSpec(
        architecture="MPTForCausalLM",
        pipeline_architecture=None,
        sizes=rules.Sizes(hidden, 4 * hidden, c.vocab_size, c.max_seq_len, c.n_layers, heads),
        head_evidence="attn_type is multihead_attention",
        config={
            "hidden_act": "gelu",
            "position_embedding_type": "alibi",
            "bias": False,
            "clip_qkv": attention.clip_qkv or None,
            "alibi_bias_max": 8,
        },
        first={"transformer.vocab_embedding": rules.Embedding("transformer.wte")},
        layer_prefix="transformer.blocks",
        layer={
            "attention.qkv": StackedQKV("attn.Wqkv"),
            "attention.dense": rules.AttentionOutput("attn.out_proj"),
            "mlp.fc": rules.ColumnParallel("ffn.up_proj"),
            "mlp.proj": rules.MLPOutput("ffn.down_proj"),
            "input_layernorm": rules.Norm("norm_1"),
            "post_layernorm": rules.Norm("norm_2"),
        },
        last={"transformer.ln_f": rules.Norm("transformer.norm_f"), "lm_head": rules.Head()},
    )
