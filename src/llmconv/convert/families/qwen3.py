"""Qwen3: Qwen2 without biases, and with an RMS norm on each query and key head."""

import math
from dataclasses import replace

from pydantic import PositiveInt

from llmconv.convert import rules
from llmconv.convert.families import qwen2
from llmconv.convert.qkv import SeparateQKV
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(qwen2.Keys):
    head_dim: PositiveInt | None = 128


def describe(hf: HFConfig) -> ModelSpec:
    return qwen3_like(hf, hf.read(Keys), "Qwen3ForCausalLM", "qwen3")


def qwen3_like(hf: HFConfig, c: qwen2.Keys, architecture: str, qwen_type: str) -> ModelSpec:
    if hf.values.get("attention_bias"):
        raise hf.unsupported(
            "attention_bias", "TensorRT-LLM's Qwen has no bias on the attention output"
        )
    return with_qk_norm(qwen2.qwen_like(hf, c, architecture, qwen_type))


def with_qk_norm(spec: ModelSpec, plus_one: bool = False) -> ModelSpec:
    # TensorRT-LLM's QK norm has a fixed epsilon; rms_norm(x / d, eps / d**2) = rms_norm(x, eps).
    divisor, bias = math.sqrt(spec.config["norm_epsilon"] / 1e-5), spec.config["attn_bias"]
    attention: dict[str, rules.Rule] = {
        "attention.qkv": SeparateQKV("self_attn", bias, qk_norm=True, qk_divisor=divisor),
        "attention.q_layernorm": rules.HeadNorm("self_attn.q_norm", plus_one=plus_one),
        "attention.k_layernorm": rules.HeadNorm("self_attn.k_norm", plus_one=plus_one),
    }
    return replace(spec, layer=spec.layer | attention)
