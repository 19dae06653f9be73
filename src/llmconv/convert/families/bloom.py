"""BLOOM: ALiBi, and a layer norm on the embedding."""

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.qkv import GroupedQKV
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.files.documents import Document


class Keys(Document):
    vocab_size: PositiveInt = 250880
    hidden_size: PositiveInt = Field(64, validation_alias=AliasChoices("n_embed", "hidden_size"))
    n_layer: PositiveInt = Field(2, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_head: PositiveInt = Field(8, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    max_position_embeddings: PositiveInt = 2048  # BLOOM's training length; ALiBi sets no limit
    layer_norm_epsilon: PositiveFloat = 1e-5
    apply_residual_connection_post_layernorm: bool = False
    slow_but_exact: bool = False
    pretraining_tp: int = 1


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    hf.require_epsilon("layer_norm_epsilon", c.layer_norm_epsilon)
    if c.apply_residual_connection_post_layernorm:
        raise hf.unsupported(
            "apply_residual_connection_post_layernorm", "TensorRT-LLM's Bloom ignores that setting"
        )
    if c.slow_but_exact and c.pretraining_tp > 1:
        raise hf.unsupported(
            "slow_but_exact", "with that setting, transformers leaves out two biases"
        )
    hidden, heads = c.hidden_size, hf.heads(c.hidden_size, c.n_head, None)
    return ModelSpec(
        architecture="BloomForCausalLM",
        pipeline_architecture=None,
        sizes=rules.Sizes(
            hidden, 4 * hidden, c.vocab_size, c.max_position_embeddings, c.n_layer, heads
        ),
        head_evidence="BLOOM always has a KV head for each query head",
        config={"hidden_act": "gelu_new", "position_embedding_type": "alibi"},
        first={
            "transformer.vocab_embedding": rules.Embedding("transformer.word_embeddings"),
            "transformer.ln_embed": rules.LayerNorm("transformer.word_embeddings_layernorm"),
        },
        layer_prefix="transformer.h",
        layer={
            "attention.qkv": GroupedQKV("self_attention.query_key_value", True),
            "attention.dense": rules.AttentionOutput("self_attention.dense", True),
            "mlp.fc": rules.ColumnParallel("mlp.dense_h_to_4h", True),
            "mlp.proj": rules.MLPOutput("mlp.dense_4h_to_h", True),
            "input_layernorm": rules.LayerNorm("input_layernorm"),
            "post_layernorm": rules.LayerNorm("post_attention_layernorm"),
        },
        last={"transformer.ln_f": rules.LayerNorm("transformer.ln_f"), "lm_head": rules.Head()},
    )
