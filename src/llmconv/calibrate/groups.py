"""Find the matrices to quantize in a folder, and the groups that runtimes fuse them into."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.hf.experts import by_expert
from llmconv.hf.model import Model
from llmconv.hf.names import layer_of
from llmconv.quantize.types import EXPERT_ACTIVATION, EXPERT_INPUT, LinearGroup
from llmconv.weights.source import Part

# Runtimes fuse each of these modules with a sibling, and recognise both by name.
_FUSED_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "w3": "w1",
    "kv_a_proj_with_mqa": "q_a_proj",
    "in_proj_z": "in_proj_qkv",
}
# Runtimes keep these in floats: routers, linear attention's gates and sparse attention's index.
_IN_FLOATS = re.compile(
    r"(.*\.)?(gate|router|\w*_gate|gate\.wg|(router|indexer|altup)\..+|in_proj_(a|b|ba))"
)
_OF_AN_EXPERT = re.compile(r".*\.experts\.(\d+)\.(\w+)")
_EXPERT_INPUTS = {
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), EXPERT_INPUT),
    **dict.fromkeys(("down_proj", "w2"), EXPERT_ACTIVATION),
}
# Runtimes read quantized experts one by one. For a model that stores them as stacks, these are the
# names of the mixture, and of an expert's gate, up and down matrices.
_USUAL = """
    deepseek_v2 deepseek_v3 gemma4 gemma4_text glm4_moe olmoe qwen2_moe qwen3_5_moe qwen3_5_moe_text
    qwen3_moe qwen3_next
"""
_GRANITE = "granitemoe granitemoehybrid granitemoeshared"
_USUAL_NAMES = ("mlp", "gate_proj", "up_proj", "down_proj")
_ONE_BY_ONE = {
    **dict.fromkeys(_USUAL.split(), _USUAL_NAMES),
    **dict.fromkeys(_GRANITE.split(), ("block_sparse_moe", *_USUAL_NAMES[1:])),
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
}


@dataclass(frozen=True)
class ModelLinears:
    """A model's tensors and linear modules, under the names that a quantized folder gives them."""

    parts: dict[str, Part]  # every tensor, with stacks of experts split into their matrices
    layers: list[list[LinearGroup]]
    loaded_as: dict[str, list[str]]  # the linear modules that transformers loads each one into


def find_linears(model: Model) -> ModelLinears:
    """Return the groups of linear modules that runtimes quantize, in each decoder layer."""
    count, places, loaded_as = _by_name(model) if model.family.is_known else _by_loading(model)
    parts, groups = dict(_one_by_one(model, places)), defaultdict(list)
    for name, part in parts.items():
        module = name.removesuffix(".weight")
        if part.tensor not in places or len(part.shape) != 2 or module == name:
            continue
        (layer, within), (parent, _, own) = places[part.tensor], module.rpartition(".")
        if expert := _OF_AN_EXPERT.fullmatch(module):
            groups[layer, int(expert[1]), _EXPERT_INPUTS[own]].append((_EXPERT_INPUTS[own], module))
        elif not _IN_FLOATS.fullmatch(within):
            groups[layer, -1, f"{parent}.{_FUSED_WITH.get(own, own)}"].append((within, module))
    layers: list[list[LinearGroup]] = [[] for _ in range(count)]
    for (layer, number, _), members in sorted(groups.items(), key=lambda item: item[0][:2]):
        shapes = {module: parts[f"{module}.weight"].shape for _, module in members}
        sides = {module: (shape[0], shape[1]) for module, shape in shapes.items()}
        layers[layer].append(LinearGroup(members[0][0], sides, None if number < 0 else number))
    return ModelLinears(parts, layers, loaded_as)


# The number of layers; each matrix's layer, and its module within that; and `loaded_as`.
_Found = tuple[int, dict[str, tuple[int, str]], dict[str, list[str]]]


def _by_name(model: Model) -> _Found:
    """In a known family, every matrix in a layer is a linear module. So this needs no torch."""
    places = {
        name: (layer, name.split(f".{layer}.", 1)[1].removesuffix(".weight"))
        for name, info in model.weights.tensors.items()
        if (layer := layer_of(name)) is not None and len(info.shape) > 1
        if "norm" not in name  # Cohere's QK norm has a row for each head
    }
    count = 1 + max((layer for layer, _ in places.values()), default=-1)
    # GPT-2's matrices are not in nn.Linear modules, and no format for a folder covers them.
    return count, {} if model.model_type == "gpt2" else places, {}


def _by_loading(model: Model) -> _Found:
    """Ask transformers which stored tensors it loads into its decoder layers' linear modules."""
    from torch import nn

    from llmconv.hf.live.loading import quietly, readable_config
    from llmconv.hf.live.origins import find_origins
    from llmconv.hf.live.streaming import skeleton
    from llmconv.hf.live.structure import decoder_layers, name_of

    with quietly():
        live = skeleton(readable_config(model.config, model.config_label), model.config_label)
    origins, layers = find_origins(live, model.weights.tensors), decoder_layers(live)
    places: dict[str, tuple[int, str]] = {}
    for number, layer in enumerate(layers):
        prefix = name_of(layer, live)
        for name, parameter in layer.named_parameters():
            within, origin = name.rpartition(".")[0], origins.get(f"{prefix}.{name}")
            module, parent = map(layer.get_submodule, (within, within.rpartition(".")[0]))
            is_stack = parameter.ndim == 3 and not isinstance(module, nn.Conv1d)
            is_stack &= "expert" in within or "_moe" in within
            # DBRX stacks its experts along the rows of a matrix.
            is_stack |= parameter.ndim == 2 and ".experts." in name and not name.endswith("weight")
            # Runtimes do not quantize the first Mamba's mixer.
            is_linear = isinstance(module, nn.Linear) and not hasattr(parent, "dt_proj")
            if origin and (is_stack or (is_linear and parameter.ndim == 2 and origin.rows is None)):
                places |= dict.fromkeys(origin.sources, (number, within))
    loaded_as = defaultdict(list)
    for name, module in live.named_modules():
        if isinstance(module, nn.Linear) and (origin := origins.get(f"{name}.weight")):
            for source in origin.sources:
                loaded_as[source.removesuffix(".weight")].append(name)
    return len(layers), places, dict(loaded_as)


def _one_by_one(model: Model, places: dict[str, tuple[int, str]]) -> Iterator[tuple[str, Part]]:
    """Yield every tensor. Refuse experts whose quantized form is not established."""
    names = _ONE_BY_ONE.get(model.model_type)
    for name, info in model.weights.tensors.items():
        is_stack = name in places and len(info.shape) == 3
        is_expert = name in places and ".experts." in name and not is_stack
        expert = _OF_AN_EXPERT.fullmatch(name.removesuffix(".weight"))
        if (is_stack and not names) or (is_expert and not (expert and expert[2] in _EXPERT_INPUTS)):
            raise InputError(
                f"llmconv knows no stored form for quantized experts of {model.architecture}",
                found=f"{name} is {info}",
                cause="this family stores its experts in a form of its own",
                fix="merge it in 16 bits, and let the server quantize it as it loads: "
                "vllm serve FOLDER --quantization fp8",
            )
        if is_stack and names:
            for usual, part in by_expert({name: info}).items():
                for old, new in zip(_USUAL_NAMES, names, strict=True):
                    usual = usual.replace(f".{old}.", f".{new}.")
                yield usual, part
        else:  # transformers 5 can save Mixtral's router under another name too
            own = name.replace(".mlp.gate.", f".{names[0]}.gate.") if names else name
            yield own, Part(name, range(info.rows), info.shape)
