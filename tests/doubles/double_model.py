"""Loads an "engine" into transformers, which does the double's arithmetic.

Like a kernel, each module computes in float32 and stores its result in the engine's dtype. A model
wholly in 16 bits would repeat, bit for bit, the run from which llmconv takes its tolerance.

The double knows the classes that the tests run. Any other class, setting or tensor is an error.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from double_log import setting
from double_weights import kv_heads_per_rank, padded_vocabulary, read_engine
from safetensors.torch import save_file
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

_MODEL_TYPES = {
    "Gemma2ForCausalLM": "gemma2",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",  # windows come from the runtime, and not from the class
    "MixtralForCausalLM": "mixtral",
}
# The keys of config.json: those that transformers takes, and under which name,
_PASSED_ON = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "head_size": "head_dim",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "num_attention_heads": "num_attention_heads",
    "num_hidden_layers": "num_hidden_layers",
    "query_pre_attn_scalar": "query_pre_attn_scalar",
    "rotary_base": "rope_theta",
}
# those of which the double knows only one value,
_FIXED = {
    "attn_bias": False,
    "logits_dtype": "float32",
    "mlp_bias": False,
    "position_embedding_type": "rope_gpt_neox",
    "rotary_scaling": None,
}
# and those that the double reads itself, or that TensorRT-LLM ignores.
_OTHERS = {
    *("architecture", "dtype", "embedding_sharding_dim", "hidden_act", "mapping", "moe"),
    *("num_key_value_heads", "quantization", "use_parallel_embedding", "vocab_size"),
    "llmconv_attention_windows",
}


class Model:
    def __init__(self, folder, config, windows):
        self.module, self._vocabulary = _load(folder, config, windows), config["vocab_size"]
        if setting("runner") == "loses a layer":
            del self.module.model.layers[-1]

    def decode_greedily(self, ids, count):
        """Return the prompt's logits, the logits that chose each new token, and those tokens."""
        cache = transformers.DynamicCache()
        too_far = setting("runner") == "wrong decode position"

        def step(tokens, first_position):
            positions = first_position + torch.arange(len(tokens))[None]
            output = self.module(
                torch.tensor([tokens]), position_ids=positions, past_key_values=cache
            )
            return output.logits[0]

        context, rows, tokens = step(ids, 0), [], []
        while len(tokens) < count:  # the first row repeats the prompt's last
            position = len(ids) + len(tokens) - 1 + too_far
            rows.append(step(tokens[-1:], position)[0] if tokens else context[-1])
            tokens.append(int(rows[-1][: self._vocabulary].argmax()))
        return context, rows, tokens


def _load(folder, config, windows):
    """Return the engine as a transformers model. A short list of windows repeats over layers."""
    tensors, roundings = read_engine(folder, config)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(_as_transformers_config(config)))
        save_file(tensors, Path(scratch, "model.safetensors"), {"format": "pt"})
        model, problems = transformers.AutoModelForCausalLM.from_pretrained(
            scratch,
            dtype=torch.float32,
            attn_implementation="engine",
            output_loading_info=True,
        )
    assert not any(problems.values()), problems

    def stored(values):
        return values.to(getattr(torch, config["dtype"])).float()

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith("norm"):
            module.register_forward_pre_hook(lambda _, inputs: stored(inputs[0]))
            module.register_forward_hook(lambda _, inputs, output: stored(output))
        if name.endswith(".self_attn"):
            module.window = windows[module.layer_idx % len(windows)] if windows else torch.inf
            module.stored, module.cached = stored, roundings.get(name)
            module.has_fp8_prompts = config["quantization"]["quant_algo"] in ("FP8", "NVFP4")
        elif name.endswith(".experts"):
            layer = name.rsplit(".", 2)[0]
            if of_input := roundings.get(f"{layer}.experts.input"):
                _round_in_experts(module, of_input, roundings[f"{layer}.experts.activation"])
        elif name in roundings:
            _round_input(module, roundings[name])
    return model.requires_grad_(False)


def _round_input(module, rounding):
    module.register_forward_pre_hook(lambda _, inputs: (rounding(inputs[0]), *inputs[1:]))


def _round_in_experts(experts, of_input, of_activation):
    """The router sees its input unrounded. transformers 5 has no module for one expert."""
    if isinstance(experts, torch.nn.ModuleList):
        for expert in experts:
            _round_input(expert, of_input)
            _round_input(expert.w2, of_activation)
    else:
        _round_input(experts, of_input)
        apply_gate = experts._apply_gate
        experts._apply_gate = lambda both: of_activation(apply_gate(both))


def _as_transformers_config(config):
    unknown = config.keys() - {*_PASSED_ON, *_FIXED, *_OTHERS}
    assert not unknown, f"the double does not know {unknown}"
    assert _FIXED.items() <= config.items(), f"the double needs {_FIXED}"
    assert config["architecture"] in _MODEL_TYPES, f"the double runs only {list(_MODEL_TYPES)}"
    settings = {theirs: config[ours] for ours, theirs in _PASSED_ON.items() if ours in config}
    activation = config["hidden_act"]
    if moe := config.get("moe"):
        assert (activation, moe["normalization_mode"]) == ("swiglu", 1)
        settings |= {"num_local_experts": moe["num_experts"], "num_experts_per_tok": moe["top_k"]}
        activation = "silu"
    elif "gelu" in activation:
        activation = "gelu_pytorch_tanh"  # TensorRT-LLM has no other form
    return settings | {
        "model_type": _MODEL_TYPES[config["architecture"]],
        "vocab_size": padded_vocabulary(config),
        "num_key_value_heads": kv_heads_per_rank(config) * config["mapping"]["tp_size"],
        "hidden_act": activation,
        "hidden_activation": activation,
        "tie_word_embeddings": False,
    }


def _attention(module, query, key, value, _mask, *, scaling, softcap=None, **_):
    """Eager attention, with the runtime's window and with what an FP8 cache holds."""
    query, key = module.stored(query), module.stored(key)
    new, total = query.shape[2], key.shape[2]
    if module.cached and (new < total or module.has_fp8_prompts):
        key, value = module.cached(key), module.cached(value)
    distance = torch.arange(total - new, total)[:, None] - torch.arange(total)
    is_visible = (distance >= 0) & (distance < module.window)
    mask = torch.where(is_visible, 0, -torch.inf)[None, None]
    return eager_attention_forward(
        module, query, key, value, mask, scaling=scaling, softcap=softcap
    )


transformers.AttentionInterface.register("engine", _attention)
