"""Give each expert's matrix one name, in a loaded model of transformers 4 or 5.

Version 4 mostly has a module for each matrix. Version 5 has stacks (3D tensors of all experts) in
each layer. This module is independent of hf/experts.py, so that validation cannot share a mistake
with conversion. The tests compare it with from_pretrained.
"""

import re
from typing import Any

from llmconv.hf.live.structure import stored_shapes
from llmconv.weights.source import Part, TensorInfo

_IN_AN_MLP = re.compile(r"(.+)\.(?:mlp|block_sparse_moe)\.(.+)")
_AMONG_EXPERTS = re.compile(r"(.+)\.(experts\..+)")
_OF_ONE_EXPERT = re.compile(r"(experts\.\d+)\.w([123])\.weight")
_NUMBERED = {"1": "gate", "2": "down", "3": "up"}
_ROUTERS = ("router.weight", "router.layer.weight")
_STACKS = {
    **dict.fromkeys(("experts.gate_up_proj", "input_linear.weight"), ("gate", "up")),
    **dict.fromkeys(("experts.down_proj", "output_linear.weight"), ("down",)),
    "experts.gate_proj": ("gate",),
    "experts.up_proj": ("up",),
}


def matrices_of(model: Any) -> dict[str, Part]:
    """Return every tensor of a model, with its stacks split into experts' matrices.

    Each Part holds rows of a parameter. An expert's matrix has a name such as
    model.layers.0.mlp.experts.3.up_proj.weight, in every version of transformers.
    """
    transposed = transposed_stacks(model)
    return {
        name: part
        for parameter, shape in stored_shapes(model).items()
        for name, part in matrices_in(parameter, shape, transposed=parameter in transposed).items()
    }


def transposed_stacks(model: Any) -> set[str]:
    """Return the names of the stacks that are [experts, in, out], as in gpt-oss and Llama 4."""
    found = set()
    for path, module in model.named_modules():
        own = {name: p.shape for name, p in module.named_parameters(recurse=False) if p.ndim == 3}
        first, second = own.get("gate_up_proj"), own.get("down_proj")
        by_shapes = bool(first and second and first[2] == 2 * second[1])
        if by_shapes or getattr(module, "is_transposed", False):
            found |= {f"{path}.{name}" for name in own}
    return found


def matrices_in(
    name: str, shape: tuple[int, ...], tensor: str = "", transposed: bool = False
) -> dict[str, Part]:
    """Return the matrices in a tensor. A stack has many, and any other tensor is returned whole.

    In a `transposed` stack, gate and up are columns, so they stay together as gate_up_proj.
    """
    info, tensor = TensorInfo("F32", shape), tensor or name
    whole = Part(tensor, range(info.rows), shape)
    if match := _IN_AN_MLP.fullmatch(name):
        mixture, rest = f"{match[1]}.mlp", match[2]
    elif match := _AMONG_EXPERTS.fullmatch(name):
        mixture, rest = match.groups()
    else:
        return {name: whole}
    if numbered := _OF_ONE_EXPERT.fullmatch(rest):
        rest = f"{numbered[1]}.{_NUMBERED[numbered[2]]}_proj.weight"
    roles = _STACKS.get(rest, ())
    if roles and transposed:
        roles = ("_".join(roles),)
    if not roles or len(shape) != 3 or shape[1] % len(roles):
        return {f"{mixture}.{'gate.weight' if rest in _ROUTERS else rest}": whole}
    parts, height = {}, shape[1] // len(roles)
    for start in range(0, info.rows, height):
        expert, role = start // shape[1], roles[start // height % len(roles)]
        part = Part(tensor, range(start, start + height), (height, shape[2]))
        parts[f"{mixture}.experts.{expert}.{role}_proj.weight"] = part
    return parts
