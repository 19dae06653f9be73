"""Check weight files that lie beside a model or an adapter, but that its loader would not read.

Some trainers save what they trained besides the LoRA matrices, such as embeddings and norms, in a
file of their own. A merge without that file would not give the trained model.
"""

import re
from collections.abc import Collection, Iterator

from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.folders import Folder
from llmconv.hf.adapter import Adapter
from llmconv.hf.names import unwrapped
from llmconv.text import listing
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.files import WeightFiles
from llmconv.weights.pickle_names import pickled_strings
from llmconv.weights.safetensors_file import SafetensorsFile
from llmconv.weights.source import TensorSource

_WEIGHT_FILE = re.compile(r"[^/]+\.(safetensors|bin|pt|pth|ckpt)")
# State for resuming a run, and the trainer's own copy of what it also saved for Hugging Face.
_TRAINING_STATE = re.compile(
    r"optim|scheduler|rng_state|random_states|scaler|_args\.|_states?[._]|sampler|dataloader|"
    r"_fsdp|^adapter_model\.pt$"
)
_MODEL_FILES = "model|pytorch_model"
_ROUNDING_ERROR = {"BF16": 2**-8, "F16": 2**-11, "F32": 2**-24}
_PART_OF_A_MODEL = re.compile(r"-\d+-of-\d+\.|^(hf_model_|meta_model_|consolidated)")
# File names that suggest trained weights (LongLoRA, LLaVA), for when the contents are unknown.
_NAMED_AS_TRAINED = re.compile(r"trainable|projector|embed|lm_head")
_PARAMETER = re.compile(r"[\w.]+\.(weight|bias)|[\w.]+\.lora_[\w.]+")


def check_beside_adapter(adapter: Adapter, base: WeightFiles | None) -> None:
    """Refuse a file with trained weights that the adapter lacks. Warn of other unused weights.

    A whole model beside the adapter is allowed. Without `base`, a config.json is the sign of one.
    """
    folder, unused = adapter.folder, []
    own = {_bare_name(name) for name in adapter.weights.tensors}
    for file in _unread(folder, adapter.weights):
        names = None if _PART_OF_A_MODEL.search(file) else _tensor_names(folder, file)
        if names and all(name.startswith("v_head.") for name in names):
            warn(
                f"{folder.describe(file)} holds a value head, which the merged model will not have"
            )
            continue
        extra = {name for name in names or () if name not in own and "lora_" not in name}
        whole = _is_whole(extra, base) if base else "config.json" in folder.names
        if (extra and not whole) or (not names and _NAMED_AS_TRAINED.search(file)):
            raise InputError(
                f"{folder.describe(file)} holds weights that are not in the adapter",
                found=listing(sorted(extra), 3),
                cause="some trainers save embeddings, norms or a projector apart from the LoRA "
                "matrices; a merge without them would not give the trained model",
                fix="if they were trained, first add the file's tensors to "
                f"{adapter.weights.entry} under the same names; in either case, move the file away",
            )
        if names is None or names:  # the file holds weights, or might
            unused.append(file)
    if unused:
        warn(
            f"{folder.label} also holds {listing(unused, 3)}, which is not used: only "
            f"{adapter.weights.entry} is applied to the base"
        )


def check_beside_model(folder: Folder, weights: WeightFiles) -> None:
    """Refuse an unread file that has LoRA tensors, or overrides some of the model's tensors.

    Another whole copy is allowed, since models are often published in several formats.
    """
    own = {unwrapped(name) for name in weights.tensors}
    for file in _unread(folder, weights):
        if _PART_OF_A_MODEL.search(file) or file.startswith("adapter_model."):
            continue
        names = _tensor_names(folder, file) if folder.root else None  # avoid a large download
        if names and _is_whole(names, weights):
            continue
        if changes := sorted(name for name in names or () if name in own or "lora_" in name):
            raise _other_values(folder, file, listing(changes, 3))
        if names or _NAMED_AS_TRAINED.search(file):
            warn(f"{folder.describe(file)} is not among the model's weight files, and is not used")


