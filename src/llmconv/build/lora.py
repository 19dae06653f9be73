"""Check the adapters that an engine will apply at run time, and choose its LoRA flags."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from llmconv.build.flags import Flags, take_number
from llmconv.errors import InputError
from llmconv.files.folders import Folder, local_folder
from llmconv.store.manifest import InputSnapshot, read_manifest
from llmconv.text import command
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.engine import LoraConfig
from llmconv.trtllm.lora import MODULES, LoadedAdapter, load_adapter
from llmconv.trtllm.lora_cache import LoraSizes, lora_sizes

_EVERY_MODULE = [name for name, _ in MODULES.values()]


def lora_folders(locations: Sequence[Path]) -> list[Folder]:
    """Return the adapter folders. A parent folder is replaced by the adapters inside it."""
    folders = []
    for folder in map(local_folder, locations):
        inner = (
            []
            if "adapter_config.json" in folder.names
            else folder.subfolders_with("adapter_config.json")
        )
        folders += [local_folder(folder.describe(name)) for name in inner] or [folder]
    return folders


def largest_rank(folders: Sequence[Folder], checkpoint: Checkpoint, rearranged: set[str]) -> int:
    """Return the largest LoRA rank among the adapters. Refuse any that would be misapplied.

    `rearranged` names the modules whose rows the checkpoint has rescaled or reordered.
    """
    config, digest = checkpoint.config, InputSnapshot.of("", checkpoint.folder).record().digest
    adapters = [load_adapter(folder, config) for folder in folders]
    for adapter in adapters:
        if fault := next(_faults(adapter, digest, rearranged), None):
            words = ["--checkpoint-dir", checkpoint.folder.label, "--force", "--adapter-dir"]
            raise InputError(
                f"TensorRT-LLM would not apply {adapter.folder.label} as it was trained",
                cause=fault,
                fix=command("llmconv", "export-lora", *words, as_trained(adapter.folder)),
            )
    return max(adapter.rank for adapter in adapters)


def as_trained(folder: Folder) -> str:
    """Return the PEFT adapter that this folder was exported from, or else the folder itself."""
    manifest = read_manifest(folder)
    return manifest.inputs[-1].location if manifest and manifest.inputs else folder.label


def _faults(adapter: LoadedAdapter, checkpoint_digest: str, rearranged: set[str]) -> Iterator[str]:
    yield from adapter.failures + adapter.hazards
    if not adapter.rank:
        yield "the adapter has no LoRA factors"
    manifest = read_manifest(adapter.folder)
    if manifest and manifest.kind == "lora":
        if checkpoint_digest not in (record.digest for record in manifest.inputs):
            yield "the adapter was exported for another checkpoint"
    elif moved := rearranged & {module for _, module in adapter.factors}:
        yield f"the checkpoint folds or reorders the rows of {min(moved)}, unlike the adapter"


def with_lora(flags: Flags, needed_rank: int) -> Flags:
    """Return the flags with those that enable LoRA at run time.

    All seven modules are targeted, because the loader drops an adapter's untargeted modules.
    --lora_dir is not passed on, because trtllm-build would build in the first adapter's saved head.
    """
    flags = dict(flags)
    rank = take_number(flags, "--max_lora_rank", None) or needed_rank
    if rank < needed_rank:
        raise InputError(
            f"--max_lora_rank {rank} is less than an adapter's rank of {needed_rank}",
            fix="leave it out, or raise it",
        )
    ours = {"--lora_plugin": ["auto"], "--lora_target_modules": _EVERY_MODULE}
    if clash := next((flag for flag in (*ours, "--lora_dir") if flag in flags), None):
        raise InputError(
            f"{clash} cannot be used with --lora-dir, which sets up LoRA itself", fix="leave it out"
        )
    return flags | ours | {"--max_lora_rank": [str(rank)]}


def sizes_from_flags(config: CheckpointConfig, flags: Flags) -> LoraSizes | None:
    """Return the adapters' sizes for an engine built with these flags. None if it takes none."""
    if flags.get("--lora_plugin", ["disable"]) == ["disable"]:
        return None
    rank = take_number(dict(flags), "--max_lora_rank", None) or LoraConfig().max_lora_rank
    return lora_sizes(config, rank, flags.get("--lora_target_modules", _EVERY_MODULE))
