"""Plan the tensors of a quantized folder, and pack the quantizers' results into them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llmconv.files.documents import json_bytes
from llmconv.merge.folder import MergedFolder
from llmconv.merge.formats.base import FolderFormat, Headers
from llmconv.quantize.types import LinearGroup, QuantizedLayer, QuantizedMatrix
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import ComputedTensor
from llmconv.weights.source import Part, TensorInfo, TensorSource

FUSED_QKV = ("qkv_proj", "query_key_value", "c_attn", "Wqkv")


@dataclass(frozen=True)
class QuantizedModules:
    """The modules of a folder that are quantized, and the linear ones that stay in floats."""

    format: FolderFormat
    parts: Mapping[str, Part]  # every tensor of the folder in floats, as rows of the model's
    layers: Sequence[Sequence[LinearGroup]]
    ignored: Sequence[str]

    @cached_property
    def groups(self) -> dict[str, LinearGroup]:
        """The group of each quantized module."""
        return {name: group for layer in self.layers for group in layer for name in group.shapes}

    @property
    def matrices(self) -> dict[str, Part]:
        return {module: self.parts[f"{module}.weight"] for module in self.groups}

    @property
    def has_experts(self) -> bool:
        return any(group.expert is not None for group in self.groups.values())

    @property
    def headers(self) -> Headers:
        return self.format.headers(self.ignored)

    def cache_scales(self, groups: Sequence[LinearGroup]) -> dict[str, TensorInfo]:
        """Return the scales of one layer's KV cache, if that is quantized."""
        for modules in (list(group.shapes) for group in groups if self.format.scheme.kv_cache):
            if any(name.rpartition(".")[2] in ("k_proj", *FUSED_QKV) for name in modules):
                return self.format.cache_scales(modules)
        return {}

    def planned_in(self, folder: MergedFolder) -> MergedFolder:
        """Return the folder's plan, with quantized tensors in place of these modules' weights."""
        floats, tensors = set(), dict[str, TensorInfo]()
        for name, part in self.parts.items():
            if (module := name.removesuffix(".weight")) in self.groups:
                tensors |= {f"{module}.{kind}": i for kind, i in self._tensors(module).items()}
            else:
                tensors[name] = folder.tensors[part.tensor]
                floats.add(name)
        for groups in self.layers:
            tensors |= self.cache_scales(groups)
        inline, beside = self.headers.inline, self.headers.beside
        side_file = {"hf_quant_config.json": json_bytes(beside)} if beside else {}
        return replace(
            folder,
            tensors=tensors,
            computed=frozenset(tensors) - floats,
            sketched={f"{name}.weight": len(part.rows) for name, part in self.matrices.items()},
            base_config=folder.base_config | {"quantization_config": inline},
            companions=folder.companions | side_file,
        )

    def packed(
        self, folder: MergedFolder, module: str, matrix: QuantizedMatrix, first_row: int = 0
    ) -> Iterator[ComputedTensor]:
        """Yield the tensors that store a matrix, or its rows from `first_row` on."""
        assert matrix.sketches is not None
        values, outputs = self.format.pack(matrix), self.groups[module].shapes[module][0]
        for kind, info in self._tensors(module).items():
            name, start = f"{module}.{kind}", first_row * info.rows // outputs
            yield ComputedTensor(folder.homes[name], name, values[kind], start)
        yield ComputedTensor(len(folder.shards), f"{module}.weight", matrix.sketches, first_row)

    def packed_layer(
        self, folder: MergedFolder, number: int, layer: QuantizedLayer
    ) -> Iterator[ComputedTensor]:
        for module, matrix in layer.matrices.items():
            yield from self.packed(folder, module, matrix)
        for name in self.cache_scales(self.layers[number]):
            assert layer.kv_cache_scale is not None
            yield ComputedTensor(folder.homes[name], name, layer.kv_cache_scale)

    def reader(self, weights: TensorSource) -> Callable[[int, str], Array]:
        """Return a reader of whole matrices in float32, by their module's name."""
        import numpy as np

        def read(layer: int, module: str) -> Array:
            part = self.parts[f"{module}.weight"]
            matrix = np.empty(part.shape, np.float32)
            for rows, values in weights.read_in_blocks(part.tensor, part.rows):
                matrix[rows.start - part.rows.start : rows.stop - part.rows.start] = values
            return matrix

        return read

    def _tensors(self, module: str) -> dict[str, TensorInfo]:
        shapes = self.groups[module].shapes
        return self.format.tensors(*shapes[module], is_fused=len(shapes) > 1)
