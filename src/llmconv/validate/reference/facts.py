"""Reads a model's sizes and settings off the model that transformers has built."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import torch
from torch import nn

from llmconv.files.documents import Json
from llmconv.hf.live.loading import unusable
from llmconv.hf.live.structure import attention_of, decoder_layers, mlp_of
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.reference.weights import StoredWeights
from llmconv.weights.source import FLOAT_NAMES, main_dtype

_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps")


class _Stop(Exception):
    pass


def read_facts(model: Any, final_config: Any, weights: StoredWeights, where: str) -> ModelFacts:
    """`final_config` has the vocabulary after the adapters; `model` is the base's skeleton."""
    config, layers = model.config.get_text_config(), decoder_layers(model)
    shared = weights.tied * model.get_output_embeddings().weight.numel()
    parts = {"QKV": attention_of, "MLP": mlp_of}
    try:
        return ModelFacts(
            model_type=model.config.model_type,
            dtype=FLOAT_NAMES[main_dtype(weights.files.tensors)],
            vocab_size=final_config.get_text_config().vocab_size,
            hidden_size=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=getattr(config, "num_attention_heads", 1),
            positions=getattr(config, "max_position_embeddings", 2048),
            parameters=sum(parameter.numel() for parameter in model.parameters()) - shared,
            windows=_windows(model),
            norm_epsilon=next((getattr(config, k) for k in _EPSILONS if hasattr(config, k)), None),
            biases=tuple(n for n, part in parts.items() if layers and _has_bias(part(layers[0]))),
            **_rotary(model),
        )
    except AttributeError as error:
        raise unusable(where, error) from error


def attention_inputs(model: Any, positions: Sequence[int]) -> list[Json]:
    """For each layer, the keywords that its attention is called with for tokens at these positions.

    They hold the mask and the rotary tables. No attention or MLP runs, so this needs no weights.
    """
    layers, seen = decoder_layers(model), []

    def capture(_: nn.Module, arguments: object, keywords: Json) -> None:
        seen.append(keywords)
        raise _Stop

    def up_to_attention(forward: Any) -> Any:
        def run(*arguments: Any, **keywords: Any) -> torch.Tensor:
            with suppress(_Stop):
                forward(states, *arguments[1:], **keywords)
            if len(seen) == len(layers):
                raise _Stop
            return states

        return run

    states = torch.zeros(1, len(positions), model.config.get_text_config().hidden_size)
    ids = torch.zeros(1, len(positions), dtype=torch.long)
    with ExitStack() as patches, suppress(_Stop):
        for layer in layers:
            if (attention := attention_of(layer)) is None:
                return []
            patches.enter_context(attention.register_forward_pre_hook(capture, with_kwargs=True))
            patches.enter_context(
                mock.patch.object(layer, "forward", up_to_attention(layer.forward))
            )
        places = torch.tensor([positions])
        model(ids, attention_mask=ids + 1, position_ids=places, use_cache=False)
    return seen


def _windows(model: Any) -> list[int | None]:
    """Shrink the config's window to two tokens, and see which layers then hide a third."""
    config = model.config.get_text_config()
    if size := getattr(config, "sliding_window", None):
        with mock.patch.object(config, "sliding_window", 2):
            masks = [inputs.get("attention_mask") for inputs in attention_inputs(model, range(3))]
        hidden = [mask is not None and bool(mask[0, 0, 2, 0]) for mask in masks]
        return [size if hides else None for hides in hidden or [True] * config.num_hidden_layers]
    # GPT-Neo masks inside its attention.
    kinds = [getattr(attention_of(layer), "attention_type", "") for layer in decoder_layers(model)]
    return [config.window_size if kind == "local" else None for kind in kinds]


def _rotary(model: Any) -> Json:
    config = model.config.get_text_config()
    if any(name.endswith("attn.embed_positions") for name, _ in model.named_buffers()):
        return {"rotary_style": "rope_gptj", "rotary_base": 10000}  # GPT-J has a fixed table
    kind = getattr(getattr(model.get_decoder(), "rotary_emb", None), "rope_type", None)
    if not isinstance(kind, str) or getattr(config, "alibi", False):
        return {}
    stated = vars(config) | (getattr(config, "rope_parameters", None) or {})
    facts = {"rotary_style": "rope_gpt_neox", "rotary_base": stated.get("rope_theta")}
    if kind == "longrope":
        length = stated.get("original_max_position_embeddings")
        return facts | {"rotary_style": "long_rope", "longrope_length": length}
    return facts | {"rotary_scaling": None if kind == "default" else kind}


def _has_bias(module: nn.Module | None) -> bool:
    """Whether the first matrix of this attention or MLP is followed by a bias."""
    names = [name for name, _ in module.named_parameters()] if module else []
    return len(names) > 1 and names[1].endswith("bias")
