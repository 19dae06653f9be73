"""An engine that applies adapters at run time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmconv.build.flags import Flags, take_number
from llmconv.errors import InputError
from llmconv.files.folders import Folder, local_folder
from llmconv.text import command
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.lora import MODULES, load_adapter


@dataclass(frozen=True)
class LoraDemand:
    rank: int  # the largest
    gpu_bytes: int  # of all the adapters, on one GPU


def lora_folders(locations: Sequence[Path]) -> list[Folder]:
    """A folder that holds exported adapters stands for them all."""
    folders = []
    for folder in map(local_folder, locations):
        inner = (
            []
            if "adapter_config.json" in folder.names
            else folder.subfolders_with("adapter_config.json")
        )
        folders += [local_folder(folder.describe(name)) for name in inner] or [folder]
    return folders


def demand_of(folders: Sequence[Folder], config: CheckpointConfig, checkpoint: Path) -> LoraDemand:
    adapters = [load_adapter(folder, config) for folder in folders]
    for adapter in adapters:
        if faults := adapter.failures + adapter.hazards or ["it has no factors"] * (
            not adapter.rank
        ):
            words = ["--checkpoint-dir", checkpoint, "--adapter-dir", adapter.folder.label]
            raise InputError(
                f"TensorRT-LLM would not apply {adapter.folder.label} as it was trained",
                cause=faults[0],
                fix=command("llmconv", "export-lora", *words),
            )
    return LoraDemand(max(a.rank for a in adapters), sum(a.gpu_bytes(config) for a in adapters))


def with_lora(flags: Flags, demand: LoraDemand) -> Flags:
    """All seven modules are targeted, since the loader drops any other from a later adapter.

    trtllm-build is not given --lora_dir, from whose first adapter it would take a saved head.
    """
    flags = dict(flags)
    rank = take_number(flags, "--max_lora_rank", None) or demand.rank
    if rank < demand.rank:
        raise InputError(
            f"--max_lora_rank {rank} is less than an adapter's rank of {demand.rank}",
            fix="leave it out, or raise it",
        )
    ours = {"--lora_plugin": ["auto"], "--lora_target_modules": [n for n, _ in MODULES.values()]}
    if clash := next((flag for flag in (*ours, "--lora_dir") if flag in flags), None):
        raise InputError(f"{clash} cannot go with --lora-dir, which decides it", fix="leave it out")
    return flags | ours | {"--max_lora_rank": [str(rank)]}
