"""Facts."""

import re

from llmconv.files.documents import Json
from llmconv.hf.live.loading import load_config, unusable
from llmconv.hf.model import Model
from llmconv.hf.naming import NAMINGS
from llmconv.hf.rope import read_rope
from llmconv.hf.windows import layer_windows
from llmconv.validate.golden.facts import Facts
from llmconv.weights.source import FLOAT_NAMES, main_dtype

_ROTARY = ("falcon", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3")
_BIASES = {"QKV": re.compile(r"q_proj|query_key_value|c_attn"), "MLP": re.compile(r"\.mlp\.|\.fc1")}
_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps")


def facts_of(model: Model, config: Json) -> Facts:
    where, model_type = model.config_label, model.model_type
    loaded = load_config(config, where).get_text_config()
    try:
        layers = loaded.num_hidden_layers
        facts: Json = {
            "model_type": model_type,
            "dtype": FLOAT_NAMES[main_dtype(model.weights.tensors)],
            "vocab_size": loaded.vocab_size,
            "hidden_size": loaded.hidden_size,
            "layers": layers,
            "heads": getattr(loaded, "num_attention_heads", 1),
            "positions": getattr(loaded, "max_position_embeddings", 2048),
            "parameters": model.parameters,
            "windows": layer_windows(config, layers, where),
            "norm_epsilon": next(
                (getattr(loaded, k) for k in _EPSILONS if hasattr(loaded, k)), None
            ),
        }
    except AttributeError as error:
        raise unusable(where, error) from error
    names = [name for name in model.weights.tensors if name.endswith(".bias")]
    facts["biases"] = [part for part, pattern in _BIASES.items() if any(map(pattern.search, names))]
    if model_type not in NAMINGS:
        facts["windows"] = [getattr(loaded, "sliding_window", None)] * layers
    if model_type == "gptj":
        facts |= {"rotary_style": "rope_gptj", "rotary_base": 10000}
    elif model_type in _ROTARY and not config.get("alibi"):
        rope = read_rope(config, where)
        facts |= {"rotary_style": "rope_gpt_neox", "rotary_base": rope.base}
        if rope.kind == "longrope":
            length = rope.scaling.get("original_max_position_embeddings")
            facts |= {"rotary_style": "long_rope", "longrope_length": length}
        elif rope.kind != "default":
            facts["rotary_scaling"] = rope.kind
    return Facts.model_validate(facts)
