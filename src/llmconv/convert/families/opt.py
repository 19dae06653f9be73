"""OPT, with the 350m model's norms after each block and its narrower embedding."""

from pydantic import PositiveInt

from llmconv.convert import rules
from llmconv.convert.qkv import SeparateQKV
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.files.documents import Document


class Keys(Document):
    vocab_size: PositiveInt = 50272
    hidden_size: PositiveInt = 768
    ffn_dim: PositiveInt = 3072
    word_embed_proj_dim: PositiveInt | None = None
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    max_position_embeddings: PositiveInt = 2048
    activation_function: str = "relu"
    do_layer_norm_before: bool = True
    enable_bias: bool = True
    layer_norm_elementwise_affine: bool = True


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    bias, before, positions = c.enable_bias, c.do_layer_norm_before, c.max_position_embeddings
    if not c.layer_norm_elementwise_affine:
        raise hf.unsupported(
            "layer_norm_elementwise_affine = false", "TensorRT-LLM's norms always have weights"
        )
    if before and hf.values.get("_remove_final_layer_norm"):
        raise hf.unsupported(
            "_remove_final_layer_norm", "TensorRT-LLM's pre-norm OPT always has a final norm"
        )
    heads = hf.heads(c.hidden_size, c.num_attention_heads, None)
    into = out_of = None
    if (narrow := c.word_embed_proj_dim) and narrow != c.hidden_size:
        into = rules.Projection("model.decoder.project_in", narrow)
        out_of = rules.Projection("model.decoder.project_out", narrow)
    last: dict[str, rules.Rule] = {"lm_head": rules.Head(projection=out_of)}
    if before:
        last["transformer.ln_f"] = rules.LayerNorm("model.decoder.final_layer_norm")
    return ModelSpec(
        architecture="OPTForCausalLM",
        # The GPT class has the same tensors and block, and supports pipeline parallelism.
        pipeline_architecture="GPTForCausalLM" if before else None,
        sizes=rules.Sizes(
            c.hidden_size, c.ffn_dim, c.vocab_size, positions, c.num_hidden_layers, heads
        ),
        head_evidence="this family has a KV head for each query head",
        config={
            "hidden_act": hf.activation(c.activation_function),
            "position_embedding_type": "learned_absolute",
            "do_layer_norm_before": before,
        },
        first={
            "transformer.vocab_embedding": rules.Embedding("model.decoder.embed_tokens", into),
            "transformer.position_embedding": rules.PositionEmbedding(
                "model.decoder.embed_positions", unused_rows=2
            ),
        },
        layer_prefix="model.decoder.layers",
        layer={
            "attention.qkv": SeparateQKV("self_attn", bias, zero_bias=True),
            "attention.dense": rules.AttentionOutput("self_attn.out_proj", bias, zero_bias=True),
            "mlp.fc": rules.ColumnParallel("fc1", bias, zero_bias=True),
            "mlp.proj": rules.MLPOutput("fc2", bias, zero_bias=True),
            "input_layernorm": rules.LayerNorm("self_attn_layer_norm"),
            "post_layernorm": rules.LayerNorm("final_layer_norm"),
        },
        last=last,
    )
