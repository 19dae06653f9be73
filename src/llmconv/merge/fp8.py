"""The merged folder with FP8 weights, in the form that NVIDIA's Model Optimizer exports."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

from llmconv.files.documents import Json, json_bytes
from llmconv.version import __version__
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo, TensorSource

if TYPE_CHECKING:
    from llmconv.weights.statistics import LayerStatistics

_SCALE = TensorInfo("F32", ())
_CACHE_SCALES = ("self_attn.k_proj.k_scale", "self_attn.v_proj.v_scale")
# Loaders recognise the form by this name.
_PRODUCER = {"name": "modelopt", "version": "0.37.0", "written_by": f"llmconv {__version__}"}


@dataclass(frozen=True)
class FP8Form:
    layers: Sequence[str]  # the prefixes of their tensors' names
    # Within a layer, the modules that a loader fuses. Each group shares its scales, or the loader
    # would round the smaller ones' codes a second time.
    groups: Sequence[Sequence[str]]
    has_cache: bool

    def tensors(self, floats: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        tensors = dict(floats)
        for layer in self.layers:
            for module in (layer + name for group in self.groups for name in group):
                tensors[f"{module}.weight"] = TensorInfo(
                    "F8_E4M3", floats[f"{module}.weight"].shape
                )
                tensors |= {f"{module}.weight_scale": _SCALE, f"{module}.input_scale": _SCALE}
            tensors |= {layer + name: _SCALE for name in _CACHE_SCALES if self.has_cache}
        return tensors

    @property
    def config(self) -> Json:
        static = {"dynamic": False, "num_bits": 8, "type": "float"}
        group = {"input_activations": static, "weights": static, "targets": ["Linear"]}
        settings = {"quant_method": "modelopt", "quant_algo": "FP8", "producer": _PRODUCER}
        return {
            "quantization_config": settings
            | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
            | ({"kv_cache_scheme": static} if self.has_cache else {})
        }

    @property
    def files(self) -> dict[str, bytes]:
        cache = "FP8" if self.has_cache else None
        settings = {
            "quant_algo": "FP8",
            "kv_cache_quant_algo": cache,
            "exclude_modules": ["lm_head"],
        }
        return {
            "hf_quant_config.json": json_bytes({"producer": _PRODUCER, "quantization": settings})
        }


class FP8Tensors(TensorSource):
    """Creating it reads every matrix once, to find its scale.

    The matrices are quantized from `unrounded`. All other tensors are those of `floats`.
    """

    def __init__(
        self,
        form: FP8Form,
        floats: TensorSource,
        unrounded: TensorSource,
        statistics: Iterable["LayerStatistics"],
        dtype: str,
    ) -> None:
        from llmconv.weights import fp8

        self._floats, self._unrounded = floats, unrounded
        self.tensors = form.tensors(floats.tensors)
        self._scales: dict[str, Array] = {}
        for layer, measured in zip(form.layers, statistics, strict=True):
            for group in form.groups:
                peak = max(
                    fp8.peak_of(unrounded.read_float32(name, rows), name)
                    for name in (f"{layer}{module}.weight" for module in group)
                    for rows in floats.tensors[name].blocks()
                )
                peaks = {"weight_scale": peak, "input_scale": measured.inputs[group[0]].peak}
                for module, kind in product(group, peaks):
                    self._scales[f"{layer}{module}.{kind}"] = fp8.scale_for(peaks[kind], dtype)
            cache_scale = fp8.cache_scale_for(measured.cache_peak)
            self._scales |= {layer + name: cache_scale for name in _CACHE_SCALES}

    def read(self, name: str, rows: range) -> Array:
        from llmconv.weights import fp8

        if name in self._scales:
            return self._scales[name][None]
        if f"{name}_scale" in self._scales:
            values = self._unrounded.read_float32(name, rows)
            return fp8.encode(values, self._scales[f"{name}_scale"])
        return self._floats.read(name, rows)

    def read_float32(self, name: str, rows: range | None = None) -> Array:
        from llmconv.weights import fp8

        if f"{name}_scale" not in self._scales:
            return super().read_float32(name, rows)
        codes = self.read(name, range(self.tensors[name].rows) if rows is None else rows)
        return fp8.decode(codes, self._scales[f"{name}_scale"])

    def is_stored(self, name: str) -> bool:
        is_computed = name in self._scales or f"{name}_scale" in self._scales
        return not is_computed and self._floats.is_stored(name)
