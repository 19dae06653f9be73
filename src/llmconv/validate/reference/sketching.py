"""Sketches every tensor of the reference, and notes the role that the model gives it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmconv.errors import InputError
from llmconv.events import task
from llmconv.files.documents import Json
from llmconv.hf.live.experts import matrices_in, matrices_of, transposed_stacks
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.structure import mixer_of, name_of, transposed_weights
from llmconv.hf.live.weights import Weights
from llmconv.validate.golden.sketch import Sketcher, direction, finite_bound
from llmconv.validate.golden.weights import Kind, ReferenceTensor, Sketch, WeightEntry
from llmconv.validate.reference.changes import ChangedRows, RoundingErrors
from llmconv.validate.reference.known_differences import AsInCheckpoint, adds_one, fold_factor
from llmconv.validate.reference.variants import Reference
from llmconv.validate.reference.weights import StoredWeights, rounded
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.source import TensorInfo
from llmconv.weights.torch_io import row_blocks

_OF_AN_EXPERT = re.compile(r"\.experts\.\d+\.")


def sketch_reference(
    reference: Reference, ran: StreamedModel, dtypes: Sequence[str]
) -> tuple[list[ReferenceTensor], tuple[str, ...]]:
    """Return every tensor's sketch, and the dtypes in which nearest rounding would lose a change.

    `ran` is a model without PEFT's wrappers that has already run. Tensors come in its order of use.
    """
    transposed, tensors = transposed_weights(ran.module), []
    stacks = transposed_stacks(ran.module)
    errors = [RoundingErrors(dtype) for dtype in dtypes]
    roles = list(_roles(ran))
    with task("reference: sketching the weights", len(roles)) as advance:
        for role in roles:
            parameter = role["name"]
            matrices = matrices_in(parameter, ran.shapes[parameter], transposed=parameter in stacks)
            for name, part in matrices.items():
                matrix = _Matrix(parameter, part.shape, parameter in transposed, part.rows.start)
                tensors.append(_plain(reference, matrix, role | {"name": name}, errors))
            if role["is_text"] and (factor := fold_factor(reference.facts, matrix.name)):
                role |= {"factor": factor, "merges": tensors[-1].entry.merges}
                tensors.append(_folded(reference, matrix, role, dtypes))
            advance(1)
    return tensors, tuple(each.dtype for each in errors if each.are_lossy)


def sample_each_adapter(
    reference: Reference, tensors: Sequence[ReferenceTensor]
) -> list[list[ReferenceTensor]]:
    """For each of several adapters, return samples of its own change.

    A strong adapter would otherwise hide that a faint one beside it is missing.
    """
    if len(reference.adapters) < 2:
        return []
    transposed = transposed_weights(reference.skeleton)
    matrices = {
        name: _Matrix(part.tensor, part.shape, part.tensor in transposed, part.rows.start)
        for name, part in matrices_of(reference.skeleton).items()
    }
    sampled: list[list[ReferenceTensor]] = [[] for _ in reference.adapters]
    for tensor in tensors:
        if tensor.entry.origin != "computed":
            continue
        matrix = matrices[tensor.entry.name]
        changes = [ChangedRows(matrix.shape, matrix.transposed) for _ in sampled]
        for blocks in zip(*map(matrix.blocks, reference.stages), strict=True):
            for changed, (before, after) in zip(changes, pairwise(blocks), strict=True):
                changed.add(blocks[-1] - (after - before), blocks[-1])
        for own, changed in zip(sampled, changes, strict=True):
            if changed and (summary := changed.summary(()))[2]:
                rows, samples, _ = summary
                counts = {"sampled": len(rows), "sampled_in": tuple(samples), "has_change": True}
                entry = tensor.entry.model_copy(update=counts)
                own.append(ReferenceTensor(entry, tensor.sketches, *summary))
    return sampled


class _Matrix:
    """Reads a parameter as [rows, width], with a linear layer's outputs as the rows."""

    def __init__(
        self, name: str, shape: tuple[int, ...], transposed: bool, first_row: int = 0
    ) -> None:
        self.name, self._stored_shape, self.transposed = name, shape, transposed
        self._first = first_row  # of an expert's matrix in its stack
        info = TensorInfo("F32", shape)
        self.shape = (info.columns, info.rows) if transposed else (info.rows, info.columns)

    def blocks(self, weights: Weights) -> Iterator[Tensor]:
        if self.transposed:
            return iter([weights.load(self.name, self._stored_shape).T])
        return (self._read(weights, rows) for rows in row_blocks(self._stored_shape))

    def _read(self, weights: Weights, rows: range) -> Tensor:
        block = weights.read(self.name, range(self._first + rows.start, self._first + rows.stop))
        return block if self._stored_shape else finite_bound(block)

    def sketch(self, weights: Weights, heads: int) -> Sketch:
        sketcher = Sketcher(self.shape, heads)
        for block in self.blocks(weights):
            sketcher.add(block)
        return sketcher.sketch()


