"""A PEFT adapter folder: its config and tensors, not yet interpreted."""

import os
from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.events import note
from llmconv.files.documents import Json
from llmconv.files.folders import Folder, open_folder
from llmconv.files.kinds import ADAPTER_WEIGHTS, require_kind
from llmconv.text import command
from llmconv.weights.files import WeightFiles, find_entry

KEY_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    config: Json
    weights: WeightFiles

    @property
    def config_label(self) -> str:
        return self.folder.describe("adapter_config.json")


def open_adapter(folder: Folder) -> Adapter:
    require_kind(folder, "adapter")
    config = folder.json("adapter_config.json")
    return Adapter(folder, config, WeightFiles(folder, find_entry(folder, ADAPTER_WEIGHTS)))


def base_folder(adapter: Folder, revision: str | None) -> Folder:
    """The base model that an adapter's config names."""
    require_kind(adapter, "adapter")
    config = adapter.json("adapter_config.json")
    name = config.get("base_model_name_or_path")
    fix = command("llmconv", "merge", "--adapter-dir", adapter.label, "--model-dir", "BASE")
    if not name or not isinstance(name, str):
        raise InputError(f"{adapter.label} does not name its base model", fix=fix)
    # A relative path was relative to where training ran, which is often the adapter's parent.
    # Only one that cannot be a Hub id is looked for there.
    if adapter.root and name.startswith(".") and not os.path.exists(name):
        name = str(adapter.root.absolute().parent / name)
    note(f"the base model is {name}, from the adapter's config")
    stated = config.get("revision")
    try:
        return open_folder(name, revision or (stated if isinstance(stated, str) else None))
    except InputError as error:
        raise InputError(
            f"the base model that {adapter.label} names cannot be opened",
            found=error.message,
            fix=f"{error.fix}; or name the base yourself:\n{fix}",
        ) from error
