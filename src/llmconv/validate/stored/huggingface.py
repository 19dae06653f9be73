"""A quantized Hugging Face folder, as its loaders read it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from llmconv.errors import InputError
from llmconv.files.documents import Json, read_document
from llmconv.files.folders import Folder
from llmconv.hf.live.experts import matrices_in
from llmconv.hf.live.loading import quietly
from llmconv.hf.live.streaming import skeleton
from llmconv.hf.live.structure import live_namer
from llmconv.hf.names import is_old_buffer, layer_of
from llmconv.hf.quantization import find_quantization
from llmconv.hf.stored import StoredModel, open_stored_model
from llmconv.schemes import Format, Scheme
from llmconv.text import counted, listing
from llmconv.validate.stored.decoded import Decoded, Method
from llmconv.validate.stored.headers import (
    COMPRESSED_TENSORS,
    RESCALES,
    SIDE_FILE,
    USE_A_SERVER,
    Header,
    Module,
    read_inline,
    read_side_file,
    unreadable,
)
from llmconv.validate.stored.layouts import FUSED, PACKED, PREQUANT, CodedMatrix
from llmconv.validate.stored.scales import StaticScale, rounded_to
from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.files import WeightFiles
from llmconv.weights.source import TensorInfo, TensorSource, main_dtype

_RECIPE = "recipe.yaml"  # llm-compressor's record of what it did
# Model Optimizer puts a KV cache's scales in k_proj and v_proj, and compressed-tensors beside them.
_CACHE_SCALE = re.compile(r"(.+?)(?:\.[kv]_proj)?\.([kv]_scale)")
_OF_AN_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(\w+)")


class QuantizedFolder(Decoded):
    """The folder's tensors. A quantized matrix is MODULE.weight, whatever its codes are called."""

    def __init__(
        self, files: TensorSource, coded: Mapping[str, CodedMatrix], header: Header
    ) -> None:
        self._coded, self.method = coded, header.method
        shapes = {f"{module}.weight": matrix.shape for module, matrix in coded.items()}
        of_cache = {
            name: match for name in files.tensors if (match := _CACHE_SCALE.fullmatch(name))
        }
        parts = {n for n in files.tensors if n.rpartition(".")[0] in coded and n[-5:] != ".bias"}
        schemes = [
            Scheme(header.name, matrix.form.weights, matrix.form.inputs, header.kv_cache)
            for matrix in coded.values()
        ]
        by_fineness = sorted(dict.fromkeys(schemes), key=_bits)
        scheme = by_fineness[0] if schemes else Scheme(kv_cache=header.kv_cache)
        super().__init__(files, scheme, shapes, parts | of_cache.keys())
        self.rounds_inputs = any(each.inputs for each in schemes)
        mixed = [
            f"The folder also has {each.description} ({counted(schemes.count(each), 'module')})."
            for each in by_fineness[1:]
        ]
        self.notes = [*mixed, *_split_groups(files, coded)]
        self.contradictions = list(_unshared_scales(coded))
        self._add_input_scales()
        for name, match in of_cache.items() if header.kv_cache else ():
            read, layer = partial(self.whole, name), layer_of(name) or 0
            scale = StaticScale(name, layer, cast(Format, header.kv_cache), read, of_cache=True)
            self.static_scales[f"{match[1]}.{match[2]}"] = scale

    def _add_input_scales(self) -> None:
        of_experts: dict[tuple[str, bool], list[StaticScale]] = defaultdict(list)
        for module, matrix in self._coded.items():
            if not (matrix.form.inputs and (part := matrix.input_scale_name)):
                continue
            read, layer = partial(matrix.scalar, part), layer_of(module) or 0
            scale = StaticScale(f"{module}.{part}", layer, matrix.form.inputs, read)
            self.static_scales[module] = scale
            if expert := _OF_AN_EXPERT.fullmatch(module):
                scale.of_experts = of_experts[expert[1], expert[2] in ("down_proj", "w2")]
                scale.of_experts.append(scale)

    def holds_codes(self, name: str) -> bool:
        return name in self.matrices

    def format_of(self, module: str) -> Format:
        return self._coded[module].form.weights

    def decode(self, module: str, rows: range) -> Tensor:
        return self._coded[module].decode(rows)

    def steps(self, module: str, weights: Tensor, rows: Array | range) -> Tensor:
        return self._coded[module].steps(weights, rows)

    def rounded(self, module: str, x: Tensor) -> Tensor:
        if module in self.static_scales:
            return self.static_scales[module](x)
        if module not in self._coded:  # without a stored scale, the KV cache uses 1
            return rounded_to(cast(Format, self.scheme.kv_cache), x, torch.ones(()))
        inputs = self._coded[module].form.inputs
        return rounded_to(inputs, x) if inputs and len(x) else x


