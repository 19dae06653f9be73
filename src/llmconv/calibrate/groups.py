"""Find the linear layers to quantize by inspecting the model that transformers builds."""

from dataclasses import dataclass

from torch import nn

from llmconv.hf.live.loading import quietly, readable_config
from llmconv.hf.live.streaming import skeleton
from llmconv.hf.live.structure import decoder_layers, live_namer, name_of, transposed_weights
from llmconv.hf.model import Model
from llmconv.quantize.types import LinearGroup

# Runtimes fuse each of these modules with a sibling, and recognise both by name.
_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "w3": "w1"}


@dataclass(frozen=True)
class ModelLinears:
    """A model's linear modules, under the names that its weight files use."""

    layers: list[list[LinearGroup]]
    others: list[str]  # the linear modules outside the layers, such as the head


def find_linears(model: Model) -> ModelLinears:
    """Return the groups of linear modules in each decoder layer."""
    with quietly():
        live = skeleton(readable_config(model.config, model.config_label), model.config_label)
    live_name, transposed = live_namer(live), transposed_weights(live)
    stored_names = {live_name(name): name for name in model.weights.tensors}
    remaining = {
        name: module
        for name, module in live.named_modules()
        if isinstance(module, nn.Linear) or f"{name}.weight" in transposed
    }

    def stored_name(module: str) -> str:
        return stored_names.get(f"{module}.weight", module).removesuffix(".weight")

    layers = []
    for layer in decoder_layers(live):
        prefix, fused = f"{name_of(layer, live)}.", dict[str, list[str]]()
        for name in [name for name in remaining if name.startswith(prefix)]:
            parent, _, own = name.rpartition(".")
            fused.setdefault(f"{parent}.{_FUSED_WITH.get(own, own)}", []).append(name)
        groups = []
        for names in fused.values():
            shapes = {}
            for name in names:
                sides = tuple(remaining.pop(name).weight.shape)
                outputs, inputs = reversed(sides) if f"{name}.weight" in transposed else sides
                shapes[stored_name(name)] = (outputs, inputs)
            groups.append(LinearGroup(names[0].removeprefix(prefix), shapes))
        layers.append(groups)
    return ModelLinears(layers, list(map(stored_name, remaining)))
