"""Finds the base model's tensor that an adapter's key refers to."""

from collections.abc import Collection

from llmconv.hf.model import HEAD_NAMES

_CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")


def is_conv1d(module: str, model_type: str) -> bool:
    """Whether the module stores its weight as [in, out]."""
    return model_type in _CONV1D_TYPES and module.rpartition(".")[2] in _CONV1D_MODULES


def match_name(name: str, known: Collection[str]) -> str | None:
    """The known name that equals this one, with or without the base model's prefix."""
    first, _, rest = name.partition(".")
    if name in known:
        return name
    if first in HEAD_NAMES:
        return next((f"{head}.{rest}" for head in HEAD_NAMES if f"{head}.{rest}" in known), None)
    if rest in known:
        return rest
    longer = [other for other in known if other.partition(".")[2] == name]
    return longer[0] if len(longer) == 1 else None
