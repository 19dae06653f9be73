"""Mistral: Llama's block, with a sliding window."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from llmconv.convert.families.llama import SharedKeys, llama_like
from llmconv.convert.spec import HFConfig, ModelSpec


class WindowKeys(SharedKeys):
    sliding_window: PositiveInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def windows(self, hf: HFConfig, first_limited: int = 0) -> list[int | None]:
        """Return each layer's window, by layer_types or else from layer `first_limited` on."""
        limited = [layer >= first_limited for layer in range(self.num_hidden_layers)]
        if self.layer_types is not None:
            limited = [kind == "sliding_attention" for kind in self.layer_types]
        return hf.windows(self.sliding_window, limited, self.num_hidden_layers)


class Keys(WindowKeys):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072


def describe(hf: HFConfig) -> ModelSpec:
    c = hf.read(Keys)
    return replace(llama_like(hf, c, "MistralForCausalLM"), windows=c.windows(hf))
