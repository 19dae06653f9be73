"""Reads a model's sizes and settings off the model that transformers has built."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import torch
from torch import nn

from llmconv.files.documents import Json
from llmconv.hf.live.loading import unusable
from llmconv.hf.live.structure import attention_of, decoder_layers, mlp_of, positions_of
from llmconv.trtllm.classes import has_class_for
from llmconv.validate.golden.facts import ModelFacts, RotaryTable
from llmconv.validate.reference.known_differences import exact_gelus, fold_of, norms_add_one
from llmconv.validate.reference.weights import StoredWeights
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.source import main_dtype

_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps")
_ON_HEADS = ("q_norm", "k_norm")
_GPTJ_ROTARY = {"rotary_style": "rope_gptj", "rotary_base": 10000}


class _Stop(Exception):
    pass


def read_facts(model: Any, final_config: Any, weights: StoredWeights, where: str) -> ModelFacts:
    """Return the facts of the skeleton `model`. `final_config` has the adapters' vocabulary."""
    config, layers = model.config.get_text_config(), decoder_layers(model)
    shared = model.get_output_embeddings().weight.numel() if weights.tied else 0
    padding = max(0, config.vocab_size - len(model.get_output_embeddings().weight))  # has no logits
    parts = {"QKV": attention_of, "MLP": mlp_of}
    positions = positions_of(config)
    is_known = has_class_for(model.config.model_type)  # others never run in TensorRT-LLM's classes
    norms = _norm_epsilons(model.get_decoder())
    on_heads = next((value for name, value in norms if name.endswith(_ON_HEADS)), None)
    try:
        windows, stated_window = _windows(model), getattr(config, "sliding_window", None)
        is_routed = is_known and _has_experts(layers)
        return ModelFacts(
            model_type=model.config.model_type,
            dtype=FLOAT_NAMES[main_dtype(weights.loaded.tensors)],
            vocab_size=final_config.get_text_config().vocab_size - padding,
            hidden_size=config.hidden_size,
            layers=len(layers) or config.num_hidden_layers,
            heads=getattr(config, "num_attention_heads", 1),
            positions=positions,
            parameters=sum(parameter.numel() for parameter in model.parameters()) - shared,
            windows=windows,
            unmasked_window=stated_window if stated_window and not any(windows) else None,
            architectures=[type(model).__name__, *(model.config.architectures or ())],
            norm_epsilon=next((getattr(config, k) for k in _EPSILONS if hasattr(config, k)), None),
            biases=tuple(n for n, part in parts.items() if layers and _has_bias(part(layers[0]))),
            norm_epsilons=sorted({value for name, value in norms if not name.endswith(_ON_HEADS)}),
            head_norm_epsilon=on_heads,
            adopts_tanh_gelu=is_known and bool(exact_gelus(model)),
            fold=fold_of(model, on_heads) if is_known else None,
            norms_add_one=is_known and norms_add_one(layers[0]),
            caps=_caps(config, attention_of(layers[0]) if layers else None),
            experts_per_token=getattr(config, "num_experts_per_tok", 0) if is_routed else 0,
            **_rotary(model, positions),
        )
    except AttributeError as error:
        raise unusable(where, error) from error


def attention_inputs(model: Any, positions: Sequence[int]) -> list[Json]:
    """Return the keyword arguments that each layer's attention gets for these positions.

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
    # A model that cannot be probed in this way gives nothing, and its checks are listed as not run.
    with ExitStack() as patches, suppress(Exception):
        for layer in layers:
            if (attention := attention_of(layer)) is None:
                return []
            patches.enter_context(attention.register_forward_pre_hook(capture, with_kwargs=True))
            patches.enter_context(
                mock.patch.object(layer, "forward", up_to_attention(layer.forward))
            )
        places = torch.tensor([positions])
        model(ids, attention_mask=ids + 1, position_ids=places, use_cache=False)
    return seen if len(seen) == len(layers) else []


def _windows(model: Any) -> list[int | None]:
    """Return each layer's window. Sets it to two tokens, and sees which layers mask a third."""
    config = model.config.get_text_config()
    if size := getattr(config, "sliding_window", None):
        config.sliding_window = 2  # it may be a property, which mock could not restore
        masks = [inputs.get("attention_mask") for inputs in attention_inputs(model, range(3))]
        config.sliding_window = size
        # Linear attention gets only the mask of the padding, which has two axes.
        hidden = [mask is not None and mask.ndim == 4 and bool(mask[0, 0, 2, 0]) for mask in masks]
        return [size if hides else None for hides in hidden or [True] * len(decoder_layers(model))]
    # GPT-Neo masks inside its attention.
    kinds = [getattr(attention_of(layer), "attention_type", "") for layer in decoder_layers(model)]
    return [config.window_size if kind == "local" else None for kind in kinds]


