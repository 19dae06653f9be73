"""Find the base model's tensor that an adapter's key refers to."""

import re
from collections import defaultdict
from collections.abc import Collection

from llmconv.hf.model import HEAD_NAMES

# A weights file does not record module classes, so linear layers are recognised by name.
LINEAR_WEIGHT = re.compile(
    r".*\.(\w+_proj|proj|project_(in|out)|qkv|Wqkv|query_key_value|dense\w*|c_attn|c_fc|"
    r"fc(\d|_in|_out)|linear_\w+|merger\.mlp\.\d)\.weight"
)
_CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
# transformers renames a multimodal model's tensors as it loads them: language_model.model.layers on
# disk is model.language_model.layers in memory. Without these parts, the two names are equal.
_CONTAINERS = re.compile(r"^((model|language_model)\.)+|(?<=vision_tower\.)vision_model\.")


def is_conv1d(module: str, model_type: str) -> bool:
    """Return whether the module stores its weight as [in, out]."""
    return model_type in _CONV1D_TYPES and module.rpartition(".")[2] in _CONV1D_MODULES


class NameIndex:
    """Looks up a base model's tensor by the name that it has in a loaded model."""

    def __init__(self, known: Collection[str], known_family: bool) -> None:
        self._known = known
        self._without_prefix: dict[str, list[str]] = defaultdict(list)
        self._without_containers: dict[str, list[str]] = defaultdict(list)
        for name in known:
            self._without_prefix[name.partition(".")[2]].append(name)
            if not known_family:
                self._without_containers[_CONTAINERS.sub("", name)].append(name)

    def find(self, name: str) -> str | None:
        """Return the base's name for this tensor, or None if no tensor or several match."""
        first, _, rest = name.partition(".")
        spellings = [f"{head}.{rest}" for head in HEAD_NAMES] if first in HEAD_NAMES else [rest]
        if exact := next((other for other in (name, *spellings) if other in self._known), None):
            return exact
        # The text model comes first, since a tower's names may differ from it only in their prefix.
        found = self._without_containers.get(_CONTAINERS.sub("", name))
        found = found or self._without_prefix.get(name, [])
        return found[0] if len(found) == 1 else None
