"""Adapters in the reference. All their arithmetic is PEFT's; none is shared with `merge`."""

import dataclasses
import re
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import lru_cache
from typing import Any
from unittest import mock

import peft
import torch
from packaging.version import Version
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils import ModulesToSaveWrapper
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from llmconv.errors import InputError
from llmconv.hf.adapter import KEY_PREFIX, Adapter
from llmconv.hf.live.streaming import StreamedModel, holding, is_plain_lora, is_unloaded
from llmconv.hf.live.structure import live_namer, name_of
from llmconv.hf.live.weights import Weights
from llmconv.hf.names import is_old_buffer, unwrapped
from llmconv.validate.reference.expert_adapters import (
    AdaptedExperts,
    experts_in_stacks,
    wrapped_stand_ins,
)
from llmconv.validate.reference.stack_adapters import AdaptedStacks, fit_to_file, unwrap_stacks
from llmconv.validate.reference.trained_class import class_trained_in
from llmconv.weights.torch_io import read_tensor

_NAME = "default"
# PEFT's dictionaries that are keyed by adapter name. A raw state dict has that name in its keys.
_SLOTS = r"\.(?:lora_\w+|ia3_l|trainable_tokens_\w+|ranknum)"
_LAYERS = (nn.Linear, nn.Embedding, Conv1D, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_TRAINED_AS = re.compile(rf"{_SLOTS}\.(?!weight$|bias$)([^.]+)(\.weight)?$")


def attach(model: StreamedModel, adapter: Adapter) -> None:
    """Wrap the model's modules in place with the unmerged adapter."""
    trained = class_trained_in(model.module, adapter)
    state = _as_peft_saves_it(adapter, live_namer(trained))
    in_stacks = experts_in_stacks(trained, state)
    of_experts = {key: state.pop(key) for key in in_stacks}
    try:
        if of_experts:
            # A wrapper has the same stacks as its text model, under other names.
            parts = {
                module: dataclasses.replace(
                    part, tensor=model.name_of(trained.get_parameter(part.tensor))
                )
                for module, part in in_stacks.values()
            }
            layers = wrapped_stand_ins(parts, _config(adapter, trained), of_experts)
            model.weights = AdaptedExperts(model.weights, layers)
        if state:
            config = _config(adapter, trained)
            _target_what_peft_can_wrap(config, trained, state)
            # By the model's type, PEFT would translate the names and ranks once more, and refuse
            # layers that only a fused GPU kernel bypasses. It needs the type for default targets.
            is_aimed = config.target_modules or getattr(config, "target_parameters", None)
            with mock.patch.object(trained.config, "model_type", "") if is_aimed else nullcontext():
                _wrap(model, trained, config, state, adapter)
    except Exception as error:  # PEFT has no error type of its own
        raise _unloadable(adapter, str(error)) from error


def _wrap(
    model: StreamedModel,
    trained: Any,
    config: Any,
    state: dict[str, torch.Tensor],
    adapter: Adapter,
) -> None:
    own_head, head = (name_of(m.get_output_embeddings(), m) for m in (model.module, trained))
    wrapped = peft.get_peft_model(trained, config)
    if trained is not model.module:  # the two share every module, but each holds the head
        model.module.set_submodule(own_head, trained.get_submodule(head))
    in_file = fit_to_file(wrapped, state, _NAME)
    before = {parameter: parameter._version for parameter in model.module.parameters()}
    outcome = peft.set_peft_model_state_dict(wrapped, state)
    copies = (".original_module.", ".modules_to_save.", f"{head}.token_adapter.trainable_tokens")
    unexpected = [key for key in outcome.unexpected_keys if not is_old_buffer(key, True)]
    if stray := [key for key in unexpected if not any(part in key for part in copies)]:
        raise ValueError(f"PEFT would ignore {stray[0]}")
    model.keep(parameter for parameter, version in before.items() if parameter._version != version)
    unwrap_stacks(model, adapter, _NAME, in_file)


def _as_peft_saves_it(adapter: Adapter, live_name: Callable[[str], str]) -> dict[str, torch.Tensor]:
    """Return the adapter's tensors, with wrappers and the adapter's name removed from the keys."""
    # MonteCLoRA's sampler adds noise only in training.
    keys = (key for key in adapter.weights.tensors if ".lora_monteclora_sampler" not in key)
    names = {key: live_name(key) for key in keys}
    trained_as = next((m[1] for name in names.values() if (m := _TRAINED_AS.search(name))), None)
    state = {}
    for key, name in names.items():
        if trained_as:
            after_slot = rf"(?:({_SLOTS})|\.modules_to_save)\.{re.escape(trained_as)}(?=\.|$)"
            name = re.sub(after_slot, r"\1", name)
            name = re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", name)
        state[KEY_PREFIX + name] = read_tensor(adapter.weights, key).float()
    return state


class PeftMerged(Weights):
    """An adapted model's weights, from PEFT's merge of one layer at a time.

    merge_and_unload() would add a LoRA on a tied embedding to the head as well.
    """

    def __init__(self, model: StreamedModel) -> None:
        self._model = model
        self._whole = lru_cache(maxsize=1)(self._merge_whole)

    @property
    def earlier(self) -> Weights:
        """The weights before this adapter."""
        weights = self._model.weights
        while isinstance(weights, AdaptedStacks):
            weights = weights.inner
        return weights

    def merges(self, name: str) -> int:
        """Count the adapters, up to this one, that change the tensor by arithmetic."""
        stacks, earlier = self._model.weights, self.earlier
        is_adapted = isinstance(self._owner(name)[0], BaseTunerLayer)
        is_adapted |= isinstance(stacks, AdaptedStacks) and stacks.changes(name)
        return is_adapted + (earlier.merges(name) if isinstance(earlier, PeftMerged) else 0)

    def read(self, name: str, rows: range) -> torch.Tensor:
        owner, kind = self._owner(name)
        if not isinstance(owner, BaseTunerLayer) and is_unloaded(getattr(owner, kind)):
            return self._model.weights.read(name, rows)
        by_rows = kind == "weight" and is_plain_lora(owner) and not owner.lora_bias[_NAME]
        if by_rows and is_unloaded(weight := owner.get_base_layer().weight):
            block = self._model.weights.read(name, rows).to(self._model.device)
            up = owner.lora_B[_NAME].weight
            with holding({weight: block, up: up.data[rows.start : rows.stop]}):
                _merge_layer(owner)
                return torch.as_tensor(weight.data).cpu()
        held = self._whole(name)[rows.start : rows.stop]  # a later adapter may add tokens
        return functional.pad(held, (0, 0, 0, len(rows) - len(held))).clone()

    def _merge_whole(self, name: str) -> torch.Tensor:
        merged = self._merged(*self._owner(name)).float()
        return merged.reshape(-1, merged.shape[-1] if merged.ndim > 1 else 1)

    def _merged(self, owner: Any, kind: str) -> torch.Tensor:
        layer = owner.get_base_layer() if isinstance(owner, BaseTunerLayer) else owner
        if hasattr(layer, "token_adapter"):  # LoRA on a tied head with trained token rows
            return self._merged(layer.token_adapter, kind).add(owner.get_delta_weight(_NAME).cpu())
        parameters = list(layer.parameters(recurse=False))
        # PEFT merges in place, so the parameters that stay in memory are copied first.
        copies = {p: p.data.clone() for p in parameters if not is_unloaded(p)}
        with holding(copies), self._model.loaded(parameters):
            if layer is not owner:
                _merge_layer(owner)
            return torch.as_tensor(getattr(layer, kind).data).cpu()

    def _owner(self, name: str) -> tuple[Any, str]:
        *path, kind = name.split(".")
        module = self._model.module
        for part in path:
            inner = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
            module = getattr(inner, part)
            if isinstance(module, ModulesToSaveWrapper):
                module = module.modules_to_save[_NAME]
        while getattr(module, "parameter_name", kind) != kind:  # PEFT wraps once for each parameter
            module = module.base_layer
        return getattr(module, "token_adapter", module), kind


def _merge_layer(layer: Any) -> None:
    layer.merge()
    layer.merged_adapters.clear()  # the merged weights are dropped, so it must stay "unmerged"


def _config(adapter: Adapter, model: Any) -> Any:
    head = name_of(model.get_output_embeddings(), model)
    other_heads = [name for name in ("lm_head", "embed_out") if not hasattr(model, name)]
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter.config["peft_type"]]
    known = {field.name for field in dataclasses.fields(kind) if field.init} - {"runtime_config"}
    values = {k: v for k, v in adapter.config.items() if k in known and v is not None}
    for key in ("target_modules", "modules_to_save", "target_parameters"):
        if isinstance(values.get(key), list):
            names = map(unwrapped, values[key])
            values[key] = [head if name in other_heads else name for name in names]
    for key in values.keys() & {"rank_pattern", "alpha_pattern"}:
        values[key] = {unwrapped(pattern): value for pattern, value in values[key].items()}
    if "init_lora_weights" in known:
        values["init_lora_weights"] = True  # other initialisations read weights that are not loaded
    return kind(**values | {"task_type": None, "inference_mode": True})


