"""GPT-NeoX and Pythia.

TensorRT-LLM's NeoX class has only the parallel residual, so other models use its GPT class.
"""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.qkv import GroupedQKV
from llmconv.convert.rotary import SCALINGS, TABLE_SCALINGS, read_rope, rotary
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.files.documents import Document, Json


class Keys(Document):
    vocab_size: PositiveInt = 50432
    hidden_size: PositiveInt = 6144
    intermediate_size: PositiveInt = 24576
    num_hidden_layers: PositiveInt = 44
    num_attention_heads: PositiveInt = 64
    hidden_act: str = "gelu"
    layer_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 2048
    use_parallel_residual: bool = True
    attention_bias: bool = True
    rotary_emb_base: PositiveFloat | None = None
    head_dim: PositiveInt | None = None
    rotary_pct: PositiveFloat | None = None


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    parallel, bias, width = c.use_parallel_residual, c.attention_bias, c.intermediate_size
    heads = hf.heads(c.hidden_size, c.num_attention_heads, None)
    scalings = TABLE_SCALINGS if parallel else SCALINGS
    # transformers overwrites these two top-level keys with NeoX's own, even with their defaults.
    own_keys = {"rope_theta": c.rotary_emb_base, "partial_rotary_factor": c.rotary_pct or 0.25}
    stated = read_rope(replace(hf, values=hf.values | own_keys))
    if c.head_dim and c.head_dim != heads.head_size:
        # head_dim sizes only the rotary table. The head size is still hidden size / heads.
        channels = int(c.head_dim * stated.fraction)
        stated = replace(stated, fraction=channels / heads.head_size)
        if int(heads.head_size * stated.fraction) != channels:
            raise hf.unsupported(
                f"head_dim = {c.head_dim}", "no rotary_pct gives the same number of rotary channels"
            )
    rope = rotary(hf, stated, heads.head_size, c.max_position_embeddings, scalings, partial=True)
    config: Json = {"hidden_act": hf.activation(c.hidden_act), "norm_epsilon": c.layer_norm_eps}
    config |= rope.config
    if parallel:
        hf.require_epsilon("layer_norm_eps", c.layer_norm_eps)
        if width != 4 * c.hidden_size:
            raise hf.unsupported(
                f"intermediate_size = {width}",
                "TensorRT-LLM's NeoX fixes the MLP at 4 times the hidden size",
            )
        config["rotary_emb_base"] = stated.base  # layers read this; the table reads rotary_base
    second_norm = "post_attention_layernorm" if parallel else "post_layernorm"
    return ModelSpec(
        architecture="GPTNeoXForCausalLM" if parallel else "GPTForCausalLM",
        pipeline_architecture=None if parallel else "GPTForCausalLM",
        sizes=rules.Sizes(
            c.hidden_size, width, c.vocab_size, rope.positions, c.num_hidden_layers, heads
        ),
        head_evidence="this family has a KV head for each query head",
        config=config,
        first={"transformer.vocab_embedding": rules.Embedding("gpt_neox.embed_in")},
        layer_prefix="gpt_neox.layers",
        layer={
            "attention.qkv": GroupedQKV("attention.query_key_value", bias, zero_bias=True),
            "attention.dense": rules.AttentionOutput("attention.dense", bias, zero_bias=True),
            "mlp.fc": rules.ColumnParallel("mlp.dense_h_to_4h", True),
            "mlp.proj": rules.MLPOutput("mlp.dense_4h_to_h", True),
            "input_layernorm": rules.LayerNorm("input_layernorm"),
            second_norm: rules.LayerNorm("post_attention_layernorm"),
        },
        last={
            "transformer.ln_f": rules.LayerNorm("gpt_neox.final_layer_norm"),
            "lm_head": rules.Head("embed_out"),
        },
    )
