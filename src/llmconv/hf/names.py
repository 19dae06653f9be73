"""Conventions of tensor names that hold in every family."""

import re

# Masks and tables that older releases saved. The dots matter: c_attn.bias is a real bias.
_OLD_BUFFER = re.compile(
    r".*\.((attn|attention)\.(bias|masked_bias|embed_positions)|rotary_emb\.inv_freq)"
)
# What torch.compile, FSDP, activation checkpointing and Lightning leave anywhere in a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module|_forward_module)\.")
# What DeepSpeed, DDP, TRL's value-head model and PEFT, perhaps twice, put in front of it.
_OUTER_WRAPPERS = re.compile(r"^(module\.|pretrained_model\.|base_model\.model\.)+")


def unwrapped(name: str) -> str:
    """A tensor's name in the bare transformers model."""
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", name))


def is_old_buffer(name: str, known_family: bool) -> bool:
    """GPTBigCode calls its mask just "bias", which in an unknown model could be a real one."""
    is_bare_mask = known_family and name in ("bias", "transformer.bias")
    return is_bare_mask or bool(_OLD_BUFFER.fullmatch(name))


def layer_of(name: str) -> int | None:
    """The first number in a tensor's name: 3 for model.layers.3.mlp.up_proj.weight."""
    match = re.search(r"(?:^|\.)([0-9]{1,9})\.", name)
    return int(match[1]) if match else None