def _target_what_peft_can_wrap(config: Any, model: Any, keys: Collection[str]) -> None:
    """Replace each target that is not a layer here with what the adapter has for it.

    In Gemma 4's towers, q_proj only contains the linear layer. A router that was a linear layer in
    transformers 4 only has a weight in 5.
    """
    modules = dict(model.named_modules())
    others = {name for name, module in modules.items() if not isinstance(module, _LAYERS)}
    adapted = {key.removeprefix(KEY_PREFIX).rpartition(".lora_")[0] for key in keys}
    matched = {
        n for n in modules if config.target_modules and check_target_module_exists(config, n)
    }
    if matched & others:
        inside = {name for name in adapted - others if name.rpartition(".")[0] in matched & others}
        config.target_modules = (matched - others) | inside
        config.layers_to_transform = config.layers_pattern = None
    if routers := [
        f"{name}.weight" for name in adapted & others if hasattr(modules[name], "weight")
    ]:
        config.target_parameters = [*(config.target_parameters or ()), *routers]


def _unloadable(adapter: Adapter, found: str) -> InputError:
    fix = "use the merged folder as --model-dir, without --adapter-dir"
    if adapter.peft_release != Version(peft.__version__).release[:2]:
        stated = adapter.config.get("peft_version") or "before 0.18"
        fix = f"install the PEFT ({stated}) and transformers that trained the adapter; or {fix}"
    return InputError(
        f"PEFT {peft.__version__} cannot load {adapter.folder.label}, so there is no reference",
        found=" ".join(found.split())[:300],
        fix=fix,
    )
