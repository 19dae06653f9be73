"""Quantization schemes, as data. Both the converting and the checking side read these types.

To add a scheme, see docs/adding-a-scheme.md.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from llmconv.text import listing


@dataclass(frozen=True)
class Format:
    """The quantized format of the weights, of a linear layer's inputs, or of the KV cache."""

    number_type: Literal["int", "fp"]
    bits: int
    # What shares one scale. A group is a part of a row, and a block is a square of `group_size`.
    # For inputs, a row is a token, and the scales of rows and groups are computed at run time.
    scale_per: Literal["tensor", "row", "group", "block"] = "tensor"
    group_size: int | None = None  # None until one is chosen

    @property
    def name(self) -> str:
        return f"{self.number_type}{self.bits}"

    @property
    def is_float(self) -> bool:
        return self.number_type == "fp"

    @property
    def has_tensor_scale(self) -> bool:
        """Whether one stored scale covers the whole tensor. In FP4, it scales the groups' own."""
        return self.scale_per == "tensor" or self.name == "fp4"

    def gpu_bytes(self, rows: int, columns: int) -> int:
        """Return the size of a matrix in GPU memory. Scales per tensor or block are negligible."""
        groups = columns // (self.group_size or columns)
        scales = rows * groups if self.scale_per in ("row", "group") else 0
        return rows * columns * self.bits // 8 + (1 if self.name == "fp4" else 2) * scales


FP8, FP4, INT8, INT4 = Format("fp", 8), Format("fp", 4), Format("int", 8), Format("int", 4)
NVFP4 = replace(FP4, scale_per="group", group_size=16)


@dataclass(frozen=True)
class Scheme:
    """What is quantized, and to which format. Scheme() is a model in 16 bits."""

    name: str | None = None  # the value of --quantize, or the name in a config that was read
    weights: Format | None = None
    inputs: Format | None = None
    kv_cache: Format | None = None
    # How the weights are rounded. "build" leaves them in floats, for trtllm-build to quantize.
    rounding: Literal["nearest", "gptq", "build"] = "nearest"
    group_sizes: tuple[int, ...] = ()  # those that llmconv writes, in order of preference
    kl_budget: float = 0  # the mean KL divergence allowed; see docs/quantization.md

    def __bool__(self) -> bool:
        return bool(self.name or self.kv_cache)

    @property
    def group_size(self) -> int | None:
        return self.weights.group_size if self.weights else None

    @property
    def stores_codes(self) -> bool:
        """Whether the files hold quantized weights, and not floats for the build to quantize."""
        return self.weights is not None and self.rounding != "build"

    @property
    def needs_hessians(self) -> bool:
        return self.rounding == "gptq"

    @property
    def has_input_scales(self) -> bool:
        return self.inputs is not None and self.inputs.has_tensor_scale

    @property
    def is_calibrated(self) -> bool:
        return self.has_input_scales or self.needs_hessians or self.kv_cache is not None

    def in_groups_of(self, size: int | None) -> "Scheme":
        """Return the scheme with this group size. A scheme with no choice of one is unchanged."""
        if self.weights is None or self.weights.scale_per != "group" or self.weights == NVFP4:
            return self
        return replace(self, weights=replace(self.weights, group_size=size))

    def as_options(self) -> dict[str, Any]:
        """Return the options that ask for this scheme."""
        cache = self.kv_cache.name if self.kv_cache else None
        size = self.group_size if self.group_sizes else None
        return {"quantize": self.name, "group_size": size, "kv_cache_dtype": cache}

    def __str__(self) -> str:
        """The short name, such as "int4 in groups of 64 and fp8 KV cache"."""
        is_chosen = self.weights and self.weights.group_size and not self.weights.is_float
        weights = f"{self.name} in groups of {self.group_size}" if is_chosen else self.name
        cache = f"{self.kv_cache.name} KV cache" if self.kv_cache else None
        return listing(filter(None, (weights, cache))) or "16 bits"

    @property
    def description(self) -> str:
        """What is quantized, such as "FP8 weights and activations, with an FP8 KV cache"."""
        text = self.name
        if weights := self.weights:
            text = f"{weights.name.upper()} weights"
            text += f" in {weights.scale_per}s of {size}" if (size := weights.group_size) else ""
            if inputs := self.inputs:
                own_type = "" if inputs.name == weights.name else f"{inputs.name.upper()} "
                text += " by row" if weights.scale_per == "row" else ""
                text += f" and {own_type}activations"
                text += " by token" if inputs.scale_per == "row" else ""
        cache = f"an {self.kv_cache.name.upper()} KV cache" if self.kv_cache else None
        return ", with ".join(filter(None, (text, cache))) or "16 bits"


# The schemes that llmconv writes, from the most faithful to the least.
_WRITTEN = (
    Scheme("int8", replace(INT8, scale_per="row"), rounding="build", kl_budget=0.02),
    Scheme(
        "fp8-block",
        replace(FP8, scale_per="block", group_size=128),
        inputs=replace(FP8, scale_per="group", group_size=128),
        kl_budget=0.1,
    ),
    Scheme(
        "fp8-dynamic",
        replace(FP8, scale_per="row"),
        inputs=replace(FP8, scale_per="row"),
        kl_budget=0.1,
    ),
    Scheme("fp8", FP8, inputs=FP8, kl_budget=0.1),
    Scheme(
        "int4",
        replace(INT4, scale_per="group"),
        rounding="gptq",
        group_sizes=(128, 64),
        kl_budget=0.4,
    ),
    Scheme("nvfp4", NVFP4, inputs=NVFP4, rounding="gptq", kl_budget=0.8),
)
SCHEMES = {str(scheme.name): scheme for scheme in _WRITTEN}
KV_CACHES = {FP8.name: FP8}
_KV_CACHE_BUDGET = 0.03

# The schemes that each kind of output can hold.
CHECKPOINT_SCHEMES = ("int8", "fp8", "int4", "nvfp4")
FOLDER_SCHEMES = ("fp8", "fp8-dynamic", "fp8-block", "int4", "nvfp4")
DEFAULT_SCHEME = "fp8"  # suggested first, because it supports the most matrix shapes


def named_scheme(
    quantize: str | None, group_size: int | None = None, kv_cache_dtype: str | None = None
) -> Scheme:
    """Return the scheme that these options ask for."""
    scheme = SCHEMES[quantize].in_groups_of(group_size) if quantize else Scheme()
    return replace(scheme, kv_cache=KV_CACHES[kv_cache_dtype] if kv_cache_dtype else None)


def usual_schemes(
    group_size: int | None = None, names: tuple[str, ...] = CHECKPOINT_SCHEMES
) -> list[Scheme]:
    """Return the schemes that `compare` and `inspect` show side by side.

    A scheme that quantizes activations is listed a second time, with a KV cache in the same format.
    """
    schemes = [Scheme()]
    for name in names:
        schemes.append(scheme := named_scheme(name, group_size))
        if scheme.inputs in KV_CACHES.values():
            schemes.append(replace(scheme, kv_cache=scheme.inputs))
    return schemes


def default_budget(scheme: Scheme) -> float:
    """Return the mean KL divergence allowed: the budget of our scheme with the same weight type."""
    weights = scheme.weights and scheme.weights.name
    alike = [each.kl_budget for each in _WRITTEN if each.weights and each.weights.name == weights]
    return round(max(alike, default=0) + (_KV_CACHE_BUDGET if scheme.kv_cache else 0), 3)
