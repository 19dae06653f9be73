"""Refuse an adapter that was saved wrongly, or whose training diverged."""

from collections.abc import Sequence

from llmconv.adapters.keys import sort_keys
from llmconv.adapters.settings import Settings
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.hf.adapter import Adapter
from llmconv.weights.dtypes import FLOAT_NAMES


def check_headers(adapter: Adapter, settings: Settings) -> None:
    """Refuse empty, quantized or sharded tensors, and ambiguous alphas. No values are read."""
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
    for entry in sort_keys(adapter)[0]:
        if entry.keys.keys() & {"up", "embedding_up"}:
            check_alpha_order(adapter, settings, entry.spellings)


def check_alpha_order(adapter: Adapter, settings: Settings, spellings: Sequence[str]) -> None:
    """Refuse a module whose alpha depends on an order of patterns that may have been lost.

    The first matching pattern wins, but PEFT before 0.22 may sort the patterns as it saves them.
    """
    patterns = list(settings.alpha_pattern or ())
    if settings.peft_type != "LORA" or adapter.peft_release >= (0, 22) or len(patterns) < 2:
        return
    if settings.has_rival_alphas(spellings) and patterns == sorted(patterns):
        raise InputError(
            f"{adapter.config_label} does not say which alpha {spellings[0]} was trained with",
            found="several patterns in alpha_pattern match that module",
            cause="the first match wins, but PEFT before 0.22 may have sorted the patterns when "
            "it saved them",
            fix="put the patterns in the order that training used; if they already are, set "
            "peft_version to 0.22.0, or remove the pattern that never applied",
        )


def check_embedding_scale(adapter: Adapter, config: Json) -> None:
    """Refuse an old PEFT's change to an embedding that multiplies its rows by a factor.

    Before 0.18, PEFT left that factor out of its own part of the output. The merged rows would get
    it, and PEFT today applies it too, so not even `validate` could tell.
    """
    # These are the models whose embedding module holds the factor in transformers 4.
    is_scaled = str(config["model_type"]).startswith("gemma3") or config.get("scale_embedding")
    if not is_scaled or adapter.peft_release >= (0, 18):
        return
    for entry in sort_keys(adapter)[0]:
        if "embed_tokens" in entry.module and entry.keys.keys() & {"embedding_up", "token_rows"}:
            fix = "serve it with the PEFT that trained it, or train again with a later one"
            if entry.keys.keys() & {"embedding_up", "token_rows", "magnitude"} == {"embedding_up"}:
                fix = (
                    f"give {entry.module} an entry in alpha_pattern, with its alpha divided by the "
                    "square root of its width, and set peft_version to 0.18.0"
                )
            raise InputError(
                f"{adapter.config_label} does not say how strongly {entry.module} was adapted",
                found=f"peft_version is {adapter.config.get('peft_version', 'unset')}",
                cause="this model scales up its embedding, and PEFT before 0.18 trained the "
                "adapter's part without that scale",
                fix="if PEFT 0.18 or later trained it, set peft_version to that release; "
                f"otherwise {fix}",
            )


def _check_gathered(adapter: Adapter) -> None:
    """Refuse one FSDP rank's shard, which has only some rows or a flat slice of each tensor."""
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
