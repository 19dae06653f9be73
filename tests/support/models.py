"""Tiny random models and adapters, made by transformers and PEFT."""

import json
from contextlib import contextmanager

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

_LLAMA_LIKE = {"intermediate_size": 96, "num_key_value_heads": 2}
_GEMMA2 = _LLAMA_LIKE | {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 24}
_GRANITE = _LLAMA_LIKE | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6}
_GRANITE |= {"attention_multiplier": 0.125, "logits_scaling": 2.0}
_QWEN_MOE = _LLAMA_LIKE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
MIXTURES = {
    "granitemoe": _GRANITE | {"num_local_experts": 4, "intermediate_size": 48},
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 4, "intermediate_size": 48},
    "qwen2_moe": _QWEN_MOE | {"shared_expert_intermediate_size": 72},
    "qwen3_moe": _QWEN_MOE | {"head_dim": 32, "norm_topk_prob": True},
}
FAMILIES = MIXTURES | {
    "bloom": {},
    "cohere": _LLAMA_LIKE | {"use_qk_norm": True, "logit_scale": 0.75},
    "falcon": {},
    "gemma": _LLAMA_LIKE | {"head_dim": 32},
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 9.0},
    "gemma3_text": _GEMMA2 | {"sliding_window_pattern": 2},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gpt_neox": {"intermediate_size": 256},
    "gptj": {"rotary_dim": 8},
    "granite": _GRANITE,
    "llama": _LLAMA_LIKE,
    "ministral": _LLAMA_LIKE | {"sliding_window": 8, "head_dim": 16},
    "mistral": _LLAMA_LIKE | {"sliding_window": 8},
    "mpt": {"max_seq_len": 160},
    "opt": {"ffn_dim": 96},
    "phi": {"intermediate_size": 96},
    "phi3": _LLAMA_LIKE,
    "qwen2": _LLAMA_LIKE,
    "qwen3": _LLAMA_LIKE | {"head_dim": 32},
    "starcoder2": _LLAMA_LIKE | {"sliding_window": 8},
}
_SHARED = {
    "vocab_size": 131,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 160,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
IDS = torch.randint(3, 64, (2, 24), generator=torch.Generator().manual_seed(0))


def make_model(folder, family="llama", dtype=torch.bfloat16, seed=0, std=0.2, **settings):
    """Default initialisation hides bugs, so every weight, norm and bias is large and random."""
    values = _SHARED | FAMILIES.get(family, {}) | settings
    names = transformers.CONFIG_MAPPING[family].attribute_map
    values = {names.get(key, key): value for key, value in values.items()}
    config = transformers.AutoConfig.for_model(family, **values)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), std)
    model.to(dtype).save_pretrained(folder)
    return folder


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    attention = "sdpa" if config.get("alibi") else "eager"
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention
    ).eval()


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits


def make_adapter(folder, base, config=None, vocab_size=None, strength=0.1, seed=1):
    """Saves an adapter as if trained, and returns the live PEFT model."""
    model = load(base)
    torch.manual_seed(seed)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    live = peft.get_peft_model(model, config or lora()).eval()
    with torch.no_grad():
        for parameter in live.parameters():
            if parameter.requires_grad:
                parameter += strength * torch.randn_like(parameter)
    live.save_pretrained(folder)
    return live


def make_faint_adapter(folder, base, ratio, config=None, seed=1):
    """Saves a LoRA that changes each matrix by `ratio` of its norm. Returns the float32 merge."""
    model = load(base)
    torch.manual_seed(seed)
    live = peft.get_peft_model(model, config or lora(r=8, target_modules="all-linear")).eval()
    with torch.no_grad():
        for module in live.modules():
            if hasattr(module, "get_delta_weight"):
                weight = module.get_param() if hasattr(module, "get_param") else module.weight
                up = module.lora_B["default"].weight.normal_()
                up *= ratio * weight.norm() / module.get_delta_weight("default").norm()
    live.save_pretrained(folder)
    return live.merge_and_unload()


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)


def make_tokenizer(folder, added=(), **settings):
    """A word-level tokenizer of 131 ids, with markup and control characters among its words."""
    import tokenizers

    words = [
        "<unk>",
        "<s>",
        "</s>",
        "the",
        "a",
        "<script>alert(1)</script>",
        "a|b",
        "\x1b[31m",
        "]]>",
    ]
    words += [f"w{index}" for index in range(131 - len(words))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special | settings)
    if added:
        tokenizer.add_special_tokens({"additional_special_tokens": list(added)})
    tokenizer.save_pretrained(folder)
    return tokenizer


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, *removed, **changes):
    values = {key: value for key, value in read_json(path).items() if key not in removed}
    path.write_text(json.dumps(values | changes))


@contextmanager
def edited_tensors(path):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    path.unlink()
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})


def contents(folder):
    """Every file but the manifest, which has a time and paths in it."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    kept = (path for path in files if path.name != "llmconv.json")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}
