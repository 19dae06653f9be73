"""Quantizes with llm-compressor's GPTQ: `llm_compressor.py MODEL SCHEME SAMPLES FOLDER`."""

import json
import sys
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

name, scheme, samples, folder = sys.argv[1:]
if scheme == "int4":  # with a clipping search and more damping, which halve the defaults' KL
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "observer": "mse"}
    group = {"targets": ["Linear"], "weights": weights | {"strategy": "group", "group_size": 64}}
    settings = {"config_groups": {"group_0": group}, "dampening_frac": 0.1}
else:
    settings = {"targets": "Linear", "scheme": "NVFP4"}
ids = list(map(json.loads, Path(samples).read_text().splitlines()))
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
oneshot(
    model=model,
    recipe=[GPTQModifier(**settings, ignore=["lm_head"])],
    dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(i) for i in ids]}),
    num_calibration_samples=len(ids),
    max_seq_length=len(ids[0]),
    shuffle_calibration_samples=False,
)
model.save_pretrained(folder, save_compressed=True)
