"""Tell models, adapters, checkpoints and engines apart, so that a mix-up gets a useful error."""

import re
from collections.abc import Sequence

from llmconv.errors import InputError
from llmconv.files.folders import Folder
from llmconv.files.other_formats import refuse_other_format
from llmconv.text import command, listing, natural_order

_DESCRIPTIONS = {
    "model": "a Hugging Face model",
    "adapter": "a PEFT adapter",
    "checkpoint": "a TensorRT-LLM checkpoint",
    "engine": "a TensorRT-LLM engine",
}
_MARKERS = ("adapter_config.json", "config.json")
# The subfolder of a checkpoint or engine that has the tokenizer and the Hugging Face configs.
TOKENIZER_FOLDER = "tokenizer"
SKETCH_FILE = "llmconv.sketches"  # not *.safetensors, or servers would load it as weights
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def kind_of(folder: Folder) -> str:
    has_weights = not folder.names.isdisjoint(MODEL_WEIGHTS)
    is_model = has_weights and "config.json" in folder.names  # lone weights may be a value head
    if "adapter_config.json" in folder.names and not is_model:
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
    if folder.names.isdisjoint(_MARKERS):
        raise _unrecognised(folder, marker)
    found = "adapter" if wanted == "adapter" and marker in folder.names else kind_of(folder)
    if found == wanted:
        return
    if wanted == "adapter":
        refuse_other_format(folder)
        _refuse_outer_folder(folder, [marker])
    fix = f"pass it as --{found}-dir, to a command that takes one"
    if found == "adapter" and wanted == "model":
        fix = command("llmconv", "merge", "--adapter-dir", folder.label)
    elif found == "model" and wanted == "checkpoint":
        fix = command("llmconv", "convert", "--model-dir", folder.label)
    raise InputError(
        f"{folder.label} is {_DESCRIPTIONS[found]}, not {_DESCRIPTIONS[wanted]}", fix=fix
    )


def is_trainer_checkpoint(subfolder: str) -> bool:
    return bool(re.search(r"(^|/)(checkpoint-|epoch_|global_step_?)\d", subfolder))


def _refuse_outer_folder(folder: Folder, markers: Sequence[str]) -> None:
    """Refuse a folder whose saves are in subfolders. Suggest the final save, or the latest."""
    saves = next(filter(None, map(folder.subfolders_with, markers)), [])
    if not saves or "snapshots" in folder.names:
        return
    finals = [name for name in saves if not is_trainer_checkpoint(name)]
    best = next((name for name in finals if "final" in name), (finals or saves)[-1])
    place = folder.describe(best)
    fix = f"pass one of them; the {'final one' if finals else 'latest'} is"
    if len(finals) > 1 and "final" not in best:
        fix = "pass one of them, such as"
    if folder.root is None:
        place = f"local/{best}"
        fix = f"run `hf download {folder.label} --local-dir local`, and {fix}"
    kind = "is a Trainer output folder, with its saves"
    if all(name in folder.subfolders_with("llmconv.json") for name in saves):
        kind = "has llmconv's outputs"
    raise InputError(
        f"{folder.label} {kind} in subfolders",
        found=listing([best, *(name for name in saves if name != best)], 5),
        fix=f"{fix} {command(place)}",
    )


def _unrecognised(folder: Folder, marker: str) -> InputError:
    refuse_other_format(folder)
    _refuse_outer_folder(folder, [marker, *_MARKERS])
    children = sorted({name.split("/")[0] for name in folder.names}, key=natural_order)
    fix = "pass the folder that save_pretrained() wrote"
    if "snapshots" in children:
        fix = "this is a Hub cache entry: pass the Hub id, or a folder under snapshots/"
    return InputError(
        f"{folder.label} has no {marker}", found=listing(children, 5) or "an empty folder", fix=fix
    )
