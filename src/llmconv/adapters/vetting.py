"""Signs that an adapter was saved wrongly, or that its training failed."""

from collections.abc import Iterable

import numpy as np

from llmconv.adapters.settings import Settings
from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.hf.adapter import Adapter
from llmconv.hf.model import Model
from llmconv.hf.names import layer_of
from llmconv.text import listing
from llmconv.weights.source import FLOAT_NAMES


def check_headers(adapter: Adapter, settings: Settings) -> None:
    for name, info in adapter.weights.tensors.items():
        pruned = settings.peft_type == "ADALORA" and len(info.shape) == 2 and any(info.shape)
        if info.elements == 0 and not pruned:
            raise InputError(
                f"{adapter.folder.label} holds empty tensors",
                found=f"{name} is {info}",
                cause="it was saved while its weights were sharded (DeepSpeed ZeRO-3 or FSDP)",
                fix="gather the weights and save again, or recover them from a trainer checkpoint",
            )
        if info.dtype not in FLOAT_NAMES and name.endswith("weight"):
            raise InputError(
                f"{adapter.folder.label} holds quantized tensors",
                found=f"{name} is {info}",
                fix="keep the modules in modules_to_save unquantized, and save again",
            )


def check_values(adapter: Adapter) -> None:
    """Read the whole adapter once, so that a diverged run is refused before any writing."""
    for name, info in adapter.weights.tensors.items():
        for rows in info.blocks(joined=8):
            if not np.isfinite(adapter.weights.read_float32(name, rows)).all():
                raise InputError(
                    f"{adapter.folder.label} holds non-finite values (NaN or infinity)",
                    found=f"in {name}",
                    cause="the training run diverged, often from float16 overflow",
                    fix="use an earlier checkpoint, or train again in bfloat16",
                )


def warn_of_gaps(base: Model, adapter: Adapter) -> None:
    """Warn of tensors that the config calls for and the file lacks; PEFT would not notice."""
    config, label = adapter.config, adapter.folder.label
    ours, theirs = base.weights.tensors, adapter.weights.tensors
    if (
        config.get("bias") == "lora_only"
        and _has_linear_bias(ours)
        and not _has_linear_bias(theirs)
    ):
        warn(f"{label} has bias=lora_only but holds no biases; PEFT 0.18 does not save them")

    targets = config.get("target_modules")
    covers_every_layer = (
        isinstance(targets, list)
        and all(layer_of(f"{name}.") is None for name in targets)
        and config.get("layers_to_transform") is None
        and not config.get("exclude_modules")
    )
    adapted = _layers(theirs)
    if covers_every_layer and adapted and (skipped := sorted(_layers(ours) - adapted)):
        warn(
            f"{label} has no tensors for layer {listing(skipped, 4)}, though its config covers "
            "every layer; check that it was trained on this model"
        )


def _has_linear_bias(names: Iterable[str]) -> bool:
    return any(
        name.endswith(".bias") and "norm" not in name and "ln_" not in name for name in names
    )


def _layers(names: Iterable[str]) -> set[int]:
    return {layer for layer in map(layer_of, names) if layer is not None}
