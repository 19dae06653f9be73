"""Applies an adapter at run time as TensorRT-LLM's loader does, with its silent omissions."""

import json
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

_TARGETS = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
_GATED_MLP = {"mlp_h_to_4h", "mlp_gate"}


def read_adapter(folder, built):
    """Return A and the scaled B of each module that an engine with this lora_config applies."""
    settings = json.loads(Path(folder, "adapter_config.json").read_text())
    stored = load_file(Path(folder, "adapter_model.safetensors"))
    applied = set(built["lora_target_modules"])
    if not applied >= _GATED_MLP:  # the MLP applies both, or neither
        applied -= _GATED_MLP
    factors = {}
    for key, down in stored.items():
        if found := re.search(r"\.(layers\.\d+\.\w+\.(\w+))\.lora_A\.", key):
            assert len(down) <= built["max_lora_rank"]
            # Each matrix has its own rank, but alpha_pattern is ignored.
            scale = settings["lora_alpha"] / len(down) ** (0.5 if settings.get("use_rslora") else 1)
            if _TARGETS[found[2]] in applied:
                factors[f"model.{found[1]}"] = down, stored[key.replace("lora_A", "lora_B")] * scale
    return factors


@contextmanager
def adapted(model, factors):
    """The model's matrices are the ranks' shards joined, so the factors need no cutting."""
    with ExitStack() as hooks:
        for name, pair in factors.items():
            add = partial(_add_term, *(factor.float() for factor in pair))
            hooks.enter_context(model.get_submodule(name).register_forward_hook(add))
        yield


def _add_term(down, up, _module, inputs, output):
    return output + inputs[0] @ down.T @ up.T
