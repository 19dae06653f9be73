"""Applies a LoRA on a stack of experts to just the rows that are read.

PEFT would add its change to the whole stack at once, which takes gigabytes. So its wrappers are
removed. PEFT still decides which stack gets which factors, and at what scale.
"""

from collections.abc import Collection, Mapping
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
        self.inner, self._factors = inner, factors

    def changes(self, name: str) -> bool:
        return name in self._factors

    def read(self, name: str, rows: range) -> Tensor:
        block = self.inner.read(name, rows)
        if factors := self._factors.get(name):
            height = factors.left.shape[1]
            for expert in range(rows.start // height, -(-rows.stop // height)):
                first = expert * height
                start, stop = max(rows.start, first), min(rows.stop, first + height)
                left = factors.left[expert, start - first : stop - first]
                change = left.contiguous() @ factors.right[expert]
                block[start - rows.start : stop - rows.start] += change.mul_(factors.scale)
        return block


def fit_to_file(wrapped: Any, state: Mapping[str, Tensor], adapter_name: str) -> list[Any]:
    """Give each stack's factors the shapes that they have in the file, and return those wrappers.

    Releases of PEFT disagree on which of a stack's last two axes is the input.
    """
    in_file = []
    for path, wrapper in wrapped.named_modules():
        down, up = (state.get(f"{path}.lora_{factor}.weight") for factor in "AB")
        if _wraps_a_stack(wrapper) and down is not None and up is not None:
            in_file.append(wrapper)
            own_down, own_up = (f[adapter_name].weight for f in (wrapper.lora_A, wrapper.lora_B))
            if (down.shape, up.shape) == (own_up.T.shape, own_down.T.shape):
                own_down.data, own_up.data = down.clone(), up.clone()
    return in_file


def unwrap_stacks(
    model: StreamedModel, adapter: Adapter, adapter_name: str, in_file: Collection[Any]
) -> None:
    wrappers = {path: m for path, m in model.module.named_modules() if _wraps_a_stack(m)}
    # An oblong stack shows by its shape whether B gives its rows, and so speaks for square ones.
    shown = {
        wrapper: len(wrapper.lora_B[adapter_name].weight) == shape[1]
        for wrapper in wrappers.values()
        if (shape := wrapper.get_param().shape)[1] != shape[2]
    }
    factors = {}
    for path, wrapper in reversed(wrappers.items()):  # inner wrappers first
        is_early = wrapper in in_file and adapter.peft_release < (0, 19)
        by_peft = getattr(wrapper, "_did_swap_in_out_features", False) and not is_early
        b_gives_rows = shown.get(wrapper, next(iter(shown.values()), by_peft))
        layout = adapter.lora_b_layout(wrapper.parameter_name)
        name = model.name_of(wrapper.get_param())
        factors[name] = _factors_of(wrapper, adapter_name, layout, b_gives_rows)
        model.module.set_submodule(path, wrapper.base_layer)
    if factors:
        model.weights = AdaptedStacks(model.weights, factors)


def _wraps_a_stack(module: Any) -> bool:
    return type(module).__name__ == "ParamWrapper" and module.get_param().ndim == 3


def _factors_of(wrapper: Any, name: str, layout: str | None, b_gives_rows: bool) -> _Factors:
    experts, scale = len(wrapper.get_param()), wrapper.scaling[name]
    down = wrapper.lora_A[name].weight.data.unflatten(0, (experts, -1))
    up = wrapper.lora_B[name].weight.data
    if layout == "grouped_by_expert":  # older Unsloth's, which PEFT does not know
        up = up.unflatten(1, (experts, -1)).transpose(0, 1)
    else:
        up = up.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return _Factors(up, down, scale) if b_gives_rows else _Factors(down.mT, up.mT, scale)
