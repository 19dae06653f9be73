"""Refuse an adapter whose file lacks something that its config says was trained.

PEFT would load such a file without complaint, and give another model than the trained one.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from llmconv.adapters.names import LINEAR_WEIGHT
from llmconv.adapters.settings import Settings
from llmconv.errors import InputError
from llmconv.hf.adapter import Adapter
from llmconv.hf.experts import STACKS
from llmconv.hf.model import HEAD_NAMES, Model
from llmconv.hf.names import layer_of, unwrapped
from llmconv.text import counted, listing
from llmconv.weights.source import TensorInfo

_IN_A_LAYER = re.compile(r"(.*?)\.[0-9]+\..*")
_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.[0-9]+\.(\w+)\.weight")


def refuse_gaps(
    base: Model,
    adapter: Adapter,
    settings: Settings,
    tensors: Mapping[str, TensorInfo],
    covered: Collection[str],
    live_names: Mapping[str, str],
) -> None:
    """Refuse the adapter if its config selects a tensor of the base that its file does not cover.

    `covered` names the base's `tensors` that the adapter changes or replaces. `live_names` maps the
    base's name for each adapted module to the adapter's name for it.
    """
    layer_lists = {
        _layer_list_of(ours): _layer_list_of(theirs) for ours, theirs in live_names.items()
    }
    lacking = [name for name in _trainable(base, tensors, covered) if name not in covered]
    adapts_experts = any(".experts." in name for name in covered)

    def is_targeted(name: str) -> bool:
        module, _, kind = name.rpartition(".")
        if _is_a_targeted_parameter(name, settings):
            return _is_in_chosen_layers(module, settings)
        # In transformers 5, experts and routers are plain parameters, so target_modules skips them.
        is_no_module = (".experts." in name and not adapts_experts) or name.endswith(".gate.weight")
        if base.loader and ".experts." not in name:
            is_no_module |= module not in base.loader.adaptable
        if kind != "weight" or len(tensors[name].shape) != 2 or is_no_module:
            return False
        prefix = _layer_list_of(module)
        live_name = layer_lists.get(prefix, prefix) + module[len(prefix) :]
        return _is_a_targeted_module(live_name, settings)

    def is_trained_bias(name: str) -> bool:
        is_adapted = name.removesuffix(".bias") in live_names
        is_chosen = settings.bias == "all" or (settings.bias == "lora_only" and is_adapted)
        return name.endswith(".bias") and is_chosen

    saved_whole = list(filter(settings.is_in_a_saved_module, lacking))
    # Outside the text model, count a module, such as a projector, if the file has nothing of it.
    for module in settings.modules_to_save or ():
        inside = [name for name in tensors if f".{module}." in f".{name}."]
        if all(name not in covered and name != base.head for name in inside):
            saved_whole += [name for name in inside if name not in lacking]
    token_rows = not any("trainable_tokens_delta" in key for key in adapter.weights.tensors)
    missing = {
        "modules_to_save": saved_whole,
        "target_modules or target_parameters": list(filter(is_targeted, lacking)),
        "bias": list(filter(is_trained_bias, lacking)),
        "trainable_token_indices": ["token rows"]
        * bool(settings.trainable_token_indices and token_rows),
    }
    for key, names in missing.items():
        if names:
            raise InputError(
                f"{adapter.folder.label} lacks {counted(len(names), 'tensor')} that the {key} "
                "in its config calls for",
                found=f"nothing for {listing(names, 3)}",
                cause="these tensors were trained but not saved, so a merge would not give the "
                "trained model"
                + ("; PEFT 0.18 does not save the biases of lora_only" if key == "bias" else ""),
                fix="save the adapter again with a current PEFT, or use a trainer checkpoint; "
                f"if they were never trained, correct {key} in {adapter.config_label}",
            )


def _trainable(base: Model, tensors: Collection[str], covered: Collection[str]) -> Iterator[str]:
    """Yield the tensors of the text model, and of any other tower that the adapter touches."""
    config = base.config.get("text_config") or base.config
    text_model = (base.embedding or "").rsplit(".", 2)[0]
    touched = {_layer_list_of(name) for name in covered}
    layers = config.get("num_hidden_layers")
    shared = config.get("num_kv_shared_layers") or 0
    for name in tensors:
        layer, layer_list = layer_of(name), _layer_list_of(name)
        is_text = base.family.is_known or name.startswith(f"{text_model}.") or name == base.head
        if is_text and layer is not None and isinstance(layers, int):
            # Skip what the model never runs: extra layers for speculative decoding, and the K and V
            # tensors of layers that share an earlier layer's KV cache.
            unused = layer >= layers - shared and re.search(r"\.[kv]_(proj|norm)\.", name)
            if layer >= layers or unused:
                continue
        is_tied_head = name == base.head and base.head_is_embedding and base.embedding in covered
        if (is_text or (layer_list and layer_list in touched)) and not is_tied_head:
            yield name


def _layer_list_of(name: str) -> str:
    """Return the list of layers that holds this module, such as model.layers, or ""."""
    match = _IN_A_LAYER.fullmatch(name)
    return match[1] if match else ""


def _is_a_targeted_module(module: str, settings: Settings) -> bool:
    if _matches(settings.exclude_modules, module) or settings.is_in_a_saved_module(module):
        return False
    targets = settings.target_modules
    if targets == "all-linear":
        return bool(LINEAR_WEIGHT.fullmatch(f"{module}.weight"))
    spellings = HEAD_NAMES if module in HEAD_NAMES else [module]
    return any(_matches(targets, name) for name in spellings) and _is_in_chosen_layers(
        module, settings
    )


def _is_a_targeted_parameter(name: str, settings: Settings) -> bool:
    if not settings.target_parameters:
        return False
    if expert := _OF_AN_EXPERT.fullmatch(name):
        stack = next((stack for stack in STACKS if expert[2] in STACKS[stack]), expert[2])
        name = f"{expert[1]}.{stack}"
    module = name.rpartition(".")[0]
    is_left_out = _matches(settings.exclude_modules, module) or settings.is_in_a_saved_module(name)
    return _matches(settings.target_parameters, name) and not is_left_out


def _matches(chosen: str | list[str] | None, name: str) -> bool:
    if isinstance(chosen, str):
        return bool(re.fullmatch(chosen, name))
    return any(f".{name}".endswith(f".{unwrapped(ending)}") for ending in chosen or ())


def _is_in_chosen_layers(module: str, settings: Settings) -> bool:
    layers = settings.layers_to_transform
    if layers is None or layers == []:
        return True
    if not any(settings.layer_lists.matches([_layer_list_of(module)])):
        return False
    return layer_of(module) in (layers if isinstance(layers, list) else [layers])
