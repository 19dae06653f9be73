"""A Hugging Face folder with FP8 weights, in the form of NVIDIA's Model Optimizer."""

from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from typing import cast

import torch
from torch import Tensor

from llmconv.errors import InputError
from llmconv.files.documents import parse_as
from llmconv.files.folders import Folder
from llmconv.hf.config import read_config
from llmconv.hf.names import layer_of
from llmconv.hf.stored import StoredModel, weights_entry
from llmconv.schemes import FP8, Scheme
from llmconv.trtllm.config import Quantization
from llmconv.trtllm.quantization import scheme_of
from llmconv.validate.stored.decoded import Decoded, fp8_steps
from llmconv.validate.stored.scales import LARGEST_FP8, StaticScale, to_fp8
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.files import WeightFiles
from llmconv.weights.source import TensorSource

_SETTINGS = "hf_quant_config.json"
_SCALES = (".weight_scale", ".input_scale", ".k_scale", ".v_scale")


class _StaticFP8(Decoded):
    def __init__(self, files: TensorSource, scheme: Scheme) -> None:
        coded = {n: info.shape for n, info in files.tensors.items() if info.dtype == "F8_E4M3"}
        scales = {name for name in files.tensors if name.endswith(_SCALES)}
        super().__init__(files, scheme, coded, scales)
        for name in sorted(scales):
            of_cache, read = name.endswith((".k_scale", ".v_scale")), partial(self.whole, name)
            if name.endswith(".input_scale") or (of_cache and scheme.kv_cache):
                key = name if of_cache else name.removesuffix(".input_scale")
                self.static_scales[key] = StaticScale(
                    name, layer_of(name) or 0, FP8, read, of_cache
                )

    def decode(self, module: str, rows: range) -> Tensor:
        return self.fp8_codes(module, rows) * self.whole(f"{module}.weight_scale")

    def steps(self, module: str, weights: Tensor) -> Tensor:
        return fp8_steps(weights, self.whole(f"{module}.weight_scale"))

    def rounded(self, module: str, x: Tensor) -> Tensor:
        if module in self.static_scales:
            return self.static_scales[module](x)
        # Without a stored scale, the KV cache uses 1, and an input's scale is computed at run time.
        if module.endswith("_scale"):
            return to_fp8(x, torch.ones(()))
        return to_fp8(x, x.abs().max().clamp_min(1e-30) / LARGEST_FP8)


def open_modelopt(folder: Folder) -> tuple[StoredModel, Decoded] | None:
    """Open a Model Optimizer FP8 folder. Return None if the folder does not claim to be one."""
    inline = folder.optional_json("config.json").get("quantization_config")
    inline = inline if isinstance(inline, dict) and inline.get("quant_method") == "modelopt" else {}
    if _SETTINGS not in folder.names and not inline:
        return None
    stated = folder.optional_json(_SETTINGS).get("quantization") or {
        "quant_algo": inline.get("quant_algo"),
        "kv_cache_quant_algo": "FP8" if inline.get("kv_cache_scheme") else None,
        "exclude_modules": inline.get("ignore"),
    }
    settings = parse_as(Quantization, stated, f"the quantization of {folder.label}")
    if settings.quant_algo != "FP8" or settings.kv_cache_quant_algo not in (None, "FP8"):
        raise InputError(
            f"{folder.label} is quantized with {settings.quant_algo}, but in a Model Optimizer "
            "folder llmconv reads only static FP8",
            fix="validate a TensorRT-LLM checkpoint in that scheme, or a server with --url",
        )
    config = {
        k: v for k, v in read_config(folder, lambda _: None).items() if k != "quantization_config"
    }
    files = WeightFiles(folder, weights_entry(folder, config))
    _check_tensors(folder, files, settings)
    files.fetch()
    return StoredModel(folder, config, files), _StaticFP8(files, scheme_of(settings))


def header_contradictions(folder: Folder) -> list[str]:
    """Some loaders read config.json and others hf_quant_config.json, so the two must agree."""
    inline = folder.optional_json("config.json").get("quantization_config")
    beside = folder.optional_json(_SETTINGS).get("quantization")
    if not inline or not beside:
        return []
    inline = inline if isinstance(inline, dict) else {}
    groups = list((inline.get("config_groups") or {}).values())
    formats = [
        group.get(part) or {} for group in groups for part in ("weights", "input_activations")
    ]
    cache = inline.get("kv_cache_scheme") or inline.get("kv_cache_quant_algo")
    agreements = {
        "method": inline.get("quant_method") == "modelopt",
        "algorithm": inline.get("quant_algo", beside.get("quant_algo")) == beside.get("quant_algo"),
        "number format": all(
            (each.get("num_bits"), each.get("type"), bool(each.get("dynamic")))
            == (8, "float", False)
            for each in formats
        ),
        "KV cache": bool(cache) == bool(beside.get("kv_cache_quant_algo")),
        "ignored modules": set(inline.get("ignore") or ())
        == set(beside.get("exclude_modules") or ()),
    }
    return [
        f"config.json and {_SETTINGS} disagree on the quantization's {part}"
        for part, agrees in agreements.items()
        if not agrees
    ]


def with_weights(stored: StoredModel, weights: TensorSource) -> StoredModel:
    return replace(stored, files=cast(WeightFiles, weights))  # a running model only reads them


def _check_tensors(folder: Folder, files: WeightFiles, settings: Quantization) -> None:
    """Refuse tensors that contradict the FP8 settings, since a loader trusts the settings alone."""
    patterns = ["lm_head"] if settings.exclude_modules is None else settings.exclude_modules
    has_input_scales = any(name.endswith(".input_scale") for name in files.tensors)
    for name, info in files.tensors.items():
        module = name.removesuffix(".weight")
        is_linear = len(info.shape) == 2 and (layer_of(name) is not None or module == "lm_head")
        is_coded = is_linear and not any(fnmatch(module, pattern) for pattern in patterns)
        scale = files.tensors.get(f"{module}.weight_scale")
        if is_coded:
            fits = info.dtype == "F8_E4M3" and scale is not None and scale.elements == 1
        else:
            fits = info.dtype in FLOAT_NAMES and (info.elements == 1 or not name.endswith(_SCALES))
        lacks = [] if scale or not is_coded else ["weight_scale"]
        if is_coded and has_input_scales and f"{module}.input_scale" not in files.tensors:
            lacks.append("input_scale")
        is_of_codes = f"{name.rpartition('.')[0]}.weight_scale" in files.tensors
        is_foreign = is_of_codes and not name.endswith((".weight", ".bias", *_SCALES))
        if not fits or lacks or is_foreign or ".experts." in name:
            raise InputError(
                f"{folder.label} does not have the tensors of a dense model with its FP8 settings",
                found=f"{name} is {info}" + "".join(f", with no {part}" for part in lacks),
                fix="write the folder again with `llmconv merge --quantize fp8`",
            )
