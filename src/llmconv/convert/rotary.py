"""Translate Hugging Face's rotary embedding (RoPE) settings into TensorRT-LLM's."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from pydantic import PositiveFloat, PositiveInt

from llmconv.convert.spec import HFConfig
from llmconv.files.documents import Document, Json, parse_as
from llmconv.hf.config import UNSCALED_ROPE_KEYS, RopeKeys
from llmconv.text import listing

SCALINGS = ("linear", "llama3", "yarn")
# A model class with no scaling of its own still gets these two from the shared rotary table.
TABLE_SCALINGS = ("linear", "llama3")


class _Linear(Document):
    factor: PositiveFloat


class _Llama3(_Linear):
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt


class _Extended(Document):
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None


class _Yarn(_Extended):
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True


class _LongRope(_Extended):
    short_factor: list[PositiveFloat]
    long_factor: list[PositiveFloat]


@dataclass(frozen=True)
class Rope:
    """Hugging Face's settings."""

    kind: str  # "default" without scaling
    base: float
    fraction: float  # the share of each head's channels that are rotated
    scaling: Json  # the parameters of this kind of scaling


@dataclass(frozen=True)
class Rotary:
    """TensorRT-LLM's settings."""

    config: Json
    positions: int  # the number of rows that the rotary table needs


def read_rope(hf: HFConfig, base: float = 10000.0, fraction: float = 1.0) -> Rope:
    """Read the settings from transformers 4's or 5's keys. `base` and `fraction` are defaults."""
    keys = hf.read(RopeKeys)
    stated = keys.rope_scaling or keys.rope_parameters or {}
    inner = parse_as(RopeKeys, (keys.rope_parameters or {}) | stated, hf.where)
    kind = str(stated.get("rope_type") or stated.get("type") or "default")
    read_apart = ("type", "rope_type", *UNSCALED_ROPE_KEYS)
    scaling = {k: v for k, v in stated.items() if k not in read_apart and v is not None}
    if keys.original_max_position_embeddings:
        scaling["original_max_position_embeddings"] = keys.original_max_position_embeddings
    fraction = inner.partial_rotary_factor or keys.partial_rotary_factor or fraction
    return Rope(kind, inner.rope_theta or keys.rope_theta or base, fraction, scaling)


def rotary(
    hf: HFConfig,
    rope: Rope,
    head_size: int,
    positions: int,
    scalings: Collection[str] = SCALINGS,
    partial: bool = False,
) -> Rotary:
    """Return TensorRT-LLM's rotary settings, or refuse those that it cannot express.

    `scalings` are the rope types that the model class supports. `partial` says whether the class
    reads rotary_pct.
    """
    channels = int(head_size * rope.fraction)
    if rope.fraction != 1 and not partial:
        raise hf.unsupported(
            f"partial_rotary_factor = {rope.fraction}",
            "for this family, TensorRT-LLM rotates whole heads",
        )
    if channels % 2 or not 0 < channels <= head_size:
        raise hf.unsupported(
            f"{channels} rotary channels", "TensorRT-LLM rotates a head's channels in pairs"
        )
    if rope.kind != "default" and rope.kind not in scalings:
        raise hf.unsupported(
            f"the rope type {rope.kind}",
            f"for this family, TensorRT-LLM supports only {listing(scalings)}",
        )
    config: Json = {"position_embedding_type": "rope_gpt_neox", "rotary_base": rope.base}
    if partial:
        config["rotary_pct"] = rope.fraction
    stated = {"original_max_position_embeddings": positions} | rope.scaling
    where = f"the rope scaling in {hf.where}"
    if rope.kind == "yarn":
        return _yarn(hf, parse_as(_Yarn, stated, where), config, positions)
    if rope.kind == "longrope":
        keys = parse_as(_LongRope, stated, where)
        return Rotary(config | _longrope(hf, keys, channels, positions), positions)
    return Rotary(config | {"rotary_scaling": _plain_scaling(rope, stated, where)}, positions)


def _plain_scaling(rope: Rope, stated: Json, where: str) -> Json | None:
    if rope.kind == "default":
        return None
    keys = parse_as(_Llama3 if rope.kind == "llama3" else _Linear, stated, where)
    return {"type": rope.kind, **keys.model_dump()}


def _yarn(hf: HFConfig, keys: _Yarn, config: Json, positions: int) -> Rotary:
    original = keys.original_max_position_embeddings
    factor = keys.factor or positions / original
    if not keys.truncate:
        raise hf.unsupported(
            "truncate = false for yarn", "TensorRT-LLM always rounds the ends of yarn's ramp"
        )
    slope = 0.1 * math.log(max(factor, 1))
    magnitude = 1 + slope
    if keys.attention_factor:
        magnitude = keys.attention_factor
    elif keys.mscale and keys.mscale_all_dim:
        magnitude = (1 + slope * keys.mscale) / (1 + slope * keys.mscale_all_dim)
    if not slope and magnitude != 1:
        raise hf.unsupported(
            "an attention_factor without a yarn factor",
            "TensorRT-LLM derives the attention factor from the yarn factor",
        )
    scaling = {
        "type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": keys.beta_fast or 32,
        "beta_slow": keys.beta_slow or 1,
        # TensorRT-LLM ignores attention_factor, so it is folded into mscale.
        "mscale": round((magnitude - 1) / slope, 12) if slope else 1.0,
        "mscale_all_dim": 0.0,
    }
    # Cover the extended length. Past the table, the kernel may omit yarn's attention factor.
    return Rotary(config | {"rotary_scaling": scaling}, max(positions, int(original * factor)))


def _longrope(hf: HFConfig, keys: _LongRope, channels: int, positions: int) -> Json:
    original = keys.original_max_position_embeddings

    def magnitude(factor: float) -> float:
        return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))

    wanted = keys.attention_factor or magnitude(keys.factor or positions / original)
    if not math.isclose(wanted, magnitude(positions / original), rel_tol=1e-6):
        raise hf.unsupported(
            "its own factor or attention_factor for longrope",
            "TensorRT-LLM derives both from max_position_embeddings",
        )
    if {len(keys.short_factor), len(keys.long_factor)} != {channels // 2}:
        raise hf.unsupported(
            "longrope factors of another length", f"TensorRT-LLM needs {channels // 2}"
        )
    return {
        "position_embedding_type": "long_rope",
        "original_max_position_embeddings": original,
        "longrope_scaling_short_factors": keys.short_factor,
        "longrope_scaling_long_factors": keys.long_factor,
    }