def _bits(scheme: Scheme) -> list[int]:
    return [each.bits if each else 16 for each in (scheme.weights, scheme.inputs)]


def _fused_groups(coded: Mapping[str, CodedMatrix]) -> Iterator[list[str]]:
    """Yield the names of the modules that a server would join with a quantized one."""
    parents = dict.fromkeys(module.rpartition(".")[0] for module in coded)
    groups = ([f"{parent}.{leaf}" for leaf in leaves] for parent in parents for leaves in FUSED)
    return (group for group in groups if any(module in coded for module in group))


def _split_groups(files: TensorSource, coded: Mapping[str, CodedMatrix]) -> list[str]:
    for group in _fused_groups(coded):
        stored = [
            module for module in group if module in coded or f"{module}.weight" in files.tensors
        ]
        if len({coded[module].form if module in coded else None for module in stored}) > 1:
            return [f"Servers fuse {listing(stored)}, and need them to have the same scheme."]
    return []


def _unshared_scales(coded: Mapping[str, CodedMatrix]) -> Iterator[str]:
    """A server keeps one of a fused group's NVFP4 scales, and does not round the codes again."""
    for group in _fused_groups(coded):
        scales = {
            f"{module}.{part}": float(matrix.scalar(part))
            for module in group
            if (matrix := coded.get(module)) and (part := matrix.global_scale_name)
        }
        if len(set(scales.values())) > 1:
            yield f"{listing(scales)} differ, and a server would use one of them for all"


def open_quantized(folder: Folder) -> tuple[StoredModel, QuantizedFolder] | None:
    """Open a quantized folder, or refuse its form by name. None if it does not claim to be one."""
    headers = _read_headers(folder)
    if not headers:
        return None
    if not (readable := [each for each in headers if isinstance(each, Header)]):
        raise cast(InputError, headers[0])
    readable = [replace(each, method=_method(folder, each)) for each in readable]
    stored = open_stored_model(folder, is_quantized=True)
    config = {key: value for key, value in stored.config.items() if key != "quantization_config"}
    files = stored.files
    modules = _quantizable(folder, config, files)
    misfits = [_misfit(header, modules, files) for header in readable]
    if all(misfits):
        raise _not_as_stated(folder, str(misfits[0]))
    header = readable[misfits.index(None)]
    stored.fetch()
    coded = _coded_matrices(header, modules, files)
    for module, matrix in coded.items():
        if matrix.stated_shape != matrix.shape:
            found = f"{module}.weight_shape is {list(matrix.stated_shape)}"
            raise _not_as_stated(folder, f"{found}, and its codes fill {list(matrix.shape)}")
    weights = QuantizedFolder(files, coded, header)
    if len(headers) > 1:
        parts = header_contradictions(headers[0], headers[1], modules) or ["layout"] * any(misfits)
        disagree = f"config.json and {SIDE_FILE} disagree on the quantization's"
        weights.contradictions += [f"{disagree} {part}" for part in parts]
    return replace(stored, config=config), weights


def with_weights(stored: StoredModel, weights: TensorSource) -> StoredModel:
    return replace(stored, files=cast(WeightFiles, weights))  # a running model only reads them


def header_contradictions(
    first: Header | InputError, second: Header | InputError, modules: Mapping[str, Module]
) -> list[str]:
    """Name what two headers disagree on. TensorRT-LLM reads one, and other loaders the other."""
    if not (isinstance(first, Header) and isinstance(second, Header)):
        return ["method"]
    forms = {(first.form_of(module), second.form_of(module)) for module in modules.values()}
    differences = {
        "scheme": any(a and b and a != replace(b, container=a.container) for a, b in forms),
        "KV cache": first.kv_cache != second.kv_cache,
        "ignored modules": any((a is None) != (b is None) for a, b in forms),
    }
    return [part for part, differs in differences.items() if differs]


def _read_headers(folder: Folder) -> list[Header | InputError]:
    """Return each header that the folder has, or the reason why it cannot be read."""
    config, where = folder.optional_json("config.json"), folder.describe("config.json")
    inline, readers = config.get("quantization_config"), []
    side = folder.optional_json(SIDE_FILE).get("quantization")
    if SIDE_FILE in folder.names:
        readers.append(partial(read_side_file, side, folder.describe(SIDE_FILE)))
    if inline and isinstance(inline, dict):
        size = side.get("group_size") if isinstance(side, dict) else None
        readers.append(partial(read_inline, inline, where, size or 128))
    elif stated := find_quantization(config, {}):
        raise unreadable(folder.label, f"{stated.kind} weights")
    headers: list[Header | InputError] = []
    for read in readers:
        try:
            headers.append(read())
        except InputError as error:
            headers.append(error)
    return headers


