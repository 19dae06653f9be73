"""Warn if llmconv and the installed transformers read a config differently.

llmconv reads a config as its author meant it, whether transformers 4 or 5 wrote it. A user who
loads the same folder with the other major version may get a different model.
"""

from llmconv.events import warn
from llmconv.files.documents import Json
from llmconv.hf.config import LEGACY_FALCON_KEYS, with_both_rope_spellings
from llmconv.hf.stored import StoredModel
from llmconv.trtllm.machine import package_version

_Rope = tuple[object, object, object]  # rope_theta, the rotary fraction and the scaling type


def warn_of_other_readings(model: StoredModel) -> None:
    """Warn of early Falcon keys and of RoPE settings. The model's family must be a known one."""
    saved, where = model.folder.json("config.json"), model.config_label
    # n_embed is the one early name that FalconConfig still takes.
    early = sorted(saved.keys() & LEGACY_FALCON_KEYS.keys() - {"n_embed"})
    if early and model.config["model_type"] == "falcon":
        warn(f"llmconv reads the early Falcon key {early[0]} in {where}, and transformers does not")
    ours = _rope(with_both_rope_spellings(model.config, where), new_keys=True)
    readings = {"4": _rope(model.config, new_keys=False), "5": _rope(model.config, new_keys=True)}
    if all(reading == ours for reading in readings.values()):
        return
    installed = package_version("transformers") or ""  # importing it would take seconds
    theirs = readings["4" if installed.startswith("4.") else "5"]
    if installed and theirs != ours:
        warn(
            f"transformers {installed} reads the rope settings in {where} as {_in_words(theirs)}; "
            f"llmconv reads {_in_words(ours)}"
        )


def _rope(config: Json, new_keys: bool) -> _Rope:
    """Return the RoPE settings as transformers 5 reads them, or without `new_keys` as 4 does."""
    base, fraction = config.get("rope_theta"), config.get("partial_rotary_factor")
    if config["model_type"] == "gpt_neox":
        base, fraction = config.get("rotary_emb_base"), config.get("rotary_pct") or 0.25
    stated = config.get("rope_scaling") or (config.get("rope_parameters") if new_keys else None)
    stated = stated if isinstance(stated, dict) else {}
    if isinstance(stated.get("full_attention"), dict):  # Gemma 3's global layers
        stated = stated["full_attention"]
    if new_keys:
        base = stated.get("rope_theta") or base
        fraction = stated.get("partial_rotary_factor") or fraction
    kind = stated.get("rope_type") or stated.get("type") or "default"
    if config["model_type"] == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"
    return base or 10000, fraction or 1, kind


def _in_words(rope: _Rope) -> str:
    return "rope_theta {}, a rotary fraction of {} and the type {}".format(*rope)
