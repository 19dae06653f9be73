"""Compare a config.json that lies beside an adapter with the base model's.

Axolotl and other trainers save the config that they trained with there. If its RoPE, attention
window or architecture differs, the adapter was trained in a different model from the base.
"""

import re

from llmconv.convert.families import describe
from llmconv.convert.spec import ModelSpec
from llmconv.errors import InputError
from llmconv.events import Silent, listening, warn
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.hf.config import with_both_rope_spellings, with_native_keys
from llmconv.hf.model import own_class
from llmconv.hf.stored import StoredModel

# Keys to ignore: settings for loading, training or sampling, and what the adapter's tensors decide.
_NO_EFFECT = re.compile(
    r"_.*|.*(version|dropout|pdrop|layerdrop|dtype|_token_ids?|label|labels|label2id|loss.*)|"
    r"(unsloth|output_|summary_|quantization|return_dict|tokenizer_|task_specific).*|"
    r"architectures|auto_map|use_cache|initializer_range|gradient_checkpointing|problem_type|"
    r"pretraining_tp|attn_implementation|vocab_size|tie_word_embeddings|transformers_weights|"
    r"(max|min)_length|do_sample|temperature|top_[kp]|model_name"
)
# A model may read such a key even if its config class does not list it.
_SHAPES_THE_MODEL = re.compile(r"rope|rotary|window|alibi|softcap|scal|layer_types|bias|act|clip")
_LENGTHS = ("max_position_embeddings", "n_positions")
_ROPES_THAT_READ_THE_LENGTH = ("dynamic", "yarn", "longrope", "su")


def check_trained_config(base: StoredModel, adapter: Folder) -> None:
    if "config.json" not in adapter.names:
        return
    where, saved = adapter.describe("config.json"), adapter.json("config.json")
    if "model_type" not in saved and "architectures" not in saved:
        # Not transformers' file: perhaps a trainer's arguments, or a few overrides.
        saved = base.config | {k: v for k, v in saved.items() if k in base.config or "rope" in k}
    text = base.config.get("text_config")
    if isinstance(text, dict) and saved.get("model_type") == text.get("model_type", ""):
        saved = base.config | {"text_config": saved}  # a wrapper, trained as its text model
    with listening(Silent()):
        saved = with_native_keys({"model_type": base.config["model_type"]} | saved, where)
        ours, theirs = _comparable(base.config, base.config_label), _comparable(saved, where)
    differing = [key for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)]
    # A different maximum length changes no output, unless the RoPE scaling depends on it.
    if not any(str(v) in _ROPES_THAT_READ_THE_LENGTH for k, v in ours.items() if "rope_type" in k):
        for key in [key for key in differing if key.endswith(_LENGTHS)]:
            if key in ours and key in theirs and "original" not in key:
                warn(f"{where} sets {key} to {theirs[key]}; the base's {ours[key]} is kept")
                differing.remove(key)
                saved = saved | {key: ours[key]}
    specs = [_spec(config) for config in (base.config, saved)]
    if None not in specs and not own_class(base.config):
        # In a known family, the defaults fill in the keys that one config leaves out.
        if specs[0] == specs[1]:
            return
        conflicts = [key for key in differing if (key in ours and key in theirs) or "rope" in key]
        conflicts = conflicts or differing
    else:
        conflicts = [k for k in differing if (k in ours and k in theirs) or k.endswith("rope_type")]
        if differing and not conflicts:
            conflicts = _differing_from_defaults(base, saved, differing)
    if conflicts:
        raise _conflict(base, where, saved, [_difference(key, ours, theirs) for key in conflicts])


def _differing_from_defaults(base: StoredModel, saved: Json, keys: list[str]) -> list[str]:
    """Of the keys that only one config sets, return those that differ from the default."""
    from llmconv.hf.live.loading import load_config, quietly

    try:
        with quietly():
            loaded = [load_config(config, base.config_label) for config in (base.config, saved)]
            plain = load_config({"model_type": base.config["model_type"]}, base.config_label)
    except InputError:  # the defaults are in remote code, so judge by nulls and key names
        nulls = [key for key, value in (*base.config.items(), *saved.items()) if value is None]
        return [key for key in keys if key in nulls or _SHAPES_THE_MODEL.search(key)]
    ours, theirs = (_comparable(config.to_dict(), base.config_label) for config in loaded)
    return [
        key
        for key in keys
        if ours.get(key) != theirs.get(key)
        and (_is_a_setting(plain, key) or _SHAPES_THE_MODEL.search(key))
    ]


def _is_a_setting(config: object, key: str) -> bool:
    """Return whether the config class knows this key, which may be nested, as in text_config."""
    part, _, rest = key.partition(".")
    inner = getattr(config, part, None)
    if rest and hasattr(inner, "to_dict"):
        return _is_a_setting(inner, rest)
    return hasattr(config, part)


def _comparable(config: Json, where: str, prefix: str = "") -> Json:
    """Return the settings that could change the output, flattened, with RoPE keys normalised."""
    config = with_both_rope_spellings({"model_type": None} | config, where)
    if "rope_scaling" in config:  # rope_parameters, if there are any, were translated
        config = config | {"rope_parameters": None}
    if isinstance(scaling := config.get("rope_scaling"), dict):
        kind = scaling.get("rope_type") or scaling.get("type")
        scaling = {key: value for key, value in scaling.items() if key != "type"}
        plain = kind in ("default", "mrope")  # transformers saves mrope as default
        config = config | {"rope_scaling": scaling | {"rope_type": None if plain else kind}}
    flat: Json = {}
    for key, value in config.items():
        if isinstance(value, dict) and not _NO_EFFECT.fullmatch(key):
            flat |= _comparable(value, where, f"{prefix}{key}.")
        elif (
            value is not None
            and not _NO_EFFECT.fullmatch(key)
            and not (prefix and key == "model_type")
        ):
            flat[prefix + key] = "mistral" if value == "ministral" else value
    return flat


def _spec(config: Json) -> object:
    """Return a comparable description of the model, or None if llmconv cannot convert it."""
    try:
        spec: ModelSpec = describe(config | {"architectures": None, "vocab_size": 1}, "")
    except InputError:
        return None
    windows = list(spec.windows) if any(spec.windows) else []
    return spec.architecture, spec.sizes, spec.config, spec.first, spec.layer, spec.last, windows


def _difference(key: str, ours: Json, theirs: Json) -> str:
    return (
        f"{key} is {theirs.get(key, 'unset')!s:.60}, but the base's is "
        f"{ours.get(key, 'unset')!s:.60}"
    )


def _conflict(base: StoredModel, where: str, saved: Json, found: list[str]) -> InputError:
    edits = ["without its quantization_config"] if "quantization_config" in saved else []
    if saved.get("vocab_size") != base.config.get("vocab_size"):
        edits.append("with the base's vocab_size")
    return InputError(
        f"{where} describes another model than {base.config_label}",
        found="\n".join(found[:6]),
        cause="trainers such as Axolotl save the config that they trained with beside the adapter",
        fix=f"to get the model as it was trained, copy {base.folder.label}, put {where} into the "
        f"copy{''.join(f', {edit}' for edit in edits)}, and pass the copy as --model-dir; "
        f"to keep the base's settings, move {where} away",
    )
