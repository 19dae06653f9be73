"""Open a PEFT adapter folder, and find its base model. The tensors are not interpreted here."""

import os
import re
from dataclasses import dataclass

from packaging.version import Version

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
    r"\.(unembed_tokens|experts\.w[123])\.lora_[AB]\.": (
        "Tinker",
        "merge it with tinker_cookbook.weights.build_hf_model()",
    ),
    r"\.experts\.(gate_up|gate|up|down)_proj\.lora_[AB]\.": (
        "Megatron",
        "merge it with Megatron Bridge's merge_lora.py, into a Hugging Face folder",
    ),
    r"\.lora_(gate_and_up|down)_[AB]$": (
        "NeMo AutoModel",
        "merge it with AutoModel's tools/merge_lora.py",
    ),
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
        """The PEFT release that saved the adapter, such as (0, 18).

        Releases before 0.18 recorded no version. They give (0,), which sorts below all others.
        """
        stated = str(self.config.get("peft_version") or 0)
        try:
            return Version(stated.partition("@")[0]).release[:2]  # a dev build appends @commit
        except ValueError:
            raise InputError(
                f"{self.config_label} has a bad value for peft_version",
                found=f"{stated!r:.80}",
                fix="set it to the version of PEFT that trained the adapter, such as 0.18.1",
            ) from None

    def lora_b_layout(self, stack: str) -> str | None:
        """Return the lora_B layout that Unsloth recorded for this stack of experts, or for all."""
        where = self.config_label
        record = parse_as(_Layouts, self.config.get("unsloth_fused_expert_lora") or {}, where)
        own = record.parameters.get(stack, _Layouts()).lora_B_layout
        return own or record.lora_B_layout or self.config.get("lora_B_layout")


def open_adapter(folder: Folder) -> Adapter:
    """Read an adapter's config and tensor headers. Warn of other adapters in its subfolders."""
    require_kind(folder, "adapter")
    config = folder.json("adapter_config.json")
    weights = WeightFiles(folder, find_entry(folder, ADAPTER_WEIGHTS))
    _refuse_foreign_keys(folder, weights)
    inner = folder.subfolders_with("adapter_config.json")
    if others := [name for name in inner if not is_trainer_checkpoint(name)]:
        warn(f"{folder.label} has more adapters in {listing(others, 3)}, which are not applied")
    return Adapter(folder, config, weights)


def _refuse_foreign_keys(folder: Folder, weights: WeightFiles) -> None:
    """Refuse another trainer's adapter, which has PEFT's file names but keys of its own."""
    for pattern, (framework, fix) in _FOREIGN_KEYS.items():
        if key := next(filter(re.compile(pattern).search, weights.tensors), None):
            raise InputError(
                f"{folder.label} is an adapter from {framework}, not from PEFT", found=key, fix=fix
            )


def base_folder(adapter: Folder, revision: str | None) -> Folder:
    """Open the base model that an adapter's config names."""
    require_kind(adapter, "adapter")
    find_entry(adapter, ADAPTER_WEIGHTS)  # report a foreign adapter before its missing base
    config = adapter.json("adapter_config.json")
    name = config.get("base_model_name_or_path")
    fix = command("llmconv", "merge", "--adapter-dir", adapter.label, "--model-dir", "BASE")
    if not name or not isinstance(name, str):
        raise InputError(f"{adapter.label} does not name its base model", fix=fix)
    # A relative path was relative to where training ran, which is often the adapter's parent.
    # Look there only for a path that starts with a dot, since any other may be a Hub id.
    if adapter.root and name.startswith(".") and not os.path.exists(name):
        name = str(adapter.root.absolute().parent / name)
    note(f"the base model is {name}, from the adapter's config")
    stated = None if revision else config.get("revision")
    if stated == "unsloth":
        warn(
            "the revision 'unsloth' is ignored: old Unsloth releases wrote it, but it is no branch"
        )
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
