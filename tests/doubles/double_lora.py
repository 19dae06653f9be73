"""The runner double's adapters, loaded apart from llmconv's own reading of them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from llmconv.weights.source import TensorInfo, TensorSource
from llmconv.weights.torch_io import read_tensor

TARGETS = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
MATRICES = {
    "o_proj": "attention.dense",
    "gate_proj": "mlp.fc",
    "up_proj": "mlp.gate",
    "down_proj": "mlp.proj",
}


class Adapted(TensorSource):
    def __init__(self, inner, folder, built, rank, config):
        self.inner, self.tensors, self.values = inner, dict(inner.tensors), {}
        settings = json.loads((Path(folder) / "adapter_config.json").read_text())
        factors, ranks = (
            load_file(Path(folder) / "adapter_model.safetensors"),
            config.mapping.tp_size,
        )
        for key in (key for key in factors if ".layers." in key and ".lora_A." in key):
            layer, module = key.split(".")[4], key.split(".")[6]
            down, up = factors[key], factors[key.replace("lora_A", "lora_B")]
            assert len(down) <= built["max_lora_rank"]
            if TARGETS[module] in built["lora_target_modules"]:
                term = up @ down * settings["lora_alpha"] / len(down)
                term = term.chunk(ranks, dim=int(module in ("o_proj", "down_proj")))[rank]
                name = f"transformer.layers.{layer}.{MATRICES.get(module, 'attention.qkv')}.weight"
                whole = self.values.setdefault(name, read_tensor(inner, name).float())
                first = {"k_proj": len(whole) - 2 * len(term), "v_proj": len(whole) - len(term)}
                whole[first.get(module, 0) :][: len(term)] += term
                self.tensors[name] = TensorInfo("F32", tuple(whole.shape))

    def read(self, name, rows):
        if name not in self.values:
            return self.inner.read(name, rows)
        return torch.clone(self.values[name][rows.start : rows.stop]).numpy()
