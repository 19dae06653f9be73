"""Apply adapters to a mixture of experts, with one term for each expert's matrix.

An adapter trained on transformers 4 has a LoRA pair for each such matrix. One trained on 5 has a
single pair for a stack, the 3D tensor that holds all experts. Its A is [experts * rank, in], with
each expert's rows together. Its B is [out, rank * experts], with the experts' columns interleaved.
Unsloth calls that layout rank_major. Until September 2026, Unsloth kept each expert's columns
together, which it calls grouped_by_expert.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmconv.adapters.edits import ModuleEdit, misfit, trained_on
from llmconv.adapters.keys import ModuleKeys
from llmconv.adapters.settings import Settings
from llmconv.adapters.terms import Edit, Stored, Term, whole_factor
from llmconv.adapters.vetting import check_alpha_order
from llmconv.errors import InputError
from llmconv.hf.experts import STACKS, usual_name
from llmconv.hf.names import unwrapped
from llmconv.weights.dtypes import Array
from llmconv.weights.source import Part, TensorInfo

if TYPE_CHECKING:
    from llmconv.hf.loader import Loader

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
    """inner + scale * (one expert's B @ A)[first_row:]. PEFT may add the product transposed."""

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
        down = self.down.block(range(together.start, together.stop))
        up = whole_factor(self.up, "left")[:, columns]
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
        if inside[0].info.shape == before[name].info.shape:
            stored[name] = inside[0]
        elif all(isinstance(term, _Rows) for term in inside):
            stored[name] = before[name]
        else:
            stored[name] = _Stack(tuple(inside), before[name].info.shape)
    return stored


def is_on_a_stack(entry: ModuleKeys) -> bool:
    return "up" in entry.keys and bool(_STACK_MODULE.fullmatch(entry.module))


def targeted_parameter(entry: ModuleKeys, names: Sequence[str], settings: Settings) -> str | None:
    """Return the one of a module's parameters, `names`, that this LoRA pair adapts, or None.

    PEFT wraps a module once for each targeted parameter, and the first wrapper is the innermost.
    """
    endings = tuple(f".{unwrapped(name)}" for name in settings.target_parameters or ())
    paths = (f"{entry.wrapped_module}.{name}" for name in names)
    targeted = [path for path in paths if f".{path}".endswith(endings)]
    depth = entry.module.count(".base_layer")
    return targeted[-1 - depth] if "up" in entry.keys and depth < len(targeted) else None


@dataclass(frozen=True)
class StackEdit:
    """A LoRA pair, and the terms that it changes."""

    edit: ModuleEdit
    parameter: str  # the stack's name in the model that was trained
    matrices: list[list[str]]  # for each expert, the terms that hold its rows of the stack
    inputs_first: bool | None = False  # as in Loader.has_inputs_first


def on_split_experts(edit: ModuleEdit, terms: dict[str, Term]) -> StackEdit:
    """Return the edit of a stack whose experts have standard names in `terms`."""
    match = _STACK_MODULE.fullmatch(edit.entry.module)
    assert match
    parameter = targeted_parameter(edit.entry, ["weight"] if match[2] else [*STACKS], edit.settings)
    if parameter is None:
        raise _unclear(
            edit,
            "the adapter's target_parameters do not name the stack of experts for this LoRA pair",
        )
    module, _, stack = usual_name(parameter).rpartition(".")
    matrices: list[list[str]] = []
    while True:
        names = [f"{module}.{len(matrices)}.{matrix}.weight" for matrix in STACKS.get(stack, ())]
        if not names or not all(name in terms for name in names):
            break
        matrices.append(names)
    if not matrices:
        raise _unclear(edit, trained_on(edit.adapter))
    return StackEdit(edit, parameter, matrices)


def on_whole_stack(edit: ModuleEdit, parameter: str, name: str, loader: "Loader") -> StackEdit:
    """Return the edit of a stack that is one term, `name`."""
    return StackEdit(edit, parameter, [[name]], loader.has_inputs_first(name.rpartition(".")[0]))


def apply_to_stacks(stacks: Sequence[StackEdit], terms: dict[str, Term]) -> None:
    """Add each expert's slice of these LoRA pairs to that expert's rows in `terms`."""
    experts = [_experts_of(stack, terms) for stack in stacks]
    # Releases of PEFT disagree on which axis of a stack is the input. An oblong stack shows that by
    # its shape, and the adapter's square stacks follow it.
    shown = [_is_shown_transposed(s.edit, own[0]) for s, own in zip(stacks, experts, strict=True)]
    usual = set(shown) - {None}
    for stack, own, transposed in zip(stacks, experts, shown, strict=True):
        if transposed is None:
            transposed = next(iter(usual)) if len(usual) == 1 else _is_stated_transposed(stack)
        changed = _with_pair(stack, own, bool(transposed))
        names = [name for of_expert in stack.matrices for name in of_expert]
        if len(shape := terms[names[0]].info.shape) == 3:
            changed = [_Stack(tuple(changed), shape)]
        terms.update(zip(names, changed, strict=True))


def _experts_of(stack: StackEdit, terms: dict[str, Term]) -> list[list[Term]]:
    stack.edit.check_roles()
    if stack.edit.entry.keys.keys() != {"up", "down"}:
        raise _unclear(stack.edit, "it is not a plain LoRA")
    first = terms[name := stack.matrices[0][0]]
    if len(first.info.shape) < 3:
        return [[terms[name] for name in names] for names in stack.matrices]
    height, shape = first.info.shape[1], first.info.shape[1:]
    tops = range(0, first.info.rows, height)
    return [[_Rows(first, Part(name, range(top, top + height), shape))] for top in tops]


def _sides(expert: list[Term]) -> tuple[int, int]:
    return sum(term.info.rows for term in expert), expert[0].info.columns


def _is_shown_transposed(edit: ModuleEdit, expert: list[Term]) -> bool | None:
    rows, columns = _sides(expert)
    return None if rows == columns else edit.tensor("up").info.rows != rows


def _is_stated_transposed(stack: StackEdit) -> bool:
    """Return whether the release of PEFT that saved the adapter adds B @ A transposed."""
    release = stack.edit.adapter.peft_release
    if release < (0, 19):
        return True
    if release < (0, 22):
        cause = "PEFT 0.19 to 0.21 may have saved them transposed"
    elif stack.inputs_first is None:
        cause = "only transformers 5 says in which order PEFT took their axes"
    else:
        return stack.inputs_first
    raise _unclear(stack.edit, f"the matrices are square, and {cause}")


def _with_pair(stack: StackEdit, experts: list[list[Term]], transposed: bool) -> list[Term]:
    edit, spellings, count = stack.edit, [stack.parameter], len(experts)
    up, down, ranks = edit.tensor("up"), edit.tensor("down"), count * edit.settings.rank(spellings)
    outputs, inputs = _sides(experts[0])[:: -1 if transposed else 1]
    for tensor, shape in ((up, (outputs, ranks)), (down, (ranks, inputs))):
        if tensor.info.shape != shape:
            raise misfit(edit.adapter, tensor, shape)
    check_alpha_order(edit.adapter, edit.settings, spellings)
    # At rank 1 the two layouts are the same.
    name = usual_name(stack.parameter).rpartition(".")[2]
    is_grouped = ranks > count and _layout_of_b(edit, name) == "grouped_by_expert"
    scale = edit.settings.scale(spellings)
    return [
        _ShareOfLowRank(
            term, up, down, scale, expert, count, index * term.info.rows, transposed, is_grouped
        )
        for expert, matrices in enumerate(experts)
        for index, term in enumerate(matrices)
    ]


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


def _unclear(edit: ModuleEdit, cause: str) -> InputError:
    return InputError(
        f"llmconv cannot merge the change that {edit.adapter.folder.label} makes to "
        f"{edit.entry.module}",
        cause=cause,
        fix="check --model-dir, or merge it with the PEFT and transformers that trained it",
    )
