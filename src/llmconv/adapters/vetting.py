"""Signs that an adapter was saved wrongly, or that its training failed."""

from collections.abc import Iterable

from llmconv.adapters.keys import sort_keys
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
    _check_gathered(adapter)
    _warn_of_lost_order(adapter, settings)


def _warn_of_lost_order(adapter: Adapter, settings: Settings) -> None:
    """The first matching pattern wins, but PEFT 0.18 and earlier sort them as they save."""
    patterns = list(settings.alpha_pattern or ())
    if settings.peft_type != "LORA" or len(patterns) < 2 or patterns != sorted(patterns):
        return
    rivals = (m.module for m in sort_keys(adapter)[0] if settings.has_rival_alphas(m.spellings))
    if module := next(rivals, None):
        warn(
            f"several alpha patterns in {adapter.config_label} match {module}, and the first is "
            "used; PEFT may have sorted them, so check that training had them in this order"
        )


def _check_gathered(adapter: Adapter) -> None:
    """FSDP gives each rank some rows of every tensor, or a flat run of its values."""
    for entry in sort_keys(adapter)[0]:
        if not entry.keys.keys() >= {"up", "down"}:
            continue
        up, down = (adapter.weights.tensors[entry.keys[role]] for role in ("up", "down"))
        if min(len(up.shape), len(down.shape)) < 2 or up.shape[1] != down.shape[0]:
            raise InputError(
                f"{adapter.folder.label} holds only one rank's shard of its tensors",
                found=f"{entry.module} has lora_A {list(down.shape)} and lora_B {list(up.shape)}, "
                "which cannot be multiplied",
                cause="it was saved while its weights were sharded (FSDP or DeepSpeed)",
                fix="save it again with FSDP's FULL_STATE_DICT, or gather a trainer checkpoint "
                "with `accelerate merge-weights`",
            )


def check_values(adapter: Adapter) -> None:
    """Read the whole adapter once, so that a diverged run is refused before any writing."""
    import numpy as np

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
    endings = tuple(f".{name}.weight" for name in targets) if isinstance(targets, list) else ()
    targeted = _layers(name for name in ours if name.endswith(endings))
    if covers_every_layer and adapted and (skipped := sorted(targeted - adapted)):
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
