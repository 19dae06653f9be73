"""The quantization schemes: which models each can serve, and the tensors that it stores."""

import math
from dataclasses import dataclass, replace

from llmconv.convert.layouts import most_stages_within, valid_tp_sizes
from llmconv.convert.qkv import QKV
from llmconv.convert.rules import Linear, ShardContext
from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.options import Layout
from llmconv.text import listing
from llmconv.weights.source import TensorInfo

_ALGORITHMS = {None: None, "int8": "W8A16", "fp8": "FP8", "int4": "W4A16_AWQ"}
_GROUP_SIZES = (128, 64)
ONE_SCALE = TensorInfo("F32", (1,))
KV_SCALE = "attention.kv_cache_scaling_factor"


@dataclass(frozen=True)
class Scheme:
    weights: str | None = None  # int8, fp8 or int4
    group_size: int | None = None  # for int4
    kv_cache: str | None = None  # fp8

    @property
    def config(self) -> Json:
        """exclude_modules stays unset: a list would replace TensorRT-LLM's own exclusions."""
        cache = self.kv_cache and self.kv_cache.upper()
        config: Json = {"quant_algo": _ALGORITHMS[self.weights], "kv_cache_quant_algo": cache}
        if self.group_size:
            config |= {"group_size": self.group_size}
            config |= {"pre_quant_scale": False, "has_zero_point": False}
        return config

    @property
    def stores_codes(self) -> bool:
        """int8 stays in floats. The build rounds it, and lays it out for the GPU at hand."""
        return self.weights in ("fp8", "int4")

    @property
    def is_calibrated(self) -> bool:
        return self.stores_codes or self.kv_cache is not None

    def tensors(self, outputs: int, inputs: int) -> dict[str, TensorInfo]:
        """What stands for one rank's float matrix, where the scheme stores codes."""
        if self.group_size:
            return {
                "weight": TensorInfo("I8", (outputs // 2, inputs)),
                "weights_scaling_factor": TensorInfo("F32", (outputs, inputs // self.group_size)),
            }
        return {
            "weight": TensorInfo("F8_E4M3", (outputs, inputs)),
            "weights_scaling_factor": ONE_SCALE,
            "activation_scaling_factor": ONE_SCALE,
        }

    def gpu_bytes(self, outputs: int, inputs: int) -> int:
        """Of one rank's matrix once it is loaded. Floats and scales there have 16 bits."""
        if self.group_size:
            return outputs * inputs // 2 + 2 * outputs * inputs // self.group_size
        if self.weights is None:
            return 2 * outputs * inputs
        scales = {"int8": 2 * outputs, "fp8": 0}[self.weights]
        return outputs * inputs + scales

    def __str__(self) -> str:
        weights = f"int4 in groups of {self.group_size}" if self.group_size else self.weights
        cache = self.kv_cache and f"{self.kv_cache} KV cache"
        return listing(filter(None, (weights, cache))) or "16 bits"


# Those that `compare` and `inspect` set side by side. int4 is the last.
USUAL_SCHEMES = (
    Scheme(),
    Scheme("int8"),
    Scheme("fp8"),
    Scheme("fp8", kv_cache="fp8"),
    Scheme("int4"),
)


def quantized_linears(spec: ModelSpec) -> dict[str, Linear]:
    """A layer's matrices. Embeddings, norms, biases and the head are never quantized."""
    return {name: rule for name, rule in spec.layer.items() if isinstance(rule, Linear)}


def fitted(wanted: Scheme, spec: ModelSpec, layout: Layout, dtype: str = "float16") -> Scheme:
    """The scheme with its group size chosen. Refuses a model or layout that it cannot serve."""
    if wanted == Scheme():
        return wanted
    if dtype == "float32":
        raise InputError(
            f"{wanted} cannot go with float32",
            cause="TensorRT-LLM's quantized kernels compute in 16 bits",
            fix="pass --dtype bfloat16 or --dtype float16",
        )
    if spec.sizes.experts:
        raise InputError(
            f"llmconv does not quantize a mixture of experts ({spec.architecture})",
            cause="the form in which TensorRT-LLM loads quantized experts is not established",
            fix="convert it in 16 bits, or run NVIDIA's quantization on the merged folder",
        )
    candidates = [wanted]
    if wanted.weights == "int4" and not wanted.group_size:
        candidates = [replace(wanted, group_size=size) for size in _GROUP_SIZES]
    for scheme in candidates:
        if not (misfit := _misfit(scheme, spec, layout.tp_size)):
            return scheme
    raise InputError(
        f"this model's shapes do not suit {scheme} with --tp-size {layout.tp_size}",
        found=misfit,
        cause="TensorRT-LLM's kernels take no other sizes, and its loader does not pad them",
        fix=_what_fits(scheme, spec, layout),
    )


def suits(scheme: Scheme, spec: ModelSpec, tp_size: int) -> bool:
    return not _misfit(scheme, spec, tp_size)


def _misfit(scheme: Scheme, spec: ModelSpec, tp_size: int) -> str:
    """The first matrix with a side that the kernels cannot take; empty if all fit."""
    if scheme.weights is None:
        return ""
    unit = scheme.group_size or {"int8": 64, "fp8": 16}[scheme.weights]
    context = ShardContext(spec.sizes, layout=Layout(tp_size=tp_size))
    for name, rule in quantized_linears(spec).items():
        own = rule.shard(context, "weight").shape
        whole = [
            size * tp_size if axis == rule.split_axis else size for axis, size in enumerate(own)
        ]
        # The integer kernels' layers pad both sides of the unsplit matrix, as if both were split.
        sides, multiple = (own, unit) if scheme.weights == "fp8" else (whole, unit * tp_size)
        if math.gcd(*sides) % multiple:
            where = " on each rank" if sides is own and tp_size > 1 else ""
            if isinstance(rule, QKV) and sides is whole and spec.sizes.heads.kv_heads < tp_size:
                where += ", with the copies of its KV heads"
            return f"{name} is {list(sides)}{where}; both sides must be multiples of {multiple}"
    return ""


def _what_fits(scheme: Scheme, spec: ModelSpec, layout: Layout) -> str:
    ways, ranks = [], layout.tp_size
    if scheme.group_size == 128 and not _misfit(replace(scheme, group_size=64), spec, ranks):
        ways.append("--group-size 64")
    finest = replace(scheme, group_size=scheme.group_size and 64)
    if sizes := [n for n in valid_tp_sizes(spec) if n != ranks and not _misfit(finest, spec, n)]:
        nearest = max((size for size in sizes if size < ranks), default=sizes[0])
        way = f"--tp-size {nearest}"
        if (stages := most_stages_within(spec, nearest, layout.world_size)) != layout.pp_size:
            way += f" --pp-size {stages}"
        if _misfit(scheme, spec, nearest):
            way += " --group-size 64"
        ways.append(way)
    others = (Scheme(name) for name in ("fp8", "int8") if name != scheme.weights)
    ways += [f"--quantize {other}" for other in others if not _misfit(other, spec, ranks)][:1]
    return f"use {', or '.join(ways)}" if ways else "convert it in 16 bits"
