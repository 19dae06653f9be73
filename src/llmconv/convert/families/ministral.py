"""Ministral: the name under which transformers re-saves a Mistral that has layer_types."""

from llmconv.convert.families.mistral import describe

__all__ = ["describe"]
