"""Write an adapter as the two arrays that Triton's TensorRT-LLM backend takes in a request."""

from pathlib import Path

import numpy as np

from llmconv.convert.lora.plan import LoraPlan
from llmconv.weights.floats import narrow

_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "up_proj")
_IDS = {name: number for number, name in enumerate(_MODULES, 1)}


def write_triton_files(folder: Path, plan: LoraPlan) -> None:
    """Write the weights and their config. Each module is one float16 row: all of A, then B."""
    widest = plan.rank * max(module.inputs + module.outputs for module in plan.modules)
    header = {"descr": "<f2", "fortran_order": False, "shape": (1, len(plan.modules), widest)}
    with (folder / "model.lora_weights.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for module in plan.modules:
            flat = np.concatenate([module.down(plan.rank).ravel(), module.up(plan.rank).ravel()])
            rounded = narrow(flat, "F16", module.key("B"))
            file.write(np.pad(rounded, (0, widest - len(flat))).tobytes())
    rows = [(_IDS[m.name.rpartition(".")[2]], m.layer, plan.rank) for m in plan.modules]
    np.save(folder / "model.lora_config.npy", np.array([rows], np.int32))
