"""Read a model's config.json, and translate keys that only some transformers releases know."""

from collections.abc import Callable

from pydantic import PositiveFloat, PositiveInt

from llmconv.errors import InputError
from llmconv.files.documents import MAX_LAYERS, Document, Json, parse_as
from llmconv.files.folders import Folder
from llmconv.files.kinds import require_kind

UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
_LAYER_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_LEGACY_FALCON_TYPES = ("RefinedWeb", "RefinedWebModel")
LEGACY_FALCON_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
    "n_embed": "hidden_size",
}


class RopeKeys(Document):
    """A config's RoPE settings. transformers 5 uses rope_parameters, and 4 the other keys."""

    rope_parameters: Json | None = None
    rope_scaling: Json | None = None
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None


def read_config(folder: Folder, model_type_of: Callable[[object], str | None]) -> Json:
    """Read and check config.json. `model_type_of` infers a missing model_type from the class."""
    require_kind(folder, "model")
    stored, where = folder.json("config.json"), folder.describe("config.json")
    for key in _LAYER_KEYS:
        if (count := stored.get(key)) and _exceeds(count, MAX_LAYERS):
            raise InputError(
                f"{where} has more layers than the limit of {MAX_LAYERS}",
                found=f"{key} is {count}",
                fix="correct it, or fetch it again",
            )
    if stored.get("configuration_files"):
        raise InputError(
            f"{where} sets configuration_files",
            cause="that key makes transformers choose another config file, according to its own "
            "version",
            fix="copy the config that you want over config.json, without that key",
        )
    model_type = stored.get("model_type")
    if not isinstance(model_type, str):
        model_type = model_type_of(stored.get("architectures"))
    if model_type is None:
        raise InputError(
            f"{where} does not say which kind of model it describes",
            found="no model_type",
            fix="restore the config.json that came with the model",
        )
    return with_native_keys(stored | {"model_type": model_type}, where)


def _exceeds(value: object, limit: int) -> bool:
    """Return whether a count is above the limit. It may be a float or text, such as 1e9 or "32"."""
    try:
        return float(str(value)) > limit
    except ValueError:
        return False


def with_native_keys(config: Json, where: str) -> Json:
    """Return the config with the keys of Falcon's early remote code renamed to transformers'."""
    is_falcon = config["model_type"] in ("falcon", *_LEGACY_FALCON_TYPES)
    return _native_falcon(config, where) if is_falcon else config


def architecture_of(config: Json) -> str:
    """Return the name of the model's class, or "" if the config has none."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def is_classifier(config: Json) -> bool:
    return architecture_of(config).endswith(("Classification", "QuestionAnswering", "RewardModel"))


def with_both_rope_spellings(config: Json, where: str) -> Json:
    """Add transformers 4's keys to a config from 5. Without them, 4 silently uses its defaults."""
    keys, model_type = parse_as(RopeKeys, config, where), config["model_type"]
    if model_type == "gemma3" and isinstance(text := config.get("text_config"), dict):
        text = with_both_rope_spellings(text | {"model_type": "gemma3_text"}, where)
        return config | {"text_config": text}
    if not (stated := keys.rope_parameters):
        return config
    if any(isinstance(value, dict) for value in stated.values()):
        return _with_rope_by_layer_type(config, stated)
    # A rope_scaling that was added by hand replaces the scaling, but not rope_theta.
    scaling = {k: v for k, v in (keys.rope_scaling or stated).items() if v is not None}
    inner = parse_as(RopeKeys, stated | scaling, where)
    old = inner.model_dump(include=set(UNSCALED_ROPE_KEYS) & stated.keys(), exclude_none=True)
    if model_type == "gpt_neox":
        names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        old |= {names[key]: value for key, value in old.items()}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind == "default":
        return config | old | {"rope_scaling": None}
    spelled_apart = ("type", "rope_type", *UNSCALED_ROPE_KEYS)
    scaling = {"rope_type": kind} | {k: v for k, v in scaling.items() if k not in spelled_apart}
    original = "original_max_position_embeddings"
    if config.get(original) and kind in ("llama3", "yarn", "longrope"):
        scaling[original] = config[original]
    if model_type == "phi3":  # 4.57 accepts only the type, short_factor and long_factor
        old[original] = config.get(original) or 4096
        scaling = {k: v for k, v in scaling.items() if k not in ("rope_type", original)}
        scaling["type"] = "longrope" if kind in ("su", "yarn") else kind
    elif kind == "longrope" and original in scaling:
        old[original] = scaling[original]
    return config | old | {"rope_scaling": scaling}


def _with_rope_by_layer_type(config: Json, stated: Json) -> Json:
    full, sliding = stated.get("full_attention"), stated.get("sliding_attention")
    if not (config["model_type"] == "gemma3_text" and full and sliding):
        return config
    scaling = {key: value for key, value in full.items() if key not in UNSCALED_ROPE_KEYS}
    # TensorRT-LLM's PyTorch backend refuses the new key, and transformers 5 reads the old ones too.
    if sliding.get("rope_type", "default") == "default":  # they cannot scale the local layers
        config = {key: value for key, value in config.items() if key != "rope_parameters"}
    return config | {
        "rope_theta": full.get("rope_theta"),
        "rope_local_base_freq": sliding.get("rope_theta"),
        "rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling,
    }


def _native_falcon(config: Json, where: str) -> Json:
    """Translate the keys of Falcon's early remote code, which FalconConfig silently ignores."""
    native = {LEGACY_FALCON_KEYS.get(key, key): value for key, value in config.items()}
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
