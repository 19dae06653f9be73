"""Write an adapter as the two arrays that Triton's TensorRT-LLM backend takes in a request."""

from pathlib import Path

import numpy as np

from llmconv.convert.lora.plan import LoraPlan
from llmconv.weights.dtypes import FLOAT_CODES
from llmconv.weights.floats import narrow, widen

_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "up_proj")
_IDS = {name: number for number, name in enumerate(_MODULES, 1)}


def write_triton_files(folder: Path, plan: LoraPlan, dtype: str) -> None:
    """Write the weights and their config. Each module is one row: all of A, and then B.

    The runtime takes only the engine's `dtype`. A .npy file cannot hold bfloat16, so those values
    are stored as float32, from which the client's cast is exact.
    """
    code, stored = FLOAT_CODES[dtype], "<f2" if dtype == "float16" else "<f4"
    widest = plan.rank * max(module.inputs + module.outputs for module in plan.modules)
    header = {"descr": stored, "fortran_order": False, "shape": (1, len(plan.modules), widest)}
    with (folder / "model.lora_weights.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for module in plan.modules:
            flat = np.concatenate([module.down(plan.rank).ravel(), module.up(plan.rank).ravel()])
            rounded = widen(narrow(flat, code, module.key("B")), code).astype(stored)
            file.write(np.pad(rounded, (0, widest - len(flat))).tobytes())
    rows = [(_IDS[m.name.rpartition(".")[2]], m.layer, plan.rank) for m in plan.modules]
    np.save(folder / "model.lora_config.npy", np.array([rows], np.int32))
