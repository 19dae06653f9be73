"""Adapters in the reference. All their arithmetic is PEFT's; none is shared with `merge`."""

import dataclasses
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

from llmconv.errors import InputError
from llmconv.hf.adapter import KEY_PREFIX, Adapter
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.structure import live_namer, name_of
from llmconv.hf.live.weights import Weights
from llmconv.hf.names import is_old_buffer
from llmconv.weights.torch_io import read_tensor

_NAME = "default"


def attach(model: StreamedModel, adapter: Adapter) -> None:
    """Wrap the model's modules in place with the unmerged adapter."""
    head = name_of(model.module.get_output_embeddings(), model.module)
    live_name = live_namer(model.module)
    state = {
        KEY_PREFIX + live_name(key.removeprefix(KEY_PREFIX)): read_tensor(
            adapter.weights, key
        ).float()
        for key in adapter.weights.tensors
    }
    try:
        wrapped = peft.get_peft_model(model.module, _config(adapter, head))
        before = {parameter: parameter._version for parameter in model.module.parameters()}
        outcome = peft.set_peft_model_state_dict(wrapped, state)
    except Exception as error:  # PEFT has no error type of its own
        raise _unloadable(adapter, str(error)) from error
    copies = (".original_module.", ".modules_to_save.", f"{head}.token_adapter.trainable_tokens")
    unexpected = [key for key in outcome.unexpected_keys if not is_old_buffer(key, True)]
    if stray := [key for key in unexpected if not any(part in key for part in copies)]:
        raise _unloadable(adapter, f"it would ignore {stray[0]}")
    model.keep(parameter for parameter, version in before.items() if parameter._version != version)


class PeftMerged(Weights):
    """An adapted model's weights, by PEFT's merge of each layer alone, so tied ones stay apart."""

    def __init__(self, model: StreamedModel) -> None:
        self._model = model

    def changes(self, name: str) -> bool:
        owner, kind = self._owner(name)
        return isinstance(owner, BaseTunerLayer) or getattr(owner, kind).numel() > 0

    def fill(self, name: str, out: torch.Tensor) -> None:
        if not self.changes(name):
            self._model.weights.fill(name, out)
            return
        self._merge(*self._owner(name), out)
        self._model.release()

    def _merge(self, owner: Any, kind: str, out: torch.Tensor) -> None:
        layer = owner.get_base_layer() if isinstance(owner, BaseTunerLayer) else owner
        if hasattr(layer, "token_adapter"):  # LoRA on a tied head with trained token rows
            self._merge(layer.token_adapter, kind, out)
            out += owner.get_delta_weight(_NAME).cpu()
            return
        own = [(p, p.data) for p in layer.parameters(recurse=False) if p.numel()]
        with self._model.loaded(layer.parameters(recurse=False)):
            if layer is not owner:
                for parameter, values in own:
                    parameter.data = values.clone()
                owner.merge()
                owner.merged_adapters.clear()
            merged = getattr(layer, kind)
            out[: len(merged)] = merged[: len(out)]  # a later adapter may add tokens
            for parameter, values in own:
                parameter.data = values

    def _owner(self, name: str) -> tuple[Any, str]:
        *path, kind = name.split(".")
        module = self._model.module
        for part in path:
            module = getattr(module, part)
            if isinstance(module, ModulesToSaveWrapper):
                module = module.modules_to_save[_NAME]
        return getattr(module, "token_adapter", module), kind


def _config(adapter: Adapter, head: str) -> Any:
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter.config["peft_type"]]
    known = {field.name for field in dataclasses.fields(kind) if field.init} - {"runtime_config"}
    values = {k: v for k, v in adapter.config.items() if k in known and v is not None}
    for key in ("target_modules", "modules_to_save"):
        if isinstance(values.get(key), list):
            values[key] = [
                head if name in ("lm_head", "embed_out") else name for name in values[key]
            ]
    if "init_lora_weights" in known:
        values["init_lora_weights"] = True  # the other kinds look at weights that are not loaded
    return kind(**values | {"task_type": None, "inference_mode": True})


def _unloadable(adapter: Adapter, found: str) -> InputError:
    return InputError(
        f"PEFT {peft.__version__} cannot load {adapter.folder.label}, so there is no reference",
        found=" ".join(found.split())[:300],
        fix="install the PEFT version that trained it, or validate against the merged folder",
    )
