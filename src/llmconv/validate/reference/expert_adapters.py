"""Applies adapters on single experts to a model that has its experts in stacks.

transformers 4, and models' own code, have a linear layer for each expert's matrix. PEFT translates
such adapters for only some families. So it gets stand-ins for those layers, and merges into them.
"""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import peft
import torch
from torch import Tensor, nn

from llmconv.hf.adapter import KEY_PREFIX
from llmconv.hf.live.experts import matrices_in, matrices_of
from llmconv.hf.live.streaming import holding
from llmconv.hf.live.weights import Weights
from llmconv.validate.reference.stack_adapters import AdaptedStacks
from llmconv.weights.source import Part

_OF_ONE_EXPERT = re.compile(rf"{re.escape(KEY_PREFIX)}(.+\.experts\.\d+\.\w+)\.(lora_|ia3_).+")


def experts_in_stacks(model: Any, keys: Collection[str]) -> dict[str, tuple[str, Part]]:
    """For each key on an expert that lies in a stack, return its module and the expert's rows."""
    modules = {key: match[1] for key in keys if (match := _OF_ONE_EXPERT.fullmatch(key))}
    matrices, found = matrices_of(model) if modules else {}, {}
    for key, module in modules.items():
        (name,) = matrices_in(f"{module}.weight", ())
        if name in matrices and model.get_parameter(matrices[name].tensor).ndim == 3:
            found[key] = module, matrices[name]
    return found


def wrapped_stand_ins(
    parts: Mapping[str, Part], config: Any, state: dict[str, Tensor]
) -> dict[Part, Any]:
    """Return PEFT's layer for each of these modules, with the adapter's tensors in it."""
    root = nn.Module()
    for module, part in parts.items():
        *path, own = module.split(".")
        parent = root
        for step in path:
            if step not in dict(parent.named_children()):
                parent.add_module(step, nn.Module())
            parent = parent.get_submodule(step)
        linear = nn.Linear(part.shape[1], part.shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(torch.ones(()).expand(part.shape), requires_grad=False)
        parent.add_module(own, linear)
    config.target_modules, config.modules_to_save = set(parts), None
    config.layers_to_transform = config.layers_pattern = None
    config.target_parameters = config.trainable_token_indices = None
    outcome = peft.set_peft_model_state_dict(peft.get_peft_model(root, config), state)
    if outcome.unexpected_keys:
        raise ValueError(f"PEFT would ignore {outcome.unexpected_keys[0]}")
    return {part: root.get_submodule(module) for module, part in parts.items()}


class AdaptedExperts(AdaptedStacks):
    def __init__(self, inner: Weights, layers: Mapping[Part, Any]) -> None:
        self.inner, self._layers = inner, layers
        self._parts: dict[str, list[Part]] = {part.tensor: [] for part in layers}
        for part in layers:
            self._parts[part.tensor].append(part)
        self._merged = lru_cache(maxsize=2)(self._merge)

    def changes(self, name: str) -> bool:
        return name in self._parts

    def read(self, name: str, rows: range) -> Tensor:
        block = self.inner.read(name, rows)
        for part in self._parts.get(name, ()):
            start, stop = max(rows.start, part.rows.start), min(rows.stop, part.rows.stop)
            if start < stop:
                own = self._merged(part)[start - part.rows.start : stop - part.rows.start]
                block[start - rows.start : stop - rows.start] = own
        return block

    def _merge(self, part: Part) -> Tensor:
        layer = self._layers[part]
        weight = layer.get_base_layer().weight
        with holding({weight: self.inner.load(part.tensor, part.shape, part.rows.start)}):
            layer.merge()
            layer.merged_adapters.clear()
            return torch.as_tensor(weight.data)
