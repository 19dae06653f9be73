"""NVIDIA's Model Optimizer, from import to export: `modelopt_quantize.py MODEL SCHEME FOLDER`.

It runs in a venv of its own. FOLDER has the token ids. It gets the checkpoint, the fake-quantized
model's logits, and the CPU time without that of computing them.
"""

import copy
import json
import sys
import time
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_tensorrt_llm_checkpoint

name, scheme, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
calibration, scoring = (
    torch.tensor([json.loads(line) for line in (folder / file).read_text().splitlines()])
    for file in ("calibration.jsonl", "scoring.jsonl")
)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
config = copy.deepcopy(mtq.FP8_DEFAULT_CFG if scheme == "fp8" else mtq.INT4_AWQ_CFG)
if scheme == "int4":
    config["quant_cfg"]["*weight_quantizer"]["block_sizes"][-1] = 64
with torch.no_grad():
    mtq.quantize(model, config, lambda model: model(calibration))
    seconds = time.process_time()
    torch.save(model(scoring).logits, folder / "logits.pt")  # exporting changes the model
    seconds -= time.process_time()
    export_tensorrt_llm_checkpoint(model, "llama", torch.bfloat16, folder / f"modelopt-{scheme}", 1)
(folder / "seconds").write_text(str(seconds + time.process_time()))
