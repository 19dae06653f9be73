"""GPT-2. GPTBigCode and GPT-Neo start from this table too."""

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.qkv import StackedQKV
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.files.documents import Document


class SharedKeys(Document):
    """GPT-2's config keys. transformers also accepts longer names, which take precedence."""

    vocab_size: PositiveInt = 50257
    n_embd: PositiveInt = Field(768, validation_alias=AliasChoices("hidden_size", "n_embd"))
    n_inner: PositiveInt | None = None
    n_layer: PositiveInt = Field(12, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_head: PositiveInt = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    n_positions: PositiveInt = Field(
        1024, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    activation_function: str = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: bool = True

    def sizes(self, hf: HFConfig, kv_heads: int | None = None) -> rules.Sizes:
        heads = hf.heads(self.n_embd, self.n_head, kv_heads)
        width = self.n_inner or 4 * self.n_embd
        return rules.Sizes(
            self.n_embd, width, self.vocab_size, self.n_positions, self.n_layer, heads
        )


class Keys(SharedKeys):
    scale_attn_by_inverse_layer_idx: bool = False


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    by_depth = c.scale_attn_by_inverse_layer_idx
    attention: dict[str, rules.Rule] = {
        "attention.qkv": StackedQKV("attn.c_attn", True, conv1d=True, divide_by_depth=by_depth),
        "attention.dense": rules.AttentionOutput("attn.c_proj", True, conv1d=True),
    }
    return gpt_like(hf, c, c.sizes(hf), attention, conv1d=True)


def gpt_like(
    hf: HFConfig,
    c: SharedKeys,
    sizes: rules.Sizes,
    attention: dict[str, rules.Rule],
    conv1d: bool = False,
) -> ModelSpec:
    return ModelSpec(
        architecture="GPTForCausalLM",
        pipeline_architecture="GPTForCausalLM",
        sizes=sizes,
        head_evidence="this family has a KV head for each query head",
        config={
            "hidden_act": hf.activation(c.activation_function),
            "norm_epsilon": c.layer_norm_epsilon,
            "position_embedding_type": "learned_absolute",
            "bias": True,
            # Scores are divided by sqrt(head size) * q_scaling, so this cancels the square root.
            "q_scaling": 1.0 if c.scale_attn_weights else sizes.heads.head_size**-0.5,
        },
        first={
            "transformer.vocab_embedding": rules.Embedding("transformer.wte"),
            "transformer.position_embedding": rules.PositionEmbedding("transformer.wpe"),
        },
        layer_prefix="transformer.h",
        layer={
            **attention,
            "mlp.fc": rules.ColumnParallel("mlp.c_fc", True, conv1d=conv1d),
            "mlp.proj": rules.MLPOutput("mlp.c_proj", True, conv1d=conv1d),
            "input_layernorm": rules.LayerNorm("ln_1"),
            "post_layernorm": rules.LayerNorm("ln_2"),
        },
        last={"transformer.ln_f": rules.LayerNorm("transformer.ln_f"), "lm_head": rules.Head()},
    )
