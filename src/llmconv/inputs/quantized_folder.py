"""Decide how a model is quantized into a folder: for which runtime, and which of its matrices."""

import re
from collections.abc import Iterator
from dataclasses import replace

from llmconv.calibrate.groups import ModelLinears, find_linears
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.hf.model import Model
from llmconv.inputs.reference import refuse_own_class
from llmconv.merge.formats import folder_format
from llmconv.merge.formats.base import FolderFormat
from llmconv.merge.quantized import FUSED_QKV, QuantizedModules
from llmconv.quantize.types import LinearGroup
from llmconv.runtimes import RUNTIMES, obstacle
from llmconv.schemes import DEFAULT_SCHEME, FOLDER_SCHEMES, SCHEMES, Scheme

# Matrices of an unsuitable shape stay in floats, if they are at most this share of the weights.
_MOST_LEFT_OUT = 0.1
_MOVED_BY_VLLM = re.compile("altup_projections|per_layer_model_projection")


class FolderChoices:
    """The quantized folders that a model can have. `config` is that of its folder in floats."""

    def __init__(self, model: Model, config: Json, dtype: str) -> None:
        if dtype == "float32":
            raise InputError(
                "a quantized folder cannot be in float32",
                cause="the quantized kernels compute in 16 bits",
                fix="pass --dtype bfloat16 or --dtype float16",
            )
        refuse_own_class(model)
        self._model, self._config, self._dtype = model, config, dtype
        self._linears: ModelLinears = find_linears(model)
        if not any(self._linears.layers):
            for_engine = f"write a checkpoint, with `llmconv convert --quantize {DEFAULT_SCHEME}`"
            raise InputError(
                f"{model.architecture} has no matrices that a folder can hold quantized",
                fix=for_engine if model.family.is_known else "merge it in 16 bits",
            )

    def choose(self, scheme: Scheme, runtime: str | None) -> QuantizedModules:
        """Return the modules to quantize. Refuse what cannot work, and name what can."""
        for attempt in self._attempts(scheme, runtime):
            if isinstance(attempt, QuantizedModules):
                return attempt
        asked = f"{scheme} with --runtime {runtime}" if runtime else scheme
        raise InputError(
            f"this model cannot be served as {asked}",
            found=str(attempt),
            fix=self._what_works(scheme, runtime),
        )

    def obstacle(
        self, modules: QuantizedModules, runtime: str, cache_scale: float = 1
    ) -> str | None:
        """Return why a runtime would not serve the folder rightly. None if it would."""
        config, beside = self.headers(modules)
        experts = modules.has_experts
        return obstacle(runtime, config, beside, experts, largest_cache_scale=cache_scale)

    def headers(self, modules: QuantizedModules) -> tuple[Json, Json | None]:
        """Return the folder's config.json and hf_quant_config.json."""
        headers = modules.headers
        return self._config | {"quantization_config": headers.inline}, headers.beside

    @property
    def cached_values(self) -> int:
        """The number of values that the KV cache holds for one token."""
        # The share of each module's outputs that is cached.
        shares = dict.fromkeys(FUSED_QKV, 2 * self._share_of_keys)
        shares |= dict.fromkeys(("k_proj", "v_proj", "kv_a_proj_with_mqa"), 1)
        shapes = (s for groups in self._linears.layers for g in groups for s in g.shapes.items())
        return round(
            sum(shares.get(name.rpartition(".")[2], 0) * rows for name, (rows, _) in shapes)
        )

    @property
    def _share_of_keys(self) -> float:
        """The share of a fused QKV matrix's rows that compute the keys."""
        text = self._config.get("text_config") or self._config
        heads = text.get("num_attention_heads") or text.get("n_head") or 1
        kv_heads = 1 if text.get("multi_query") else text.get("num_key_value_heads") or heads
        return float(kv_heads / (heads + 2 * kv_heads))

    def _attempts(self, scheme: Scheme, wanted: str | None) -> Iterator[QuantizedModules | str]:
        """Yield a folder, or the reason against it, for each runtime and group size, best first."""
        sizes = [scheme.group_size] if scheme.group_size else scheme.group_sizes or [None]
        for runtime in (wanted,) if wanted else RUNTIMES:
            formats = [folder_format(scheme.in_groups_of(n), runtime, self._dtype) for n in sizes]
            for each in sorted(formats, key=lambda each: len(self._misfits(each))):
                yield self._attempt(each, runtime)

    def _attempt(self, form: FolderFormat, runtime: str) -> QuantizedModules | str:
        layers, misfits = self._linears.layers, self._misfits(form)
        total = sum(group.weights for groups in layers for group in groups)
        is_minor = sum(group.weights for group in misfits) <= _MOST_LEFT_OUT * total
        if not is_minor or any(group.expert is not None for group in misfits):
            name, shape = _misfit(max(misfits, key=lambda group: group.weights), form) or ("", ())
            needed = list(form.multiples())
            return f"{name} is {list(shape)}, and the kernels need multiples of {needed}"
        kept = [
            [g for g in groups if not (_misfit(g, form) or self._is_misread(g, form))]
            for groups in layers
        ]
        modules = QuantizedModules(form, self._linears.parts, kept, ())
        if form.scheme.kv_cache and not any(map(modules.cache_scales, kept)):
            return "this format has no place for the scales of this model's KV cache"
        modules = replace(modules, ignored=self._ignored(modules))
        return self.obstacle(modules, runtime) or modules

    def _is_misread(self, group: LinearGroup, form: FolderFormat) -> bool:
        """Return whether this is a fused QKV matrix that vLLM cannot split with its scales.

        A block's scale must cover one part alone, which it cannot if the heads are interleaved.
        In BLOOM, vLLM reorders every tensor as if it had a value for each row.
        """
        assert form.scheme.weights is not None
        scale_per, own = form.scheme.weights.scale_per, group.input_module.rpartition(".")[2]
        if own not in FUSED_QKV:
            return False
        if self._model.model_type == "bloom":
            return scale_per != "row"
        ((rows, _),) = group.shapes.values()
        is_interleaved = own == "query_key_value" or self._config.get("multi_query") is False
        is_ragged = round(rows * self._share_of_keys) % form.multiples()[0] != 0
        return scale_per == "block" and (is_interleaved or is_ragged)

    def _misfits(self, form: FolderFormat) -> list[LinearGroup]:
        return [
            group for groups in self._linears.layers for group in groups if _misfit(group, form)
        ]

    def _ignored(self, modules: QuantizedModules) -> list[str]:
        """Name each matrix in floats in full, which is the one spelling that all loaders know."""
        names = [
            name.removesuffix(".weight")
            for name, part in self._linears.parts.items()
            if name.endswith(".weight") and len(part.shape) == 2 and name != self._model.embedding
        ]
        stored = [name for name in names if name not in modules.groups]
        loaded = [own for name in stored for own in self._linears.loaded_as.get(name, ())]
        ignored = ["lm_head", *stored, *loaded]
        if self._model.model_type.startswith("gemma3n"):
            # vLLM puts some of its matrices into a module of its own, and looks them up there.
            ignored += [_MOVED_BY_VLLM.sub(r"self_decoder.\g<0>", name) for name in ignored]
        return list(dict.fromkeys(ignored))

    def _what_works(self, wanted: Scheme, runtime: str | None) -> str:
        def works(scheme: Scheme, runtime: str | None) -> bool:
            attempts = self._attempts(scheme, runtime)
            return any(isinstance(each, QuantizedModules) for each in attempts)

        ways = [f"pass --runtime {other}" for other in RUNTIMES if works(wanted, other)][:1]
        if wanted.kv_cache and works(replace(wanted, kv_cache=None), runtime):
            ways.append("leave out --kv-cache-dtype")
        elif wanted.group_sizes and works(wanted.in_groups_of(None), runtime):
            ways.append("leave out --group-size")
        else:
            # Suggest a scheme with weights of the same size first.
            bits = wanted.weights and wanted.weights.bits
            others = [replace(SCHEMES[name], kv_cache=wanted.kv_cache) for name in FOLDER_SCHEMES]
            others.sort(key=lambda other: bool(other.weights and other.weights.bits != bits))
            ways += [f"pass --quantize {s.name}" for s in others if works(s, runtime)][:1]
        for_engine = f"`llmconv convert --quantize {DEFAULT_SCHEME}`, for an engine"
        otherwise = f"use {for_engine}" if self._model.family.is_known else "merge it in 16 bits"
        return ", or ".join(ways) or otherwise


def _misfit(group: LinearGroup, form: FolderFormat) -> tuple[str, tuple[int, int]] | None:
    """Return a matrix of the group whose shape the kernels cannot take."""
    height, width = form.multiples()
    misfits = (
        (n, shape) for n, shape in group.shapes.items() if shape[0] % height or shape[1] % width
    )
    return next(misfits, None)
