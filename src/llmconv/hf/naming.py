"""What transformers calls the parts of each model that llmconv knows by name."""

import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Naming:
    architecture: str
    prefix: str  # of the base model; many Hub checkpoints leave it out
    embedding: str
    head: str = "lm_head"
    tied: bool = False  # when the config does not say


NAMINGS = {
    "falcon": Naming("FalconForCausalLM", "transformer", "word_embeddings", tied=True),
    "gpt2": Naming("GPT2LMHeadModel", "transformer", "wte", tied=True),
    "gpt_bigcode": Naming("GPTBigCodeForCausalLM", "transformer", "wte", tied=True),
    "gpt_neo": Naming("GPTNeoForCausalLM", "transformer", "wte", tied=True),
    "gpt_neox": Naming("GPTNeoXForCausalLM", "gpt_neox", "embed_in", head="embed_out"),
    "gptj": Naming("GPTJForCausalLM", "transformer", "wte"),
    "llama": Naming("LlamaForCausalLM", "model", "embed_tokens"),
    "mistral": Naming("MistralForCausalLM", "model", "embed_tokens"),
    "opt": Naming("OPTForCausalLM", "model", "decoder.embed_tokens", tied=True),
    "phi3": Naming("Phi3ForCausalLM", "model", "embed_tokens"),
    "qwen2": Naming("Qwen2ForCausalLM", "model", "embed_tokens"),
    "qwen3": Naming("Qwen3ForCausalLM", "model", "embed_tokens"),
}

# GPT-NeoX's head is embed_out on disk, but lm_head in a model that transformers 5 has loaded.
HEAD_NAMES = ("lm_head", "embed_out")

# Masks and tables that older releases saved. The dots matter: c_attn.bias is a real bias.
_OLD_BUFFER = re.compile(
    r".*\.((attn|attention)\.(bias|masked_bias|embed_positions)|rotary_emb\.inv_freq)"
)
_CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")


def is_old_buffer(name: str, model_type: str) -> bool:
    return bool(_OLD_BUFFER.fullmatch(name)) or (
        model_type == "gpt_bigcode" and name in ("bias", "transformer.bias")
    )


def is_conv1d(module: str, model_type: str) -> bool:
    """Whether the module stores its weight as [in, out]."""
    return model_type in _CONV1D_TYPES and module.rpartition(".")[2] in _CONV1D_MODULES


def layer_of(name: str) -> int | None:
    match = re.search(r"(?:^|\.)([0-9]{1,9})\.", name)
    return int(match[1]) if match else None


def match_name(name: str, known: Collection[str]) -> str | None:
    """The known name that means the same: with or without the base model's prefix."""
    first, _, rest = name.partition(".")
    if name in known:
        return name
    if first in HEAD_NAMES:
        return next((f"{head}.{rest}" for head in HEAD_NAMES if f"{head}.{rest}" in known), None)
    if rest in known:
        return rest
    longer = [other for other in known if other.partition(".")[2] == name]
    return longer[0] if len(longer) == 1 else None