def _plain(
    reference: Reference, matrix: _Matrix, role: Json, errors: Sequence[RoundingErrors]
) -> ReferenceTensor:
    merged, heads, name = reference.merged, reference.facts.heads, matrix.name
    stored_in = FLOAT_NAMES.get(reference.stored.info(name).dtype)
    dtypes = [each.dtype for each in errors]
    may_be_quantized = role["kind"] == "linear" or bool(_OF_AN_EXPERT.search(role["name"]))
    sketchers = {"float32": Sketcher(matrix.shape, heads, may_be_quantized and matrix.shape[1] > 1)}
    sketchers |= {
        d: Sketcher(matrix.shape, heads) for d in dtypes if reference.adapters or d != stored_in
    }
    changed, first = ChangedRows(matrix.shape, matrix.transposed), None
    bare = matrix.blocks(reference.bare) if reference.adapters else None
    for block in matrix.blocks(merged):
        for dtype, sketcher in sketchers.items():
            sketcher.add(rounded(block, dtype))
        first = block if first is None else first
        if bare:
            changed.add(next(bare), block)
    sketches = {dtype: sketcher.sketch() for dtype, sketcher in sketchers.items()}
    exact = sketches["float32"].rows
    if not np.isfinite(exact).all():
        raise InputError(
            f"{reference.base.folder.label} holds NaN or infinite values, so it cannot be a "
            "reference",
            found=f"in {name}",
            fix="fetch the model again, or use an earlier checkpoint",
        )
    sketches = {d: s for d, s in sketches.items() if d == "float32" or (s.rows != exact).any()}
    role = role | {"in_float32": name in reference.stored.in_float32}
    for each in errors:
        if each.dtype in sketches and first is not None and not role["in_float32"]:
            each.add(changed.after if changed else first)
    if not changed or isinstance(merged, StoredWeights):
        return ReferenceTensor(_entry(role, matrix, sketches), sketches, np.zeros(0, np.int64), {})
    rows, samples, change = changed.summary(dtypes)
    merges = merged.merges(name)
    role |= {"origin": "computed" if merges else "stored", "merges": merges}
    role |= {"sampled": len(rows), "sampled_in": tuple(samples), "has_change": bool(change)}
    return ReferenceTensor(_entry(role, matrix, sketches), sketches, rows, samples, change)


def _folded(
    reference: Reference, matrix: _Matrix, role: Json, dtypes: Sequence[str]
) -> ReferenceTensor:
    facts, sketches = reference.facts, {}
    if facts.fold == "projections":
        matrix = _Matrix(matrix.name, (matrix.shape[0], facts.hidden_size), False)
    for dtype in ("float32", *dtypes):
        weights = AsInCheckpoint(reference.merged, facts, reference.config, dtype)
        sketches[dtype] = matrix.sketch(weights, facts.heads)
        if adds_one(facts, matrix.name):
            sketches[dtype] = replace(
                sketches[dtype], rows=sketches[dtype].rows + direction(1).numpy()
            )
    entry = _entry(role | {"origin": "folded"}, matrix, sketches)
    return ReferenceTensor(entry, sketches, np.zeros(0, np.int64), {})


def _entry(role: Json, matrix: _Matrix, sketches: dict[str, Sketch]) -> WeightEntry:
    rounded_in = tuple(dtype for dtype in sketches if dtype != "float32")
    role = role | {"has_lengths": sketches["float32"].lengths is not None}
    return WeightEntry(**role, rows=matrix.shape[0], width=matrix.shape[1], rounded_in=rounded_in)


def _roles(ran: StreamedModel) -> Iterator[Json]:
    """Yield each parameter's role, in order of use. Those that no token reached come last."""
    model = ran.module
    layer_of = {module: n for n, layer in enumerate(ran.layers) for module in layer.modules()}
    attentions = filter(None, map(mixer_of, ran.layers))
    in_attention = {module for attention in attentions for module in attention.modules()}
    is_multimodal = model.config.get_text_config() is not model.config
    of_text = set((model.get_decoder() if is_multimodal else model).modules())
    first_norms: dict[int, nn.Module] = {}
    past_the_layers, head = False, name_of(model.get_output_embeddings(), model)
    for name in ran.order_of_use | dict.fromkeys(ran.shapes):
        module = model.get_submodule(path := name.rpartition(".")[0])
        kind, layer = "head" if path == head else _kind(module, model), layer_of.get(module)
        past_the_layers |= layer is not None
        part = "head" if past_the_layers else "embedding"
        if layer is not None:
            is_first_norm = kind == "norm" and first_norms.setdefault(layer, module) is module
            part = "attention" if is_first_norm or module in in_attention else "mlp"
        is_text = module in of_text or path == head
        first_row = getattr(module, "offset", 0) if kind == "positions" else 0
        if 0 not in ran.shapes[name]:
            place = {"layer": layer, "part": part, "first_row": first_row, "is_text": is_text}
            yield {"name": name, "kind": kind if is_text else "other", **place}


def _kind(module: nn.Module, model: Any) -> Kind:
    if isinstance(module, nn.Embedding):
        return "tokens" if module is model.get_input_embeddings() else "positions"
    if isinstance(module, nn.Linear | Conv1D):
        return "linear"
    return "norm" if "Norm" in type(module).__name__ else "other"
