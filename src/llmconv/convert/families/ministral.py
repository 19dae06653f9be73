"""Ministral: what transformers calls a Mistral with layer_types, once it has saved it again."""

from llmconv.convert.families.mistral import describe

__all__ = ["describe"]
