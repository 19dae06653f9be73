"""Applies a LoRA on a stack of experts to just the rows that are read.

PEFT would add its change to the whole stack at once, which takes gigabytes. So its wrappers are
removed. PEFT still decides which stack gets which factors, and at what scale.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from llmconv.hf.adapter import Adapter
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.weights import Weights


@dataclass(frozen=True)
class _Factors:
    left: Tensor  # [experts, rows, rank]
    right: Tensor  # [experts, rank, columns]
    scale: float


class AdaptedStacks(Weights):
    def __init__(self, inner: Weights, factors: dict[str, _Factors]) -> None:
        self.inner, self.factors = inner, factors

    def read(self, name: str, rows: range) -> Tensor:
        block = self.inner.read(name, rows)
        if factors := self.factors.get(name):
            height = factors.left.shape[1]
            for expert in range(rows.start // height, -(-rows.stop // height)):
                first = expert * height
                start, stop = max(rows.start, first), min(rows.stop, first + height)
                left = factors.left[expert, start - first : stop - first]
                change = left.contiguous() @ factors.right[expert]
                block[start - rows.start : stop - rows.start] += change.mul_(factors.scale)
        return block


def unwrap_stacks(model: StreamedModel, adapter: Adapter, adapter_name: str) -> None:
    factors = {}
    for parent in list(model.module.modules()):
        for attribute, module in list(parent.named_children()):
            while _wraps_a_stack(module) and not _wraps_a_stack(parent):
                stack, layout = module.get_param(), adapter.lora_b_layout(module.parameter_name)
                factors[model.name_of(stack)] = _factors_of(module, adapter_name, layout)
                setattr(parent, attribute, module := module.base_layer)
    if factors:
        model.weights = AdaptedStacks(model.weights, factors)


def _wraps_a_stack(module: Any) -> bool:
    return type(module).__name__ == "ParamWrapper" and module.get_param().ndim == 3


def _factors_of(wrapper: Any, name: str, layout: str | None) -> _Factors:
    experts, scale = len(wrapper.get_param()), wrapper.scaling[name]
    down = wrapper.lora_A[name].weight.data.unflatten(0, (experts, -1))
    up = wrapper.lora_B[name].weight.data
    if layout == "grouped_by_expert":  # older Unsloth's, which PEFT does not know
        up = up.unflatten(1, (experts, -1)).transpose(0, 1)
    else:
        up = up.unflatten(1, (-1, experts)).permute(2, 0, 1)
    if getattr(wrapper, "_did_swap_in_out_features", False):
        return _Factors(up, down, scale)
    return _Factors(down.mT, up.mT, scale)
