"""Ask transformers which stored rows make up each parameter of a model.

from_pretrained renames a file's tensors, and transformers 5 also stacks, splits, permutes and
transposes some. Its converters are run here on probes. A probe has one column, in which each row
holds its own number, so the result shows where every row goes.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from llmconv.hf.live.experts import matrices_in
from llmconv.hf.live.loading import IS_TRANSFORMERS_4
from llmconv.hf.live.structure import live_namer, stored_shapes
from llmconv.hf.names import unwrapped
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo

_Shape = tuple[int, ...]
# A probe's row n holds n + _MARK. Arithmetic on the values would change that fraction.
_MARK = 0.3125


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a parameter's values are stored."""

    sources: tuple[str, ...]
    shape: _Shape  # that the sources give the parameter
    # For each row, its number among the rows of all the sources. None for one source as it is.
    rows: Array | None = None
    transposed: bool = False  # `rows` are those of the parameter with its last two axes swapped


def find_origins(
    model: Any, tensors: Mapping[str, TensorInfo], any_experts: bool = False
) -> dict[str, Origin]:
    """Return the origin of each parameter and saved buffer for which `tensors` hold values.

    `any_experts` also takes experts in a form that this transformers would not load.
    """
    shapes, live_name = stored_shapes(model), live_namer(model)
    origins, converted = ({}, set()) if IS_TRANSFORMERS_4 else _converted(model, shapes, tensors)
    names = {key: live_name(key) for key in tensors if key not in converted}
    for key, name in names.items():
        if name in shapes:
            origins.setdefault(name, Origin((key,), tensors[key].shape))
    missing = {name: shape for name, shape in shapes.items() if name not in origins}
    if missing and (any_experts or IS_TRANSFORMERS_4):
        origins |= dict(_from_other_form(missing, names, tensors))
    return origins


def _converted(
    model: Any, shapes: Mapping[str, _Shape], tensors: Mapping[str, TensorInfo]
) -> tuple[dict[str, Origin], set[str]]:
    """Follow transformers 5's loader. Return the origins, and the keys that it takes."""
    from transformers import core_model_loading as core
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, core.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, core.WeightConverter)]
    origins, groups, taken = {}, dict[str, list[tuple[str, str]]](), set()
    for key in sorted(tensors, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(
            unwrapped(key), renamings, converters, model.base_model_prefix, shapes
        )
        if name in shapes and pattern is None:
            origins[name] = Origin((key,), tensors[key].shape)
        elif name in shapes:
            groups.setdefault(name, []).append((pattern, key))
        taken |= {key} if name in shapes else set()

    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    alike: dict[object, Origin] = {}  # every layer's stack is put together in the same way
    for name, members in groups.items():
        inputs = tuple((pattern, tensors[key]) for pattern, key in members)
        if known := alike.get((inputs, shapes[name])):
            found = {name: known}
        else:
            found = _probe(by_pattern[members[0][0]], name, inputs, model.config, shapes)
        if found.keys() == {name}:
            alike[inputs, shapes[name]] = found[name]
        sources = tuple(key for _, key in members)
        origins |= {target: replace(each, sources=sources) for target, each in found.items()}
    return origins, taken


def _probe(
    converter: Any,
    name: str,
    inputs: Sequence[tuple[str, TensorInfo]],
    config: Any,
    shapes: Mapping[str, _Shape],
) -> dict[str, Origin]:
    """Run one converter on probes of its inputs. Return nothing if it does more than move rows."""

    def parameter(name: str) -> torch.Tensor:
        return torch.empty(_one_column(shapes[name]), dtype=torch.float64, device="meta")

    converter = copy.deepcopy(converter)
    starts = accumulate((info.rows for _, info in inputs), initial=0)
    for (pattern, info), start in zip(inputs, starts, strict=False):
        numbers = torch.arange(start, start + info.rows, dtype=torch.float64)
        converter.add_tensor(
            name, pattern, pattern, (numbers + _MARK).view(_one_column(info.shape))
        )
    try:
        outputs = converter.convert(name, SimpleNamespace(get_parameter=parameter), config)
    except Exception:  # as when an expert is missing; the caller reports the parameter as absent
        return {}
    width_of_row = np.concatenate([np.full(info.rows, info.columns) for _, info in inputs])
    found = {}
    for target, output in outputs.items():
        numbers = (output[0] if isinstance(output, list) else output) - _MARK
        shape, rows = tuple(numbers.shape), numbers.flatten().numpy()
        if (rows % 1).any() or not 0 <= rows.min() <= rows.max() < len(width_of_row):
            continue
        if len(widths := np.unique(width_of_row[rows.astype(int)]).tolist()) > 1:
            continue
        transposed = len(shape) > 1 and shape[-1] > 1
        if transposed and shape[-2] == 1:
            shape = (*shape[:-2], *widths, shape[-1])
        elif transposed:
            continue
        elif len(shape) > 1:
            shape = (*shape[:-1], *widths)
        found[target] = Origin((), shape, rows.astype(np.int32), transposed)
    return found


def _one_column(shape: _Shape) -> _Shape:
    return (*shape[:-1], 1) if len(shape) > 1 else shape


def _from_other_form(
    missing: Mapping[str, _Shape], names: Mapping[str, str], tensors: Mapping[str, TensorInfo]
) -> Iterator[tuple[str, Origin]]:
    """Find single experts in a file's stacks, or a stack's experts in a file's single matrices."""
    stored = {
        matrix: part
        for key, name in names.items()
        for matrix, part in matrices_in(name, tensors[key].shape, key).items()
    }
    for name, shape in missing.items():
        wanted = matrices_in(name, shape)
        parts = [stored[m] for m in wanted if m in stored and stored[m].shape == wanted[m].shape]
        if len(parts) == len(wanted):
            sources = tuple(dict.fromkeys(part.tensor for part in parts))
            heights = (tensors[source].rows for source in sources)
            starts = dict(zip(sources, accumulate(heights, initial=0), strict=False))
            rows = np.concatenate([starts[part.tensor] + np.array(part.rows) for part in parts])
            yield name, Origin(sources, shape, rows)
