"""Models with real shapes and no data. transformers says which tensors each has."""

import json
import math

import torch
import transformers

_LLAMA_70B = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64}
REAL_MODELS = {
    "gemma-2-9b": (
        "gemma2",
        {
            "hidden_size": 3584,
            "intermediate_size": 14336,
            "num_hidden_layers": 42,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
        },
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        {
            "num_hidden_layers": 48,
            "head_dim": 128,
            "norm_topk_prob": True,
            "max_position_embeddings": 40960,
        },
    ),
    "falcon-7b": ("falcon", {}),
    "falcon-40b": (
        "falcon",
        {"hidden_size": 8192, "num_hidden_layers": 60, "num_attention_heads": 128}
        | {"num_kv_heads": 8, "new_decoder_architecture": True},
    ),
    "llama-3-70b": (
        "llama",
        _LLAMA_70B
        | {"num_key_value_heads": 8, "intermediate_size": 28672, "vocab_size": 128256}
        | {"max_position_embeddings": 8192, "rope_theta": 500000.0},
    ),
    "phi-3-mini": ("phi3", {"sliding_window": 2047}),
    "gpt-j-6b": ("gptj", {}),
    "gpt-neo-1.3b": ("gpt_neo", {}),
    "smollm2-135m": (
        "llama",
        {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9}
        | {"num_key_value_heads": 3, "intermediate_size": 1536, "vocab_size": 49152}
        | {"max_position_embeddings": 8192, "tie_word_embeddings": True},
    ),
}


def write_sparse(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def sparse_model(folder, family, settings):
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    config.save_pretrained(folder)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    write_sparse(folder / "model.safetensors", shapes)
    return shapes


def sparse_adapter(folder, shapes, rank=16):
    factors = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and (".h." in name or ".layers." in name):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = (rank, shape[1])
            factors[f"{module}.lora_B.weight"] = (shape[0], rank)
    folder.mkdir()
    write_sparse(folder / "adapter_model.safetensors", factors)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
