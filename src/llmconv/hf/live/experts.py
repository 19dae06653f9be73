"""Find each expert's matrix in a weights file, or in a loaded model of transformers 4 or 5.

Version 4 has a module for each matrix. Version 5 has two stacks (3D tensors of all experts) in each
layer. A file may have either form. This module is independent of hf/experts.py, so that validation
cannot share a mistake with conversion. The tests compare it with from_pretrained.
"""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from llmconv.weights.source import Part, TensorInfo

_IN_A_MIXTURE = re.compile(r"(.+)\.(?:mlp|block_sparse_moe)\.(.+)")
_OF_ONE_EXPERT = re.compile(r"(experts\.\d+)\.w([123])\.weight")
_NUMBERED = {"1": "gate", "2": "down", "3": "up"}
_ROUTERS = ("router.weight", "router.layer.weight")
_STACKS = {
    **dict.fromkeys(("experts.gate_up_proj", "input_linear.weight"), ("gate", "up")),
    **dict.fromkeys(("experts.down_proj", "output_linear.weight"), ("down",)),
}


def matrices_in(name: str, shape: tuple[int, ...], tensor: str = "") -> dict[str, Part]:
    """Return the matrices in a tensor, named the same way in every version and storage form.

    A stack of experts has many. Any other tensor is returned whole.
    """
    info, tensor = TensorInfo("F32", shape), tensor or name
    whole = Part(tensor, range(info.rows), shape)
    if not (match := _IN_A_MIXTURE.fullmatch(name)):
        return {name: whole}
    mlp, rest = f"{match[1]}.mlp", match[2]
    if numbered := _OF_ONE_EXPERT.fullmatch(rest):
        rest = f"{numbered[1]}.{_NUMBERED[numbered[2]]}_proj.weight"
    roles = _STACKS.get(rest)
    if roles is None or len(shape) != 3 or shape[1] % len(roles):
        return {f"{mlp}.{'gate.weight' if rest in _ROUTERS else rest}": whole}
    parts, height = {}, shape[1] // len(roles)
    for start in range(0, info.rows, height):
        expert, role = start // shape[1], roles[start // height % len(roles)]
        rows = range(start, start + height)
        parts[f"{mlp}.experts.{expert}.{role}_proj.weight"] = Part(tensor, rows, (height, shape[2]))
    return parts


def takes_one_expert_at_a_time(module: Any) -> bool:
    """Return whether the module only indexes its stacks, as in `self.down_proj[expert]`."""
    is_eager = getattr(getattr(module, "config", None), "_experts_implementation", "") == "eager"
    return is_eager or type(module).__name__.endswith("ParallelExperts")


class LazyStack:
    """Stands in for a stack while its module runs, and loads the expert that is asked for."""

    def __init__(self, load: Callable[[int], Tensor]) -> None:
        self._load = load

    def __getitem__(self, expert: int | Tensor) -> Tensor:
        return self._load(int(expert))
