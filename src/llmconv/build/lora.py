"""An engine that applies adapters at run time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmconv.build.flags import Flags, take_number
from llmconv.errors import InputError
from llmconv.files.folders import Folder, local_folder
from llmconv.store.manifest import InputSnapshot, read_manifest
from llmconv.text import command
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.lora import MODULES, LoadedAdapter, load_adapter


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


def demand_of(
    folders: Sequence[Folder], checkpoint: Checkpoint, rearranged: set[str]
) -> LoraDemand:
    """`rearranged` names the modules whose rows in the checkpoint are not Hugging Face's."""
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
    return LoraDemand(max(a.rank for a in adapters), sum(a.gpu_bytes(config) for a in adapters))


def as_trained(folder: Folder) -> str:
    """The PEFT folder that this one is, or was exported from."""
    manifest = read_manifest(folder)
    return manifest.inputs[-1].location if manifest and manifest.inputs else folder.label


def _faults(adapter: LoadedAdapter, checkpoint_digest: str, rearranged: set[str]) -> Iterator[str]:
    yield from adapter.failures + adapter.hazards
    if not adapter.rank:
        yield "it has no factors"
    manifest = read_manifest(adapter.folder)
    if manifest and manifest.kind == "lora":
        if checkpoint_digest not in (record.digest for record in manifest.inputs):
            yield "it was exported for another checkpoint"
    elif moved := rearranged & {module for _, module in adapter.factors}:
        yield f"the checkpoint folds or reorders the rows of {min(moved)}, and its factors do not"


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
