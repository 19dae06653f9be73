"""Group an adapter's tensor keys by module, and by their role in that module."""

import re
from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.hf.adapter import KEY_PREFIX, Adapter
from llmconv.hf.names import unwrapped
from llmconv.text import listing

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
# The frozen original of a module in modules_to_save, and state that only training uses.
_IGNORED = re.compile(
    r"\.(original_module\.|lora_velora_embed|lora_monteclora_sampler\.|"
    r"trainable_tokens_original|ranknum$)"
)
# A state dict has the adapter's name after each of these. save_pretrained() takes it out.
_NAMED = re.compile(
    r"\.(lora_[ABE]|lora_embedding_[AB]|lora_magnitude_vector|ia3_l|trainable_tokens_delta|ranknum)"
    r"\.(?!(?:weight|bias)$)([^.]+)"
)


@dataclass(frozen=True)
class ModuleKeys:
    module: str  # the module's path in the unwrapped transformers model
    keys: dict[str, str]  # from a role in _ROLES to the tensor's key

    @property
    def wrapped_module(self) -> str:
        """The module's path, without the levels that PEFT adds for several target_parameters."""
        return self.module.replace(".base_layer", "")

    @property
    def spellings(self) -> tuple[str, ...]:
        """The module's path and, if the model was wrapped, the longer path that PEFT saw."""
        key, last = next(iter(self.keys.values())), self.module.rpartition(".")[2]
        wrapped = key.split(KEY_PREFIX, 1)[-1].rpartition(f"{last}.")[0] + last
        return (self.module,) if wrapped == self.module else (self.module, wrapped)


def sort_keys(adapter: Adapter) -> tuple[list[ModuleKeys], dict[str, str]]:
    """Return each module's keys, and a map from any other saved parameter's name to its key."""
    modules: dict[str, ModuleKeys] = {}
    others = {}
    for key, name in _plain_names(adapter).items():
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


def _plain_names(adapter: Adapter) -> dict[str, str]:
    """Map each relevant key to the name that save_pretrained() gives it in an unwrapped model."""
    keys = adapter.weights.tensors
    found = sorted({match[2] for key in keys if (match := _NAMED.search(unwrapped(key)))})
    if len(found) > 1:
        raise InputError(
            f"{adapter.folder.label} holds several adapters in one file",
            found=listing(found, 4),
            fix="save the one that you want with save_pretrained(..., selected_adapters=[NAME])",
        )
    named_copy = f".modules_to_save.{found[0] if found else 'default'}."
    names = {key: _NAMED.sub(r".\1", unwrapped(key)) for key in keys}
    present, plain = set(names.values()), {}
    for key, name in names.items():
        own = name.replace(named_copy, ".")
        original = own.replace(".modules_to_save.", ".")
        is_second_copy = original != name and original in present
        if not _IGNORED.search(name) and not is_second_copy:
            plain[key] = own
    return plain
