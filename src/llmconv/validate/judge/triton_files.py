"""Checks that an export's two files for Triton hold the same adapter as its safetensors file."""

import numpy as np

from llmconv.trtllm.lora import MODULES, LoadedAdapter
from llmconv.validate.judge.findings import Findings

_WEIGHTS, _CONFIG = "model.lora_weights.npy", "model.lora_config.npy"
# The runtime's numbers for the modules, from 1 on.
_NUMBERED = ("attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_4h_to_h", "mlp_gate")
# For each dtype of an engine: the file's type, and the relative error of rounding to the dtype.
_STORAGE = {
    "float16": ("float16", 2**-10),
    "bfloat16": ("float32", 2**-8),
    "float32": ("float32", 2**-22),
}
_SMALLEST = 2**-24  # of float16


def check_triton_files(adapter: LoadedAdapter, fix: str, findings: Findings) -> None:
    if adapter.folder.names.isdisjoint((_WEIGHTS, _CONFIG)):
        return
    try:
        problem = _first_problem(adapter)
    except (OSError, ValueError, TypeError, EOFError):
        problem = "one of them is missing or damaged"
    cause = f"Triton would get another adapter from {_WEIGHTS} and {_CONFIG}: {problem}."
    findings.count("wrong_triton_files", [cause] if problem else [], fix)


def _first_problem(adapter: LoadedAdapter) -> str | None:
    root = adapter.folder.path("adapter_config.json").parent
    (weights,), (config,) = (np.load(root / name, mmap_mode="r") for name in (_WEIGHTS, _CONFIG))
    stored_as, rounding = _STORAGE[adapter.dtype]
    if (weights.dtype.name, config.dtype.name) != (stored_as, "int32"):
        return f"for a {adapter.dtype} engine, they must be in {stored_as} and int32"
    pairs = {
        (_NUMBERED.index(MODULES[module][0]) + 1, layer, pair.rank): pair
        for (layer, module), pair in adapter.factors.items()
    }
    rows = [tuple(row) for row in config.tolist()]
    if sorted(rows) != sorted(pairs):
        return "they list other layers, modules or ranks"
    for row, stored in zip(rows, weights, strict=True):
        pair, read = pairs[row], adapter.weights.read_float32
        flat = np.concatenate([read(pair.down).ravel(), read(pair.up).ravel() * pair.scale])
        if not np.allclose(stored[: len(flat)], flat, rounding, _SMALLEST):
            return f"the factors of {_NUMBERED[row[0] - 1]} in layer {row[1]} differ"
    return None
