"""Refuses an adapter whose file lacks something that its config says was trained.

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
    held: Collection[str],
    live_names: Mapping[str, str],
) -> None:
    """`held` are those of the base's `tensors` for which the adapter has something.

    `live_names` has the adapter's own name for each module that it changes.
    """
    stacks = {_stack_of(ours): _stack_of(theirs) for ours, theirs in live_names.items()}
    lacking = [name for name in _trainable(base, tensors, held) if name not in held]
    adapts_experts = any(".experts." in name for name in held)

    def is_targeted(name: str) -> bool:
        module, _, kind = name.rpartition(".")
        if _is_a_targeted_parameter(name, settings):
            return _is_in_chosen_layers(module, settings)
        # transformers 5 holds experts in stacks, and routers as parameters, so no module matches.
        is_no_module = (".experts." in name and not adapts_experts) or name.endswith(".gate.weight")
        if kind != "weight" or len(tensors[name].shape) != 2 or is_no_module:
            return False
        stack = _stack_of(module)
        return _is_a_targeted_module(stacks.get(stack, stack) + module[len(stack) :], settings)

    def is_trained_bias(name: str) -> bool:
        is_adapted = name.removesuffix(".bias") in live_names
        is_chosen = settings.bias == "all" or (settings.bias == "lora_only" and is_adapted)
        return name.endswith(".bias") and is_chosen

    saved_whole = list(filter(settings.is_in_a_saved_module, lacking))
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
                cause="they were trained but not saved, so the merge would be another model"
                + ("; PEFT 0.18 does not save the biases of lora_only" if key == "bias" else ""),
                fix="save the adapter again with a current PEFT, or use a trainer checkpoint; "
                f"if they were never trained, correct {key} in {adapter.config_label}",
            )


def _trainable(base: Model, tensors: Collection[str], held: Collection[str]) -> Iterator[str]:
    """The tensors of the text model, and of any other tower that the adapter touches."""
    config = base.config.get("text_config") or base.config
    text_model = (base.embedding or "").rsplit(".", 2)[0]
    touched = {_stack_of(name) for name in held}
    layers = config.get("num_hidden_layers")
    shared = config.get("num_kv_shared_layers") or 0
    for name in tensors:
        layer, stack = layer_of(name), _stack_of(name)
        is_text = base.family.is_known or name.startswith(f"{text_model}.") or name == base.head
        if is_text and layer is not None and isinstance(layers, int):
            # A file may have layers for speculative decoding, and keys and values that are unused.
            unused = layer >= layers - shared and re.search(r"\.[kv]_(proj|norm)\.", name)
            if layer >= layers or unused:
                continue
        is_tied_head = name == base.head and base.head_is_embedding and base.embedding in held
        if (is_text or (stack and stack in touched)) and not is_tied_head:
            yield name


def _stack_of(name: str) -> str:
    """The list of layers that holds this module, such as model.layers. "" if there is none."""
    match = _IN_A_LAYER.fullmatch(name)
    return match[1] if match else ""


def _is_a_targeted_module(module: str, settings: Settings) -> bool:
    if _names(settings.exclude_modules, module) or settings.is_in_a_saved_module(module):
        return False
    targets = settings.target_modules
    if targets == "all-linear":
        return bool(LINEAR_WEIGHT.fullmatch(f"{module}.weight"))
    spellings = HEAD_NAMES if module in HEAD_NAMES else [module]
    return any(_names(targets, name) for name in spellings) and _is_in_chosen_layers(
        module, settings
    )


def _is_a_targeted_parameter(name: str, settings: Settings) -> bool:
    if not settings.target_parameters:
        return False
    if expert := _OF_AN_EXPERT.fullmatch(name):
        stack = next((stack for stack in STACKS if expert[2] in STACKS[stack]), expert[2])
        name = f"{expert[1]}.{stack}"
    module = name.rpartition(".")[0]
    is_left_out = _names(settings.exclude_modules, module) or settings.is_in_a_saved_module(name)
    return _names(settings.target_parameters, name) and not is_left_out


def _names(chosen: str | list[str] | None, name: str) -> bool:
    if isinstance(chosen, str):
        return bool(re.fullmatch(chosen, name))
    return any(f".{name}".endswith(f".{unwrapped(ending)}") for ending in chosen or ())


def _is_in_chosen_layers(module: str, settings: Settings) -> bool:
    layers, lists = settings.layers_to_transform, settings.layers_pattern
    if layers is None or layers == []:
        return True
    lists = [lists] if isinstance(lists, str) and lists else lists
    if lists and not _names(list(lists), _stack_of(module)):
        return False
    return layer_of(module) in (layers if isinstance(layers, list) else [layers])
