"""A checkpoint's config.json, with TensorRT-LLM's defaults."""

from itertools import accumulate, pairwise
from typing import Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from llmconv.files.documents import MAX_LAYERS, Document, Json


class Section(Document):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, value: object) -> object:
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None}
        return value

    def other(self, key: str) -> Any:
        return (self.model_extra or {}).get(key)


class Mapping(Section):
    world_size: PositiveInt = Field(1, le=4096)
    tp_size: PositiveInt = 1
    pp_size: PositiveInt = 1
    cp_size: PositiveInt = 1
    moe_tp_size: int = -1  # -1 means tp_size / moe_ep_size
    moe_ep_size: int = -1

    @property
    def expert_groups(self) -> int:
        if self.moe_ep_size > 0:
            return self.moe_ep_size
        return max(1, self.tp_size // self.moe_tp_size) if self.moe_tp_size > 0 else 1

    @property
    def expert_slices(self) -> int:
        rest = max(1, self.tp_size // self.expert_groups)
        return self.moe_tp_size if self.moe_tp_size > 0 else rest


class Moe(Section):
    num_experts: int = Field(0, ge=0, le=4096)
    top_k: int = 0
    normalization_mode: int = 1  # 0 keeps the top-k routing weights; 1 rescales them to sum to 1


class Quantization(Section):
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    group_size: int = 128
    pre_quant_scale: bool = False
    has_zero_point: bool = False
    clamp_val: tuple[float, float] | None = None
    exclude_modules: list[str] | None = None

    @property
    def is_on(self) -> bool:
        return bool(self.quant_algo or self.kv_cache_quant_algo)


class RuntimeDefaults(Section):
    max_attention_window: list[PositiveInt] | None = None


class RotaryScaling(Section):
    """Only validates the keys. The config keeps them raw, since defaults differ by rope type."""

    type: str | None = None
    rope_type: str | None = None
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveFloat = 1
    beta_fast: PositiveFloat = 1
    beta_slow: PositiveFloat = 1
    mscale: NonNegativeFloat = 1
    mscale_all_dim: NonNegativeFloat = 0


class CheckpointConfig(Section):
    """The keys that every model class reads. Each class declares its other keys itself."""

    architecture: str
    dtype: Literal["float16", "bfloat16", "float32"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt = Field(le=MAX_LAYERS)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_size: PositiveInt | None = None
    intermediate_size: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = "gelu"
    norm_epsilon: NonNegativeFloat = 1e-5
    use_parallel_embedding: bool = False
    embedding_sharding_dim: Literal[0, 1] = 0
    mapping: Mapping = Field(default_factory=lambda: Mapping.model_validate({}))
    moe: Moe = Field(default_factory=lambda: Moe.model_validate({}))
    quantization: Quantization = Field(default_factory=Quantization)
    # The attention windows. TensorRT-LLM ignores the first key. Older checkpoints use the second,
    # on which trtllm-build crashes.
    llmconv_attention_windows: list[PositiveInt] | None = None
    runtime_defaults: RuntimeDefaults = Field(default_factory=RuntimeDefaults)

    position_embedding_type: str = "learned_absolute"
    rotary_base: PositiveFloat = 10000.0
    rotary_dim: PositiveInt | None = None
    rotary_pct: PositiveFloat = 1.0
    rotary_scaling: Json | None = None
    original_max_position_embeddings: PositiveInt = 4096
    longrope_scaling_short_factors: list[PositiveFloat] | None = None
    longrope_scaling_long_factors: list[PositiveFloat] | None = None
    output_multiplier_scale: float = 1.0
    mup_width_multiplier: PositiveFloat = 1.0

    @field_validator("rotary_scaling")
    @classmethod
    def _has_usable_numbers(cls, scaling: Json | None) -> Json | None:
        if scaling is None:
            return None
        RotaryScaling.model_validate(scaling, strict=True)
        return {key: value for key, value in scaling.items() if value is not None}

    @property
    def windows(self) -> list[int] | None:
        return self.llmconv_attention_windows or self.runtime_defaults.max_attention_window or None

    @property
    def is_long_rope(self) -> bool:
        return self.position_embedding_type == "long_rope"

    @property
    def scaling_type(self) -> str | None:
        scaling = self.rotary_scaling or {}
        return str(scaling.get("type") or scaling.get("rope_type")) if scaling else None

    def layers_of_stage(self, stage: int) -> range:
        return self.split_into(self.mapping.pp_size)[stage]

    def split_into(self, stages: int) -> list[range]:
        """Return each pipeline stage's layers. In an uneven split, early stages get one more."""
        each, left_over = divmod(self.num_hidden_layers, stages)
        counts = [each + 1] * left_over + [each] * (stages - left_over)
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
