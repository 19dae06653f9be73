"""A PEFT adapter folder: its config and tensors, not yet interpreted."""

import os
import re
from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.events import note, warn
from llmconv.files.documents import Document, Json, parse_as
from llmconv.files.folders import Folder, open_folder
from llmconv.files.kinds import ADAPTER_WEIGHTS, is_trainer_checkpoint, require_kind
from llmconv.text import command, listing
from llmconv.weights.files import WeightFiles, find_entry

KEY_PREFIX = "base_model.model."
_FOREIGN_KEYS = {
    r"\.lora_[ab]$": ("MLX", "merge it with mlx_lm.fuse, and pass the result to `llmconv convert`"),
    r"\.linear_(in|out)\.weight$": ("NeMo", "export it with NeMo, as a Hugging Face PEFT adapter"),
}


class _Layouts(Document):
    lora_B_layout: str | None = None
    parameters: dict[str, "_Layouts"] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    config: Json
    weights: WeightFiles

    @property
    def config_label(self) -> str:
        return self.folder.describe("adapter_config.json")

    @property
    def peft_release(self) -> tuple[int, ...]:
        """Such as (0, 18). Before that release none was recorded, and () sorts below them all."""
        stated = str(self.config.get("peft_version"))
        return tuple(int(number) for number in re.findall(r"\d{1,9}", stated)[:2])

    def lora_b_layout(self, stack: str) -> str | None:
        """What Unsloth recorded for this stack of experts, or else for all of them."""
        where = self.config_label
        record = parse_as(_Layouts, self.config.get("unsloth_fused_expert_lora") or {}, where)
        own = record.parameters.get(stack, _Layouts()).lora_B_layout
        return own or record.lora_B_layout or self.config.get("lora_B_layout")


def open_adapter(folder: Folder) -> Adapter:
    require_kind(folder, "adapter")
    config = folder.json("adapter_config.json")
    weights = WeightFiles(folder, find_entry(folder, ADAPTER_WEIGHTS))
    _refuse_foreign_keys(folder, weights)
    inner = folder.subfolders_with("adapter_config.json")
    if others := [name for name in inner if not is_trainer_checkpoint(name)]:
        warn(f"{folder.label} has more adapters in {listing(others, 3)}, which are not applied")
    return Adapter(folder, config, weights)


def _refuse_foreign_keys(folder: Folder, weights: WeightFiles) -> None:
    """Renaming another framework's file does not change its layout."""
    for pattern, (framework, fix) in _FOREIGN_KEYS.items():
        if key := next(filter(re.compile(pattern).search, weights.tensors), None):
            raise InputError(
                f"{folder.label} is an adapter from {framework}, not from PEFT", found=key, fix=fix
            )


def base_folder(adapter: Folder, revision: str | None) -> Folder:
    """The base model that an adapter's config names."""
    require_kind(adapter, "adapter")
    find_entry(adapter, ADAPTER_WEIGHTS)  # another framework's config names no base either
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
    stated = None if revision else config.get("revision")
    if stated == "unsloth":
        warn("the revision 'unsloth' is ignored: Unsloth once wrote it, and it is no branch")
    elif stated and isinstance(stated, str):
        revision = stated
        if not os.path.exists(name):
            note(f"its revision is {revision}, from the same config; --revision overrides it")
            fix += f"\nif the revision {revision} is gone, pass --revision main"
    try:
        return open_folder(name, revision)
    except InputError as error:
        raise InputError(
            f"the base model that {adapter.label} names cannot be opened",
            found=error.message,
            fix=f"{error.fix}; or name the base yourself:\n{fix}",
        ) from error
