"""Writes random bfloat16 models with real models' shapes: `models.py FAMILY LAYERS FOLDER`."""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

RANK = 16
SHARD_BYTES = 4e9
SETTINGS = {
    "falcon": {},  # Falcon-7B is the default
    "llama": {"intermediate_size": 14336, "num_key_value_heads": 8},  # Mistral-7B's shapes
    "mixtral": {},  # Mixtral-8x7B, with its experts stacked as transformers 5 holds them
}


def write(family: str, layers: int, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, **SETTINGS[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    config.save_pretrained(folder / "base")

    torch.manual_seed(0)
    # Drawing billions of normals takes minutes, so every tensor is a window into one pool.
    pool = torch.empty(max(shape.numel() for shape in shapes.values()) + len(shapes))
    pool = pool.normal_(std=0.02).bfloat16()
    shards: dict[str, dict[str, torch.Tensor]] = {}
    filled = 0
    for start, (name, shape) in enumerate(shapes.items()):
        tensor = pool[start : start + shape.numel()].view(shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        filled += tensor.nbytes
        shard = shards.setdefault(f"model-{int(filled // SHARD_BYTES)}.safetensors", {})
        shard[name] = tensor + 1 if is_gain else tensor
    for file, shard in shards.items():
        save_file(
            {name: t.clone() for name, t in shard.items()}, folder / "base" / file, {"format": "pt"}
        )
    index = {"metadata": {}, "weight_map": {name: file for file in shards for name in shards[file]}}
    (folder / "base/model.safetensors.index.json").write_text(json.dumps(index))

    factors, targets = {}, set()
    for name, shape in shapes.items():
        if (
            len(shape) == 2
            and ".gate." not in name
            and any(part.isdigit() for part in name.split("."))
        ):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = 0.02 * torch.randn(RANK, shape[1])
            factors[f"{module}.lora_B.weight"] = 0.02 * torch.randn(shape[0], RANK)
            targets.add(module.rpartition(".")[2])
    (folder / "adapter").mkdir()
    save_file(factors, folder / "adapter/adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 32, "target_modules": sorted(targets)}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
