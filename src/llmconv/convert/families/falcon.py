"""Falcon: 7B (multi-query), 40B and 180B (grouped), 11B (one norm) and RW (ALiBi)."""

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.qkv import GroupedQKV
from llmconv.convert.rotary import TABLE_SCALINGS, read_rope, rotary
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.files.documents import Document, Json


class Keys(Document):
    vocab_size: PositiveInt = 65024
    hidden_size: PositiveInt = 4544
    ffn_hidden_size: PositiveInt | None = None
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 71
    num_kv_heads: PositiveInt | None = None
    multi_query: bool | None = True
    new_decoder_architecture: bool | None = False
    num_ln_in_parallel_attn: int | None = None
    parallel_attn: bool | None = True
    alibi: bool | None = False
    bias: bool | None = False
    activation: str = "gelu"
    layer_norm_epsilon: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 2048


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    hf.require_epsilon("layer_norm_epsilon", c.layer_norm_epsilon)
    new, parallel, bias = bool(c.new_decoder_architecture), bool(c.parallel_attn), bool(c.bias)
    norms = c.num_ln_in_parallel_attn or (2 if new else 1)
    if (new and not parallel) or (parallel and norms not in ((1, 2) if new else (1,))):
        raise hf.unsupported("this mix of parallel_attn and norms", "no Falcon has such a block")
    kv_heads, evidence = _kv_heads(c)
    heads = hf.heads(c.hidden_size, c.num_attention_heads, kv_heads)
    width, positions = c.ffn_hidden_size or 4 * c.hidden_size, c.max_position_embeddings
    config: Json = {
        "hidden_act": hf.activation(c.activation),
        "bias": bias,
        "parallel_attention": parallel,
        "new_decoder_architecture": new,
        "num_ln_in_parallel_attn": norms if new else None,
        "position_embedding_type": "alibi_with_scale",
    }
    if not c.alibi:
        config |= rotary(hf, read_rope(hf), heads.head_size, positions, TABLE_SCALINGS).config
    two_norms = new and norms == 2
    layer: dict[str, rules.Rule] = {
        "attention.qkv": GroupedQKV("self_attention.query_key_value", bias),
        "attention.dense": rules.AttentionOutput("self_attention.dense", bias, bias_once=parallel),
        "mlp.fc": rules.ColumnParallel("mlp.dense_h_to_4h", bias),
        "mlp.proj": rules.MLPOutput("mlp.dense_4h_to_h", bias, bias_once=parallel),
        "input_layernorm": rules.LayerNorm("ln_attn" if two_norms else "input_layernorm"),
    }
    if two_norms:
        layer["mlp_layernorm"] = rules.LayerNorm("ln_mlp")
    if not parallel:
        layer["post_layernorm"] = rules.LayerNorm("post_attention_layernorm")
    return ModelSpec(
        architecture="FalconForCausalLM",
        pipeline_architecture="FalconForCausalLM",
        sizes=rules.Sizes(
            c.hidden_size, width, c.vocab_size, positions, c.num_hidden_layers, heads
        ),
        head_evidence=evidence,
        config=config,
        first={"transformer.vocab_embedding": rules.Embedding("transformer.word_embeddings")},
        layer_prefix="transformer.h",
        layer=layer,
        last={"transformer.ln_f": rules.LayerNorm("transformer.ln_f"), "lm_head": rules.Head()},
    )


def _kv_heads(c: Keys) -> tuple[int | None, str]:
    if c.new_decoder_architecture:
        return (
            c.num_kv_heads,
            f"new_decoder_architecture is true and num_kv_heads is {c.num_kv_heads}",
        )
    count = 1 if c.multi_query else c.num_attention_heads
    evidence = f"multi_query is {'true' if c.multi_query else 'false'}"
    if c.num_kv_heads not in (None, count):  # re-saving a Falcon-7B writes 71 here
        evidence += f"; num_kv_heads = {c.num_kv_heads} misleads, and transformers ignores it too"
    return count, evidence
