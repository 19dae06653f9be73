"""Find the parts of a transformers model of any family by inspecting its modules."""

import re
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from llmconv.hf.live.loading import IS_TRANSFORMERS_4
from llmconv.hf.names import is_old_buffer, unwrapped

_MLPS = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
# In a class's name: a state-space layer, linear attention or a short convolution.
_RECURRENT = ("Mixer", "Mamba", "DeltaNet", "Conv", "Recurrent")
_COUNTERS = ("position_ids", "num_batches_tracked")  # buffers that a file may leave out


def decoder_layers(model: Any) -> Any:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList) and len(m)]
    counted = [layers for layers in lists if len(layers) == count]
    # Some configs count each half of a layer.
    others = [layers for layers in lists if isinstance(layers[0], GradientCheckpointingLayer)]
    return next(iter(counted + others), nn.ModuleList())


def positions_of(text_config: Any) -> int:
    """Return the length of the longest sequence that the model is made for."""
    return getattr(
        text_config, "max_position_embeddings", getattr(text_config, "max_seq_len", 2048)
    )


def attention_of(layer: nn.Module) -> nn.Module | None:
    return next((child for child in layer.children() if _is_a("Attention", child)), None)


def mixer_of(layer: nn.Module) -> nn.Module | None:
    """Return the module that mixes tokens: attention, or what a hybrid model has in its place."""
    recurrent = (m for m in layer.children() if any(_is_a(kind, m) for kind in _RECURRENT))
    return attention_of(layer) or next((m for m in recurrent if list(m.children())), None)


def mlp_of(layer: nn.Module) -> nn.Module | None:
    """Return the layer's MLP. OPT has no MLP module, so there it is the last linear layer."""
    children, mixer = dict(layer.named_children()), mixer_of(layer)
    named = [children[name] for name in _MLPS if name in children]
    others = [
        m
        for m in reversed(children.values())
        if not (m is mixer or _is_a("Attention", m) or _is_a("Norm", m)) and list(m.parameters())
    ]
    candidates = (m for m in named + others if not isinstance(m, nn.ModuleList))
    return next(candidates, None)


def routers_of(module: nn.Module) -> list[nn.Module]:
    """Return the modules inside this one that choose experts: whole mixtures, or their routers."""
    found = []
    for name, child in module.named_children():
        is_mixture = "experts" in dict(getattr(child, "original_module", child).named_children())
        found += [child] if name == "router" or is_mixture else routers_of(child)
    return found


def name_of(module: nn.Module, model: nn.Module) -> str:
    return next(str(name) for name, candidate in model.named_modules() if candidate is module)


def ends_of(model: Any) -> tuple[str, str]:
    """Return the names of the embedding's weight and the head's."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return f"{name_of(embedding, model)}.weight", f"{name_of(head, model)}.weight"


def ties_of(model: Any, config: Any) -> dict[str, str]:
    """Map each parameter that this config ties, such as the head, to the one that it is tied to."""
    deciding = config.get_text_config(decoder=True) if IS_TRANSFORMERS_4 else config
    if not getattr(deciding, "tie_word_embeddings", False):
        return {}
    embedding, head = ends_of(model)
    if IS_TRANSFORMERS_4:
        return {head: embedding}
    with mock.patch.object(model.config, "tie_word_embeddings", True):
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the saved tensors that are not parameters, such as a router's bias."""
    saved = _saved_names(model)
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if name in saved and not is_old_buffer(name, True) and not name.endswith(_COUNTERS)
    }


def stored_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shape of every saved buffer and parameter. A tied one has both its names."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | stored_buffers(model)
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def transposed_weights(model: nn.Module) -> set[str]:
    """Return the names of the matrices that are stored as [in, out]."""
    return {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, Conv1D)}


def live_namer(model: Any) -> Callable[[str], str]:
    """Return a function that maps a tensor's name in a file to its name in this model."""
    head, rename = name_of(model.get_output_embeddings(), model), _renaming_on_load(model)
    unknown_parts = stranger_counter(model)

    def live_name(stored: str) -> str:
        name = unwrapped(stored)
        # GPT-NeoX's head is embed_out in transformers 4, and lm_head in 5.
        as_head = re.sub(r"^(lm_head|embed_out)\b", head, name)
        spellings = (name, rename(name), as_head, f"{model.base_model_prefix}.{name}")
        return min(spellings, key=unknown_parts)

    return live_name


def stranger_counter(model: Any) -> Callable[[str], int]:
    """Return a function that counts the parts of a dotted name that this model does not have."""
    known = {name for name, _ in model.named_modules()} | _saved_names(model)

    def unknown_parts(name: str) -> int:
        parts = name.split(".")
        return sum(".".join(parts[:end]) not in known for end in range(1, len(parts) + 1))

    return unknown_parts


def _renaming_on_load(model: Any) -> Callable[[str], str]:
    """Return a function that renames a file's tensor as from_pretrained does."""
    if IS_TRANSFORMERS_4:
        patterns = getattr(model, "_checkpoint_conversion_mapping", {})

        def by_pattern(name: str) -> str:
            renamed = (re.sub(old, new, name) for old, new in patterns.items())
            return next((other for other in renamed if other != name), name)

        return by_pattern
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]

    def in_turn(name: str) -> str:
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        return name

    return in_turn


def _saved_names(model: nn.Module) -> set[str]:
    return set(model.state_dict(keep_vars=True))  # detaching a streamed weight would load it


def _is_a(kind: str, module: nn.Module) -> bool:
    return kind in type(getattr(module, "original_module", module)).__name__  # PEFT may wrap it
