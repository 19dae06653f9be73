"""GPTBigCode (StarCoder, SantaCoder): GPT-2 with plain linear layers, usually multi-query."""

from dataclasses import replace

from llmconv.convert import rules
from llmconv.convert.families.gpt2 import SharedKeys, gpt_like
from llmconv.convert.qkv import GroupedQKV
from llmconv.convert.spec import HFConfig, ModelSpec


class Keys(SharedKeys):
    activation_function: str = "gelu_pytorch_tanh"
    multi_query: bool = True


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    attention: dict[str, rules.Rule] = {
        "attention.qkv": GroupedQKV("attn.c_attn", True),
        "attention.dense": rules.AttentionOutput("attn.c_proj", True),
    }
    spec = gpt_like(hf, c, c.sizes(hf, 1 if c.multi_query else None), attention)
    return replace(spec, head_evidence=f"multi_query is {'true' if c.multi_query else 'false'}")
