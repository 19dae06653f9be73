"""Sorts an adapter's keys by the module that they belong to, and by their role there."""

import re
from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.hf.adapter import KEY_PREFIX, Adapter

# Longer endings first, since several of them end in "weight" or "bias".
_ROLES = {
    r"lora_A(\.weight)?": "down",
    r"lora_B(\.weight)?": "up",
    r"lora_B\.bias": "up_bias",
    r"lora_E": "singular_values",
    r"lora_embedding_A": "embedding_down",
    r"lora_embedding_B": "embedding_up",
    r"lora_magnitude_vector(\.weight)?": "magnitude",
    r"ia3_l": "ia3",
    r"token_adapter\.trainable_tokens_delta": "token_rows",
    r"((token_adapter\.)?base_layer\.)?weight": "weight",
    r"((token_adapter\.)?base_layer\.)?bias": "bias",
}
_ENDINGS = [(re.compile(rf"(.+?)\.{ending}"), role) for ending, role in _ROLES.items()]
# The untrained twin of a saved module, and state that only training uses.
_IGNORED = re.compile(r"\.(original_module\.|lora_velora_embed|lora_monteclora_sampler\.|ranknum$)")


@dataclass(frozen=True)
class ModuleKeys:
    module: str  # its path as the adapter has it
    keys: dict[str, str]  # by role


def sort_keys(adapter: Adapter) -> tuple[list[ModuleKeys], dict[str, str]]:
    """Returns each module's keys; and the keys of any other saved parameters, by parameter name."""
    modules: dict[str, ModuleKeys] = {}
    others = {}
    for key in adapter.weights.tensors:
        plain = key.replace(".modules_to_save.", ".")
        if _IGNORED.search(key) or (plain != key and plain in adapter.weights.tensors):
            continue
        name = key.removeprefix(KEY_PREFIX)
        matches = ((match[1], role) for end, role in _ENDINGS if (match := end.fullmatch(name)))
        module, role = next(matches, (None, None))
        if module is None or role is None:
            others[name] = key
            continue
        keys = modules.setdefault(module, ModuleKeys(module, {})).keys
        if keys.setdefault(role, key) != key:
            raise InputError(
                f"{adapter.folder.label} holds one tensor under two names",
                found=f"{keys[role]} and {key}",
                fix="save the adapter again with save_pretrained()",
            )
    return list(modules.values()), others
