"""Qwen3: Qwen2 without biases, and with an RMS norm on each query and key head."""

import math
from dataclasses import replace

from pydantic import PositiveInt

from llmconv.convert import rules
from llmconv.convert.families import qwen2
from llmconv.convert.qkv import SeparateQKV
from llmconv.convert.spec import Family, HFConfig, ModelSpec
from llmconv.hf.model import Naming


class Keys(qwen2.Keys):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    if c.attention_bias:
        raise hf.unsupported("attention_bias", "its Qwen has no bias on the attention output")
    spec = qwen2.qwen_like(hf, c, "Qwen3ForCausalLM", "qwen3")
    # TensorRT-LLM's QK norm has a fixed epsilon; rms_norm(x / d, eps / d**2) = rms_norm(x, eps).
    divisor = math.sqrt(c.rms_norm_eps / 1e-5)
    attention: dict[str, rules.Rule] = {
        "attention.qkv": SeparateQKV("self_attn", qk_norm=True, qk_divisor=divisor),
        "attention.q_layernorm": rules.HeadNorm("self_attn.q_norm"),
        "attention.k_layernorm": rules.HeadNorm("self_attn.k_norm"),
    }
    return replace(spec, layer=spec.layer | attention)


FAMILY = Family(Naming("Qwen3ForCausalLM"), describe)
