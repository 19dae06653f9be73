"""GPT-Neo. TensorRT-LLM has no class for it, but its GPT class computes the same."""

from dataclasses import replace
from itertools import islice
from typing import Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from llmconv.convert import rules
from llmconv.convert.families.gpt2 import SharedKeys, gpt_like
from llmconv.convert.qkv import SeparateQKV
from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.files.documents import Document


class Keys(Document):
    vocab_size: PositiveInt = 50257
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt | None = None
    # transformers also accepts these two under their usual names, which take precedence.
    num_layers: PositiveInt = Field(
        24, validation_alias=AliasChoices("num_hidden_layers", "num_layers")
    )
    num_heads: PositiveInt = Field(
        16, validation_alias=AliasChoices("num_attention_heads", "num_heads")
    )
    max_position_embeddings: PositiveInt = 2048
    activation_function: str = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    window_size: PositiveInt = 256
    attention_types: list[tuple[list[Literal["global", "local"]], PositiveInt]] | None = None
    attention_layers: list[Literal["global", "local"]] | None = None  # wins over attention_types


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    renamed = {"n_inner": c.intermediate_size, "n_layer": c.num_layers, "n_head": c.num_heads}
    as_gpt2 = SharedKeys.model_validate(c.model_dump() | renamed | {"scale_attn_weights": False})
    attention: dict[str, rules.Rule] = {
        "attention.qkv": SeparateQKV("attn.attention", zero_bias=True),
        "attention.dense": rules.AttentionOutput("attn.attention.out_proj", True),
    }
    patterns = c.attention_types or [(["global", "local"], 12)]
    kinds = (kind for kinds, times in patterns if kinds for _ in range(times) for kind in kinds)
    local = [kind == "local" for kind in c.attention_layers or islice(kinds, c.num_layers + 1)]
    windows = hf.windows(c.window_size, local, c.num_layers)
    return replace(gpt_like(hf, as_gpt2, as_gpt2.sizes(hf), attention), windows=windows)