def refuse_differing_copies(folder: Folder, weights: WeightFiles) -> None:
    """Refuse a second set of weights in the folder if any value differs from the set in use.

    Saving a fine-tune into a copy of its base can leave the base's files beside it, in another
    format or sharding. Nothing then says which of the two is meant.
    """
    own = {unwrapped(name): name for name in weights.tensors}
    for file in _unread(folder, weights):
        is_copy = re.match(rf"({weights.entry.partition('.')[0]}|{_MODEL_FILES})\b", file)
        # On the Hub, other formats are the publisher's own copies, so they are not downloaded.
        is_at_hand = folder.root or re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", file)
        if not (is_copy and is_at_hand and _may_hold(folder, file, own)):
            continue
        other = WeightFiles(folder, file)
        other.fetch()
        for theirs in other.tensors:
            ours = own.get(unwrapped(theirs))
            if ours and not _hold_the_same(weights, ours, other, theirs):
                raise _other_values(folder, file, f"{ours} is not the same in {weights.entry}")


def _may_hold(folder: Folder, file: str, names: Collection[str]) -> bool:
    return folder.root is None or not (_tensor_names(folder, file) or set()).isdisjoint(names)


def _hold_the_same(first: TensorSource, name: str, second: TensorSource, other: str) -> bool:
    """Return whether two tensors are equal, apart from rounding to different dtypes."""
    import numpy as np

    info, theirs = first.tensors[name], second.tensors[other]
    if not {info.dtype, theirs.dtype} <= FLOAT_NAMES.keys():
        return True  # an integer buffer, or a quantized variant
    coarser = {info.dtype, theirs.dtype} - ({info.dtype} & {theirs.dtype})
    share = max((_ROUNDING_ERROR.get(dtype, 0) for dtype in coarser), default=0)
    floor = 2**-25 * ("F16" in coarser)  # half of float16's smallest value
    return info.shape == theirs.shape and all(
        np.allclose(*values, rtol=share, atol=floor, equal_nan=True)
        for rows in info.blocks()
        for values in [(first.read_float32(name, rows), second.read_float32(other, rows))]
    )


def _other_values(folder: Folder, file: str, found: str) -> InputError:
    return InputError(
        f"{folder.describe(file)} holds other values for some of the weights in {folder.label}",
        found=found,
        cause="transformers would not read this file, but it may hold the trained weights",
        fix="move the files of the older save away; if this file holds only what training "
        "changed, load it into the model and save that again",
    )


def _unread(folder: Folder, read: WeightFiles) -> Iterator[str]:
    for file in sorted(folder.names - read.file_names):
        if _WEIGHT_FILE.fullmatch(file) and not _TRAINING_STATE.search(file):
            yield file


def _tensor_names(folder: Folder, file: str) -> set[str] | None:
    """Return the names of a file's tensors, or None if it may have some that cannot be listed."""
    if folder.root is None and re.match(rf"({_MODEL_FILES}|adapter_model)\b", file):
        return None  # a whole second copy is not downloaded just to be looked at
    if not (path := folder.path(file)).is_file():
        return set()
    if file.endswith(".safetensors"):
        try:
            return set(map(_bare_name, SafetensorsFile(path).tensors))
        except InputError:
            return None
    strings = pickled_strings(path)
    if "param_groups" in strings or not any("_rebuild_" in text for text in strings):
        return set()  # an optimizer's state, or no tensors at all
    return set(map(_bare_name, filter(_PARAMETER.fullmatch, strings))) or None


def _bare_name(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)", "", unwrapped(name))


def _is_whole(names: set[str], model: WeightFiles) -> bool:
    """Return whether the names amount to a whole model. Copies differ in tied heads and buffers."""
    return len(names) >= 0.8 * len(model.tensors)