def _method(folder: Folder, header: Header) -> Method | None:
    """Return the method that the header or llm-compressor's recipe names. Refuse rescaling."""
    if header.name != COMPRESSED_TENSORS or _RECIPE not in folder.names:
        return header.method
    steps = set(re.findall(rb"(\w+)Modifier:", read_document(folder.path(_RECIPE))))
    if rescaling := steps & {b"AWQ", b"SmoothQuant", b"LogarithmicEqualization"}:
        form = f"weights that {min(rescaling).decode()} has rescaled (see its {_RECIPE})"
        raise unreadable(folder.label, form, RESCALES)
    if steps == {b"Quantization"}:
        return header.method or "nearest"
    return "gptq" if b"GPTQ" in steps else header.method or ("bounded" if steps else None)


def _is_coded(name: str, info: TensorInfo) -> bool:
    is_matrix = len(info.shape) > 1 and not is_old_buffer(name, True)
    return name.endswith(f".{PACKED}") or (is_matrix and info.dtype in ("F8_E4M3", "I8", "U8"))


def _quantizable(folder: Folder, config: Json, files: TensorSource) -> dict[str, Module]:
    """Return the modules that have a matrix, or codes for one, by their names in the files."""
    with quietly():
        model: Any = skeleton(config, folder.describe("config.json"))
        live_name, live = live_namer(model), dict(model.named_modules())
    modules = {}
    for name, info in files.tensors.items():
        module, _, part = name.rpartition(".")
        is_coded = _is_coded(name, info)
        if is_coded and len(info.shape) > 2 and "scale" not in part:
            raise unreadable(folder.label, f"quantized experts in one stack ({name})")
        if part not in ("weight", PACKED) or len(info.shape) != 2:
            continue
        (matrix,) = matrices_in(weight := live_name(f"{module}.weight"), ())
        own = live.get(path := weight.removesuffix(".weight"))
        # No server quantizes a router, so a header need not say that it is in floats.
        if is_coded or not matrix.endswith(".mlp.gate.weight"):
            # transformers 5 has no module for one expert's matrix.
            is_linear = own is None and (is_coded or _OF_AN_EXPERT.fullmatch(module))
            classes = [each.__name__ for each in type(own).__mro__]
            modules[module] = Module((module, path), ("Linear",) if is_linear else tuple(classes))
    return modules


def _coded_matrices(
    header: Header, modules: Mapping[str, Module], files: TensorSource
) -> dict[str, CodedMatrix]:
    floats = {
        name: info
        for name, info in files.tensors.items()
        if info.dtype in FLOAT_NAMES and name.endswith("weight")
    }
    dtype = FLOAT_NAMES[main_dtype(floats)] if floats else "float32"
    forms = {name: header.form_of(module) for name, module in modules.items()}
    return {name: CodedMatrix(files, name, form, dtype) for name, form in forms.items() if form}


def _misfit(header: Header, modules: Mapping[str, Module], files: TensorSource) -> str | None:
    """Describe a tensor that contradicts the header. A loader trusts the header alone."""
    coded, by_module = _coded_matrices(header, modules, files), defaultdict[str, Json](dict)
    for name, info in files.tensors.items():
        module, _, part = name.rpartition(".")
        by_module[module][part] = info
        if module not in coded and _is_coded(name, info):
            return f"{name} is {info}, but the header leaves {module} in floats"
        if _CACHE_SCALE.fullmatch(name) and (info.elements != 1 or info.dtype not in FLOAT_NAMES):
            return f"{name} is {info}, expected one float"
    misfits = (matrix.misfit(by_module[module]) for module, matrix in coded.items())
    # TensorRT-LLM needs these on every unfused matrix. Without AWQ, Model Optimizer writes none.
    has_prequant = any(PREQUANT in parts for parts in by_module.values())
    unfused = [m for m in coded if has_prequant and m.endswith((".o_proj", ".down_proj"))]
    lacking = (f"{m} has no {PREQUANT}" for m in unfused if PREQUANT not in by_module[m])
    return next(filter(None, misfits), None) or next(lacking, None)


def _not_as_stated(folder: Folder, found: str) -> InputError:
    return InputError(
        f"{folder.label} does not have the tensors that its quantization settings call for",
        found=found,
        cause="the folder is damaged, or it has a variant of the scheme that validate cannot read",
        fix=f"quantize the model again, or {USE_A_SERVER}",
    )
