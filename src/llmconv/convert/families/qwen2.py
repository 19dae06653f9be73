"""Qwen2 and Qwen2.5: Llama's block, with a bias on Q, K and V."""

from dataclasses import replace

from pydantic import PositiveInt

from llmconv.convert import rules
from llmconv.convert.families.llama import llama_like
from llmconv.convert.families.mistral import WindowKeys
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(WindowKeys):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28


def describe(hf: HFConfig) -> ModelSpec:
    return qwen_like(hf, hf.read(Keys), "Qwen2ForCausalLM", "qwen2", qkv_bias=True)


def qwen_like(
    hf: HFConfig, c: Keys, architecture: str, qwen_type: str, qkv_bias: bool = False
) -> ModelSpec:
    spec = llama_like(hf, c, architecture, qkv_bias)
    return replace(
        spec,
        # seq_length is mandatory, though only logn scaling, which is off, would use it.
        config=spec.config | {"qwen_type": qwen_type, "seq_length": spec.sizes.positions},
        layer=spec.layer | {"attention.dense": rules.AttentionOutput("self_attn.o_proj")},
        windows=c.windows(hf, c.max_window_layers) if c.use_sliding_window else (),
    )
