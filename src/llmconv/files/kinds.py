"""Tells the kinds of folder apart, so that a mix-up gets a useful message."""

from llmconv.errors import InputError
from llmconv.files.folders import Folder
from llmconv.text import command, listing, natural_order

_DESCRIPTIONS = {
    "model": "a Hugging Face model",
    "adapter": "a PEFT adapter",
    "checkpoint": "a TensorRT-LLM checkpoint",
    "engine": "a TensorRT-LLM engine",
}
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def kind_of(folder: Folder) -> str:
    has_weights = not folder.names.isdisjoint(MODEL_WEIGHTS)
    if "adapter_config.json" in folder.names and not has_weights:
        return "adapter"
    if "config.json" not in folder.names:
        raise _unrecognised(folder, "config.json or adapter_config.json")
    config = folder.json("config.json")
    if "pretrained_config" in config:
        return "engine"
    if "architecture" in config and not has_weights:
        return "checkpoint"
    return "model"


def require_kind(folder: Folder, wanted: str) -> None:
    marker = "adapter_config.json" if wanted == "adapter" else "config.json"
    if folder.names.isdisjoint(("config.json", "adapter_config.json")):
        raise _unrecognised(folder, marker)
    found = "adapter" if wanted == "adapter" and marker in folder.names else kind_of(folder)
    if found == wanted:
        return
    fix = f"pass it as --{found}-dir, to a command that takes one"
    if found == "adapter" and wanted == "model":
        fix = command("llmconv", "merge", "--adapter-dir", folder.label)
    elif found == "model" and wanted == "checkpoint":
        fix = command("llmconv", "convert", "--model-dir", folder.label)
    raise InputError(
        f"{folder.label} is {_DESCRIPTIONS[found]}, not {_DESCRIPTIONS[wanted]}", fix=fix
    )


def _unrecognised(folder: Folder, marker: str) -> InputError:
    children = sorted({name.split("/")[0] for name in folder.names}, key=natural_order)
    if saves := [name for name in children if name.startswith("checkpoint-")]:
        return InputError(
            f"{folder.label} is a Trainer output folder, with only checkpoints inside",
            found=listing(saves, 5),
            fix=f"pass one of them; the latest is {command(folder.describe(saves[-1]))}",
        )
    fix = "pass the folder that save_pretrained() wrote"
    if "snapshots" in children:
        fix = "this is a Hub cache entry: pass the Hub id, or a folder under snapshots/"
    return InputError(
        f"{folder.label} has no {marker}", found=listing(children, 5) or "an empty folder", fix=fix
    )
