"""Give each expert's matrix one name, however it is stored. `validate` must not use this.

The names are Qwen's: mlp.gate for the router, and mlp.experts.3.gate_proj, up_proj and down_proj.
"""

import re
from collections.abc import Mapping

from llmconv.errors import InputError
from llmconv.weights.source import Part, TensorInfo

_RENAMED = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.router(\.layer)?\.", ".mlp.gate."),
    (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
    (r"(?<=\d)\.w1\.", ".gate_proj."),
    (r"(?<=\d)\.w3\.", ".up_proj."),
    (r"(?<=\d)\.w2\.", ".down_proj."),
)
# A stack is one tensor of all experts, [experts, rows, columns]. Each expert's rows hold these
# matrices, in this order.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def usual_name(name: str) -> str:
    if ".mlp." in name or ".block_sparse_moe." in name or ".experts." in name:
        for old, new in _RENAMED:
            name = re.sub(old, new, name)
    return name


def by_expert(tensors: Mapping[str, TensorInfo]) -> dict[str, Part]:
    """Return every tensor under its standard name, with stacks split into experts' matrices."""
    parts: dict[str, Part] = {}
    for stored, info in tensors.items():
        for name, part in _parts_of(stored, info).items():
            if parts.setdefault(name, part) is not part:
                raise InputError(
                    f"the model holds {name} twice",
                    found=f"in {parts[name].tensor} and in {stored}",
                    fix="save the model again with save_pretrained(), into an empty folder",
                )
    return parts


def _parts_of(stored: str, info: TensorInfo) -> dict[str, Part]:
    name = usual_name(stored)
    module, _, stack = name.rpartition(".")
    matrices = STACKS.get(stack, ()) if module.endswith(".experts") else ()
    if not matrices or len(info.shape) != 3 or info.shape[1] % len(matrices):
        return {name: Part(stored, range(info.rows), info.shape)}
    height = info.shape[1] // len(matrices)
    names = [f"{module}.{n}.{matrix}.weight" for n in range(info.shape[0]) for matrix in matrices]
    return {
        name: Part(stored, range(index * height, (index + 1) * height), (height, info.columns))
        for index, name in enumerate(names)
    }
