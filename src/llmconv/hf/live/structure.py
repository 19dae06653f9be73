"""Find the parts of a transformers model of any family by inspecting its modules."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmconv.hf.live.loading import IS_TRANSFORMERS_4
from llmconv.hf.names import is_old_buffer, unwrapped


def decoder_layers(model: Any) -> Any:
    count = model.config.get_text_config().num_hidden_layers
    lists = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == count), nn.ModuleList())


def positions_of(text_config: Any) -> int:
    """Return the length of the longest sequence that the model is made for."""
    return getattr(
        text_config, "max_position_embeddings", getattr(text_config, "max_seq_len", 2048)
    )


def attention_of(layer: nn.Module) -> nn.Module | None:
    return next((child for child in layer.children() if _is_a("Attention", child)), None)


def mlp_of(layer: nn.Module) -> nn.Module | None:
    """Return the layer's MLP. OPT has no MLP module, so there it is the last linear layer."""
    others = (m for m in layer.children() if not _is_a("Attention", m) and not _is_a("Norm", m))
    return next((m for m in reversed(list(others)) if list(m.parameters())), None)


def name_of(module: nn.Module, model: nn.Module) -> str:
    return next(str(name) for name, candidate in model.named_modules() if candidate is module)


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the saved tensors that are not parameters, such as a router's bias."""
    saved = model.state_dict().keys()
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if name in saved and buffer.is_floating_point() and not is_old_buffer(name, True)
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
    modules = {name for name, _ in model.named_modules()}
    head, rename = name_of(model.get_output_embeddings(), model), _renaming_on_load(model)

    def unknown_parts(name: str) -> int:
        parts = name.split(".")
        return sum(".".join(parts[:end]) not in modules for end in range(1, len(parts) + 1))

    def live_name(stored: str) -> str:
        # GPT-NeoX's head is embed_out in transformers 4, and lm_head in 5.
        name = re.sub(r"^(lm_head|embed_out)\b", head, unwrapped(stored))
        return min((rename(name), name, f"{model.base_model_prefix}.{name}"), key=unknown_parts)

    return live_name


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


def _is_a(kind: str, module: nn.Module) -> bool:
    return kind in type(getattr(module, "original_module", module)).__name__  # PEFT may wrap it
