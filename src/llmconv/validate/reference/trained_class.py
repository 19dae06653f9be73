"""Finds the class in which an adapter was trained, if the model is a multimodal wrapper.

AutoModelForCausalLM takes the text model out of a wrapper such as Qwen3.5 or Llama 4. An adapter
that was trained there has the text model's names, in its keys and in its patterns.
"""

from typing import Any

import torch
import transformers

from llmconv.hf.adapter import Adapter
from llmconv.hf.live.structure import live_namer, name_of, stranger_counter


def class_trained_in(model: Any, adapter: Adapter) -> Any:
    """Return the model, or a causal model made of its modules, whichever has the adapter's keys."""

    def strangers(candidate: Any) -> int:
        live_name, unknown_parts = live_namer(candidate), stranger_counter(candidate)
        return sum(unknown_parts(live_name(key)) for key in adapter.weights.tensors)

    text_model = _text_model(model)
    return model if text_model is None else min((model, text_model), key=strangers)


def _text_model(wrapper: Any) -> Any:
    """Return a causal model that shares the wrapper's decoder and head, or None."""
    config, classes = wrapper.config.get_text_config(), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config is wrapper.config or type(config) not in classes:
        return None
    with torch.device("meta"):
        model = classes[type(config)](config)
    head = name_of(model.get_output_embeddings(), model)
    for name, child in model.named_children():
        alike = (
            module for module in wrapper.get_decoder().modules() if type(module) is type(child)
        )
        own = wrapper.get_output_embeddings() if name == head else next(alike, None)
        if own is None:
            return None
        setattr(model, name, own)
    return model
