"""Rotary settings, which transformers 4 and 5 spell differently."""

from dataclasses import dataclass

from pydantic import PositiveFloat, PositiveInt

from llmconv.events import warn
from llmconv.files.documents import Document, Json, parse_as

_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")


class _Keys(Document):
    model_type: str
    rope_parameters: Json | None = None
    rope_scaling: Json | None = None
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: PositiveFloat | None = None
    rotary_emb_base: PositiveFloat | None = None
    rotary_pct: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None


class _Inner(Document):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: PositiveFloat | None = None


@dataclass(frozen=True)
class Rope:
    kind: str  # "default" without scaling
    base: float
    fraction: float  # of each head's channels
    scaling: Json  # the settings of that kind


def read_rope(config: Json, where: str) -> Rope:
    """The settings from either spelling."""
    keys = parse_as(_Keys, config, where)
    stated = keys.rope_scaling or keys.rope_parameters or {}
    # A rope_scaling that was added by hand to a config from 5 must not reset the base.
    unscaled = {k: v for k, v in (keys.rope_parameters or {}).items() if k in _UNSCALED_KEYS}
    inner = parse_as(_Inner, unscaled | stated, where)
    if keys.model_type == "gpt_neox":
        base = keys.rotary_emb_base
        fraction = keys.partial_rotary_factor or keys.rotary_pct or 0.25
    else:
        base, fraction = keys.rope_theta, keys.partial_rotary_factor or 1.0
    kind = inner.rope_type or inner.type or "default"
    scaling = {
        key: value
        for key, value in stated.items()
        if key not in ("type", "rope_type", *_UNSCALED_KEYS) and value is not None
    }
    original = keys.original_max_position_embeddings
    if keys.model_type == "phi3":
        kind = "longrope" if kind in ("su", "yarn") else kind  # its earlier names there
        original = original or 4096
    if original and kind in ("llama3", "yarn", "longrope"):
        scaling["original_max_position_embeddings"] = original
    return Rope(
        kind, inner.rope_theta or base or 10000.0, inner.partial_rotary_factor or fraction, scaling
    )


def with_both_spellings(config: Json, where: str) -> Json:
    """Add transformers 4's keys to a config from 5. Without them 4 silently uses its defaults."""
    stated = parse_as(_Keys, config, where).rope_parameters
    if not stated:
        return config
    if any(isinstance(value, dict) for value in stated.values()):
        return _with_layer_types(config, stated, where)
    rope = read_rope(config, where)
    old: Json = {"rope_scaling": None}
    if "rope_theta" in stated:
        old["rope_theta"] = rope.base
    if "partial_rotary_factor" in stated:
        old["partial_rotary_factor"] = rope.fraction
    if config["model_type"] == "gpt_neox":
        old |= {"rotary_emb_base": rope.base, "rotary_pct": rope.fraction}
    if rope.kind != "default":
        old["rope_scaling"] = scaling = {"rope_type": rope.kind, **rope.scaling}
        if rope.kind == "longrope" and "original_max_position_embeddings" in scaling:
            old["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        if config["model_type"] == "phi3":  # 4.57 takes just the type and the two lists
            scaling.pop("original_max_position_embeddings", None)
            scaling["type"] = scaling.pop("rope_type")
    return config | old


def _with_layer_types(config: Json, stated: Json, where: str) -> Json:
    full, sliding = stated.get("full_attention"), stated.get("sliding_attention")
    if not (config["model_type"] == "gemma3_text" and full and sliding):
        warn(f"{where} sets rope_parameters by layer type, which only transformers 5 reads")
        return config
    scaling = {key: value for key, value in full.items() if key not in _UNSCALED_KEYS}
    return config | {
        "rope_theta": full.get("rope_theta"),
        "rope_local_base_freq": sliding.get("rope_theta"),
        "rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling,
    }
