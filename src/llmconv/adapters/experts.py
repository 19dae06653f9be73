"""Apply adapters to a mixture of experts, with one term for each expert's matrix.

An adapter trained on transformers 4 has a LoRA pair for each such matrix. One trained on 5 has a
single pair for a stack, the 3D tensor that holds all experts. Its A is [experts * rank, in], with
each expert's rows together. Its B is [out, rank * experts], with the experts' columns interleaved.
Unsloth calls that layout rank_major. Until September 2026, Unsloth kept each expert's columns
together, which it calls grouped_by_expert.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from llmconv.adapters.edits import ModuleEdit, misfit, trained_on
from llmconv.adapters.keys import ModuleKeys
from llmconv.adapters.terms import Edit, Stored, Term, whole_factor
from llmconv.adapters.vetting import check_alpha_order
from llmconv.errors import InputError
from llmconv.hf.experts import STACKS, usual_name
from llmconv.hf.names import unwrapped
from llmconv.weights.dtypes import Array
from llmconv.weights.source import Part, TensorInfo

_STACK_MODULE = re.compile(r"(.*\.(?:experts|(input|output)_linear))((?:\.base_layer)*)")


@dataclass(frozen=True)
class _Rows(Term):
    stack: Term
    part: Part

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.stack.info.dtype, self.part.shape)

    def block(self, rows: range) -> Array:
        return self.stack.block(self.part.rows[rows.start : rows.stop])


@dataclass(frozen=True)
class _Stack(Term):
    matrices: tuple[Term, ...]
    shape: tuple[int, ...]

    @property
    def info(self) -> TensorInfo:
        return TensorInfo("F32", self.shape)

    def block(self, rows: range) -> Array:
        import numpy as np

        height = self.matrices[0].info.rows
        starts = range(rows.start - rows.start % height, rows.stop, height)
        within = [range(height)[max(rows.start - at, 0) : rows.stop - at] for at in starts]
        pairs = zip(self.matrices[starts[0] // height :], within, strict=False)
        return np.concatenate([matrix.block(own) for matrix, own in pairs])


@dataclass(frozen=True)
class _ShareOfLowRank(Edit):
    """inner + scale * (one expert's B @ A)[first_row:]. Old PEFT stored the product transposed."""

    up: Stored
    down: Stored
    scale: float
    expert: int
    experts: int
    first_row: int
    transposed: bool
    is_grouped: bool

    def block(self, rows: range) -> Array:
        rank = self.down.info.rows // self.experts
        together = slice(self.expert * rank, (self.expert + 1) * rank)
        columns = together if self.is_grouped else slice(self.expert, None, self.experts)
        down, up = (
            whole_factor(self.down, "right")[together],
            whole_factor(self.up, "left")[:, columns],
        )
        left, right = (down.T, up.T.copy()) if self.transposed else (up, down)
        own = slice(self.first_row + rows.start, self.first_row + rows.stop)
        delta: Array = left[own].copy() @ right
        delta *= self.scale
        delta += self.inner.block(rows)
        return delta


def unstacked(terms: dict[str, Term], parts: dict[str, Part]) -> dict[str, Term]:
    """Return the terms with each stack split into its experts' matrices."""
    return {
        name: stored if part.shape == stored.info.shape else _Rows(stored, part)
        for name, part in parts.items()
        for stored in [terms[part.tensor]]
    }


def restacked(
    terms: dict[str, Term], parts: dict[str, Part], before: dict[str, Term]
) -> dict[str, Term]:
    """Undo `unstacked`, so that the merged model is stored in the same form as its base."""
    matrices: dict[str, list[Term]] = defaultdict(list)
    for name, part in parts.items():
        matrices[part.tensor].append(terms[name])
    stored = {}
    for name, inside in matrices.items():
        if len(before[name].info.shape) < 3:
            stored[name] = inside[0]
        elif all(isinstance(term, _Rows) for term in inside):
            stored[name] = before[name]
        else:
            stored[name] = _Stack(tuple(inside), before[name].info.shape)
    return stored


def is_on_a_stack(entry: ModuleKeys) -> bool:
    return "up" in entry.keys and bool(_STACK_MODULE.fullmatch(entry.module))


def apply_to_stack(edit: ModuleEdit, terms: dict[str, Term]) -> None:
    """Add each expert's slice of a stack's LoRA pair to that expert's entries in `terms`."""
    edit.check_roles()
    parameter = _targeted_parameter(edit)
    module, _, stack = usual_name(parameter).rpartition(".")
    experts = 0
    while f"{module}.{experts}.down_proj.weight" in terms:
        experts += 1
    if not experts or edit.entry.keys.keys() != {"up", "down"}:
        raise _unclear(edit, trained_on(edit.adapter) + "; or it is not a plain LoRA")
    height, inputs = terms[f"{module}.0.{STACKS[stack][0]}.weight"].info.shape
    outputs, columns = height * len(STACKS[stack]), experts * edit.settings.rank([parameter])
    up, down = edit.tensor("up"), edit.tensor("down")
    # PEFT 0.18 and earlier read a stack as [experts, in, out].
    transposed = _is_from_early_peft(edit) if inputs == outputs else up.info.rows != outputs
    sides = (inputs, outputs) if transposed else (outputs, inputs)
    for tensor, shape in ((up, (sides[0], columns)), (down, (columns, sides[1]))):
        if tensor.info.shape != shape:
            raise misfit(edit.adapter, tensor, shape)
    check_alpha_order(edit.adapter, edit.settings, [parameter])
    scale = edit.settings.scale([parameter])
    # At rank 1 the two layouts are the same.
    is_grouped = columns > experts and _layout_of_b(edit, stack) == "grouped_by_expert"
    for expert in range(experts):
        for index, matrix in enumerate(STACKS[stack]):
            name = f"{module}.{expert}.{matrix}.weight"
            terms[name] = _ShareOfLowRank(
                terms[name],
                up,
                down,
                scale,
                expert,
                experts,
                index * height,
                transposed,
                is_grouped,
            )


def _targeted_parameter(edit: ModuleEdit) -> str:
    """Return the name of the stack that this LoRA pair adapts.

    PEFT wraps a module once for each targeted parameter, and the first wrapper is the innermost.
    """
    match = _STACK_MODULE.fullmatch(edit.entry.module)
    assert match
    module, holds_one_stack, wrappers = match.groups()
    names = [f"{module}.{name}" for name in (["weight"] if holds_one_stack else STACKS)]
    endings = tuple(f".{unwrapped(name)}" for name in edit.settings.target_parameters or ())
    targeted = [name for name in names if f".{name}".endswith(endings)]
    depth = wrappers.count(".")
    if depth >= len(targeted):
        raise _unclear(
            edit,
            "the adapter's target_parameters do not name the stack of experts for this LoRA pair",
        )
    return targeted[-1 - depth]


def _layout_of_b(edit: ModuleEdit, stack: str) -> str:
    adapter = edit.adapter
    stated = adapter.lora_b_layout(stack)
    if stated in ("rank_major", "grouped_by_expert"):
        return stated
    marks = [*adapter.config, str(adapter.config.get("auto_mapping"))]
    if stated is None and not any("unsloth" in mark for mark in marks):
        return "rank_major"
    raise InputError(
        f"{adapter.config_label} does not say how the experts' columns of lora_B are ordered",
        found=f"lora_B_layout is {stated or 'unset'}",
        cause="Unsloth has used two orders of the same shape, and the wrong one mixes up experts",
        fix='add "lora_B_layout": "grouped_by_expert" if it was trained with an Unsloth from '
        'before 17 September 2026, and otherwise "lora_B_layout": "rank_major"',
    )


def _is_from_early_peft(edit: ModuleEdit) -> bool:
    """Return whether PEFT before 0.19 saved the adapter, and so transposed its pair.

    This decides for square matrices, whose shapes do not show the orientation.
    """
    release = edit.adapter.peft_release
    if (0, 19) <= release < (0, 22):
        raise _unclear(
            edit, "the matrices are square, and PEFT 0.19 to 0.21 may have saved them transposed"
        )
    return release < (0, 19)


def _unclear(edit: ModuleEdit, cause: str) -> InputError:
    return InputError(
        f"llmconv cannot merge the change that {edit.adapter.folder.label} makes to "
        f"{edit.entry.module}",
        cause=cause,
        fix="check --model-dir, or merge the adapter with the PEFT release that trained it",
    )
