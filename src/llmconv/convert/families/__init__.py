"""One module per model family, named after its model_type. Each defines `describe`."""

import pkgutil
from dataclasses import replace
from importlib import import_module

from llmconv.convert.spec import HFConfig, ModelSpec
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.hf.config import architecture_of, is_classifier
from llmconv.text import listing

MODEL_TYPES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def describe(config: Json, where: str) -> ModelSpec:
    if is_classifier(config):
        raise InputError(
            f"this is a classifier or reward model ({architecture_of(config)}), "
            "which llmconv cannot convert",
            cause="llmconv converts only causal language models, which have a vocabulary head",
            fix="`llmconv merge` still works on it; serve its output with transformers",
        )
    if config["model_type"] == "gemma3" and isinstance(text := config.get("text_config"), dict):
        return replace(describe(text | {"model_type": "gemma3_text"}, where), is_text_part=True)
    if config["model_type"] not in MODEL_TYPES and config.get("vision_config"):
        raise InputError(
            f"{where} describes a multimodal {config['model_type']} model, "
            "which llmconv cannot convert",
            cause="llmconv converts only text models, without a vision encoder",
            fix="`llmconv merge` still works on it; serve its output, or use NVIDIA's scripts",
        )
    if config["model_type"] not in MODEL_TYPES:
        raise InputError(
            f"{where} describes a {config['model_type']} model, "
            "a family that llmconv cannot convert",
            cause=f"the known families are {listing(MODEL_TYPES)}",
            fix="`llmconv merge` still works on it; convert its output with NVIDIA's script",
        )
    hf = HFConfig(config, where)
    if config.get("is_causal") is False:
        raise hf.unsupported(
            "is_causal = false", "TensorRT-LLM's decoders always mask later tokens"
        )
    if config.get("per_layer_config"):
        raise hf.unsupported(
            "per_layer_config", "TensorRT-LLM uses the same settings for every layer"
        )
    spec: ModelSpec = import_module(f"{__name__}.{config['model_type']}").describe(hf)
    return spec
