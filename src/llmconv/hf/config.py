"""A model's config.json, in a spelling that transformers 4.57 and 5 read alike."""

from llmconv.errors import InputError
from llmconv.files.documents import MAX_LAYERS, Json
from llmconv.hf.naming import NAMINGS
from llmconv.hf.rope import with_both_spellings

_LAYER_KEYS = ("num_hidden_layers", "n_layer", "num_layers")
_LEGACY_FALCON_TYPES = ("RefinedWeb", "RefinedWebModel")
_LEGACY_FALCON_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
    "n_embed": "hidden_size",
}


def portable_config(stored: Json, where: str) -> Json:
    for key in _LAYER_KEYS:
        if isinstance(count := stored.get(key), int) and count > MAX_LAYERS:
            raise InputError(
                f"{where} has more layers than the limit of {MAX_LAYERS}",
                found=f"{key} is {count}",
                fix="correct it, or fetch it again",
            )
    config = stored | {"model_type": _model_type(stored, where)}
    if config["model_type"] in ("falcon", *_LEGACY_FALCON_TYPES):
        config = _native_falcon(config, where)
    if naming := NAMINGS.get(config["model_type"]):
        config.pop("auto_map", None)  # transformers has these models itself
        if not config.get("architectures"):
            config["architectures"] = [naming.architecture]
    return with_both_spellings(config, where)


def _model_type(config: Json, where: str) -> str:
    if isinstance(stated := config.get("model_type"), str):
        return stated
    for model_type, naming in NAMINGS.items():
        if config.get("architectures") == [naming.architecture]:
            return model_type
    raise InputError(
        f"{where} does not say which kind of model it describes",
        found="no model_type",
        fix="restore the config.json that came with the model",
    )


def _native_falcon(config: Json, where: str) -> Json:
    """Falcon first shipped with remote code, whose keys FalconConfig silently ignores."""
    native = {_LEGACY_FALCON_KEYS.get(key, key): value for key, value in config.items()}
    if config["model_type"] in _LEGACY_FALCON_TYPES:
        if config.get("apply_residual_connection_post_layernorm"):
            raise InputError(
                f"{where} sets apply_residual_connection_post_layernorm",
                cause="neither transformers' Falcon nor TensorRT-LLM's has such a block",
                fix="run this model with the remote code that it came with",
            )
        native = {"multi_query": False, "parallel_attn": False} | native
        native["new_decoder_architecture"] = config["model_type"] == "RefinedWeb"
    elif "n_head_kv" in config:
        native.setdefault("new_decoder_architecture", True)
    if native.get("architectures") == ["RWForCausalLM"]:
        native["architectures"] = ["FalconForCausalLM"]
    return native | {"model_type": "falcon"}
