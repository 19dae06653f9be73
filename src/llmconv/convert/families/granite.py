"""Granite: Llama, with factors on the embedding, the scores, each branch and the logits."""

import math
from dataclasses import replace

from pydantic import PositiveFloat

from llmconv.convert.families import llama
from llmconv.convert.families.llama import llama_like
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(llama.Keys):
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def describe(hf: HFConfig) -> ModelSpec:
    return granite_like(hf, hf.read(Keys), "GraniteForCausalLM")


def granite_like(hf: HFConfig, c: Keys, architecture: str) -> ModelSpec:
    spec = llama_like(hf, c, architecture, c.attention_bias, c.mlp_bias)
    factors = {
        "embedding_multiplier": c.embedding_multiplier,
        # TensorRT-LLM also divides the scores by sqrt(head size), and Granite does not.
        "attention_multiplier": c.attention_multiplier * math.sqrt(spec.sizes.heads.head_size),
        "residual_multiplier": c.residual_multiplier,
        "output_multiplier_scale": 1 / c.logits_scaling,
    }
    return replace(spec, config=spec.config | factors)