def _rotary(model: Any, positions: int) -> Json:
    """Return the rotary tables that the layers are given, and the settings behind them."""
    config = model.config.get_text_config()
    for module in model.modules():
        table = getattr(module, "embed_positions", None)
        if isinstance(table, torch.Tensor):  # GPT-J keeps [positions, sines and cosines]
            fixed = _table(*reversed(table[1].chunk(2)))
            return _by_layer([(fixed, fixed)] * config.num_hidden_layers) | _GPTJ_ROTARY
    # transformers 4 may give the whole model as its decoder.
    modules = model.get_decoder().named_modules()
    rotary = next((module for name, module in modules if name.endswith("rotary_emb")), None)
    if rotary is None or getattr(config, "alibi", False):
        return _by_layer([])
    short: list[Any]
    long: list[Any]
    short, long = (
        [_cos_and_sin(inputs) for inputs in attention_inputs(model, [0, 1, last])]
        for last in (2, positions - 1)
    )
    facts: Json = {}
    if short and all(short + long):
        pairs = zip(short, long, strict=True)
        facts = _by_layer([tuple(_table_at_position_1(*end) for end in pair) for pair in pairs])
    if not isinstance(kind := getattr(rotary, "rope_type", None), str):
        return facts
    stated = vars(config) | (getattr(config, "rope_parameters", None) or {})
    is_interleaved = short and short[0] and not torch.equal(*short[0][1].chunk(2, -1))
    facts |= {
        "rotary_style": "rope_gptj" if is_interleaved else "rope_gpt_neox",
        "rotary_base": stated.get("rope_theta"),
    }
    if kind == "longrope":
        length = stated.get("original_max_position_embeddings")
        return facts | {"rotary_style": "long_rope", "longrope_length": length}
    return facts | {"rotary_scaling": None if kind == "default" else kind}


def _cos_and_sin(inputs: Json) -> Any:
    """Return the rotary table among an attention's inputs, or None if it has an unknown form."""
    table = inputs.get("position_embeddings")
    if isinstance(table, torch.Tensor) and table.is_complex():  # one number for each channel pair
        return table.real.repeat_interleave(2, -1), table.imag.repeat_interleave(2, -1)
    if isinstance(table, tuple) and [type(part) for part in table] == [torch.Tensor] * 2:
        return table
    return None


def _by_layer(tables: list[Any]) -> Json:
    distinct = [table for index, table in enumerate(tables) if table not in tables[:index]]
    return {"rotary_tables": distinct, "rotary_table_of_layer": list(map(distinct.index, tables))}


def _table_at_position_1(cos: torch.Tensor, sin: torch.Tensor) -> RotaryTable:
    """Return the table. transformers repeats each value, in the second half or right after it."""
    cos, sin = (part.reshape(-1, part.shape[-1])[1] for part in (cos, sin))
    pairs = slice(len(sin) // 2) if torch.equal(*sin.chunk(2)) else slice(None, None, 2)
    return _table(cos[pairs], sin[pairs])


def _table(cos: torch.Tensor, sin: torch.Tensor) -> RotaryTable:
    """Return the table from its values at position 1, where the angle equals the frequency."""
    cos, sin = cos.double(), sin.double()
    return RotaryTable(frequencies=sin.atan2(cos).tolist(), magnitude=float(sin.hypot(cos).mean()))


def _norm_epsilons(decoder: nn.Module) -> list[tuple[str, float]]:
    found = (
        (name, getattr(module, "eps", None) or getattr(module, "variance_epsilon", None))
        for name, module in decoder.named_modules()
    )
    return [(name, value) for name, value in found if isinstance(value, float)]


def _caps(config: Any, attention: nn.Module | None) -> dict[str, float]:
    caps = {
        "attention": getattr(attention, "attn_logit_softcapping", None),
        "logits": getattr(config, "final_logit_softcapping", None),
        "qkv": getattr(attention, "clip_qkv", None),
    }
    return {name: value for name, value in caps.items() if value}


def _has_experts(layers: Any) -> bool:
    """Return whether every layer is a mixture of experts."""
    return all(type(mlp_of(layer)).__name__.endswith(("MoeBlock", "MoE")) for layer in layers)


def _has_bias(module: nn.Module | None) -> bool:
    """Return whether the first matrix of this attention or MLP has a bias."""
    names = [name for name, _ in module.named_parameters()] if module else []
    return len(names) > 1 and names[1].endswith("bias")
