"""A run-time adapter. Each rank adds x @ A.T @ B.T to its output, with A or B sharded."""

from functools import lru_cache

import torch
from torch import Tensor

from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.lora import CUT_BY_INPUT, MODULES, LoadedAdapter
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo, TensorSource
from llmconv.weights.torch_io import read_tensor


class RankTerms:
    """One rank's LoRA terms B @ A. Adding them to W equals adding x @ A.T @ B.T to the output."""

    def __init__(self, adapter: LoadedAdapter, checkpoint: Checkpoint, rank: int) -> None:
        config, graph = checkpoint.config, checkpoint.graph
        self._adapter, self._ranks = adapter, config.mapping.tp_size
        stage, self._slot = divmod(rank, self._ranks)
        queries = graph.heads // self._ranks * graph.head_size
        keys = -(-graph.kv_heads // self._ranks) * graph.head_size
        self._first_rows = {"k_proj": queries, "v_proj": queries + keys}  # joined as Q, K, V
        self._places: dict[str, list[tuple[int, str]]] = {}
        for index, layer in enumerate(config.layers_of_stage(stage)):
            for module, (_, matrix) in MODULES.items():
                places = self._places.setdefault(f"transformer.layers.{index}.{matrix}.weight", [])
                if (layer, module) in adapter.factors:
                    places.append((layer, module))
        floats = checkpoint.float_tensors(rank)
        self.shapes = {name: floats[name].shape for name in self._places}
        self._cut = lru_cache(maxsize=3)(self._read_cut)

    def rows(self, name: str, rows: Tensor) -> Tensor:
        term = torch.zeros(len(rows), self.shapes[name][1])
        for layer, module in self._places[name]:
            (up, down), own = self._cut(layer, module), rows - self._first_rows.get(module, 0)
            held = (own >= 0) & (own < len(up))
            term[held] = up[own[held]] @ down
        return term

    def _read_cut(self, layer: int, module: str) -> tuple[Tensor, Tensor]:
        pair = self._adapter.factors[layer, module]
        up, down = (read_tensor(self._adapter.weights, key).float() for key in (pair.up, pair.down))
        if module in CUT_BY_INPUT:
            return up * pair.scale, down.chunk(self._ranks, 1)[self._slot]
        return up.chunk(self._ranks)[self._slot] * pair.scale, down


class WithTerms(TensorSource):
    """A rank's tensors, with its terms added in float32."""

    def __init__(self, inner: TensorSource, terms: RankTerms) -> None:
        self.inner, self.terms = inner, terms
        self.tensors = dict(inner.tensors)
        self.tensors |= {name: TensorInfo("F32", shape) for name, shape in terms.shapes.items()}

    def read(self, name: str, rows: range) -> Array:
        if name not in self.terms.shapes:
            return self.inner.read(name, rows)
        term = self.terms.rows(name, torch.arange(rows.start, rows.stop))
        return term.add_(read_tensor(self.inner, name, rows)).numpy()
