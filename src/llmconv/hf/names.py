"""Conventions of tensor names that hold in every family."""

import re

# Attention masks and position tables that older transformers releases saved. The dots matter:
# c_attn.bias is a real bias.
_OLD_BUFFER = re.compile(
    r".*\.((attn|attention)\.(bias|masked_bias|embed_positions)|rotary_emb\.inv_freq)"
)
# Wrappers that torch.compile, FSDP, activation checkpointing and Lightning insert into a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module|_forward_module)\.")
# Prefixes that DeepSpeed, DDP, TRL's value-head model and PEFT add, sometimes twice.
_OUTER_WRAPPERS = re.compile(r"^(module\.|pretrained_model\.|base_model\.model\.)+")


def unwrapped(name: str) -> str:
    """Return a tensor's name without the parts that training wrappers added."""
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", name))


def is_old_buffer(name: str, known_family: bool) -> bool:
    """Return whether a tensor is a saved mask or position table, which can be ignored.

    GPTBigCode calls its mask just "bias". In an unknown family, that could be a real bias.
    """
    is_bare_mask = known_family and name in ("bias", "transformer.bias")
    return is_bare_mask or bool(_OLD_BUFFER.fullmatch(name))


def layer_of(name: str) -> int | None:
    """Return the first number in a tensor's name: 3 for model.layers.3.mlp.up_proj.weight."""
    match = re.search(r"(?:^|\.)([0-9]{1,9})\.", name)
    return int(match[1]) if match else None
