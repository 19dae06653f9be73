"""Ministral: what transformers calls a Mistral with layer_types, once it has saved it again."""

from llmconv.convert.families.mistral import describe
from llmconv.convert.spec import Family
from llmconv.hf.model import Naming

FAMILY = Family(Naming("MinistralForCausalLM"), describe)
