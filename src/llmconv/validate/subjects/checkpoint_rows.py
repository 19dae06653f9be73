"""Pairs every row of a checkpoint with the matching row of the reference.

No code here is specific to a model family. TensorRT-LLM's graph gives the role of each stored row.
The order in which transformers calls its modules gives theirs. Attention calls Q, K and V (or one
fused linear), then the output. The MLP calls gate and up (or one fused linear), then down.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.graph import Experts
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.weights import ReferenceTensor
from llmconv.validate.stored.rows import Pairing, StoredMatrix, best_of, sketch_stored
from llmconv.weights.dtypes import Array

# A run of a rank's rows: their indices, the reference module, its rows, and whether to multiply
# those by a fold's factor.
Run = tuple[Array, str, Array, bool]


@dataclass(frozen=True)
class _Layer:
    number: int
    prefix: str  # of its names in the checkpoint
    ranks: list[int]


def pair_checkpoint(
    checkpoint: Checkpoint, golden: Golden, advance: Callable[[float], None]
) -> list[Pairing]:
    pairer, config = _Pairer(checkpoint, golden, advance), checkpoint.config
    tp = config.mapping.tp_size
    stages = [list(range(start, start + tp)) for start in range(0, len(checkpoint.ranks), tp)]
    layers = []
    for stage, ranks in enumerate(stages):
        numbers = config.layers_of_stage(stage)
        order = pairer.rank_order(_Layer(numbers[0], "transformer.layers.0.", ranks))
        layers += [_Layer(n, f"transformer.layers.{i}.", order) for i, n in enumerate(numbers)]
    # A fused QKV matrix is either stacked or grouped. Older checkpoints do not fold Q and K.
    forms = product((False, True), (True, False))
    attention = best_of(*([p for x in layers for p in pairer.qkv(x, *form)] for form in forms))
    others = [pairing for layer in layers for pairing in pairer.rest_of_layer(layer)]
    return [*pairer.embeddings(stages[0]), *attention, *others, *pairer.head(stages[-1])]


class _Pairer:
    def __init__(
        self, checkpoint: Checkpoint, golden: Golden, advance: Callable[[float], None]
    ) -> None:
        self._sources, self._config = checkpoint.ranks, checkpoint.config
        self._graph, self._tp = checkpoint.graph, checkpoint.config.mapping.tp_size
        self._plain = golden.unfolded_weights()
        self._folded = self._plain | {t.entry.name: t for t in golden.weights}
        self._mixtures = {
            tensor.entry.layer: name.removesuffix(".gate.weight")
            for name, tensor in self._plain.items()
            if name.endswith(".mlp.gate.weight")
        }
        self._modules: dict[tuple[int | None, str], list[str]] = {}
        for name, tensor in self._plain.items():
            entry, (module, _, suffix) = tensor.entry, name.rpartition(".")
            role = f"{entry.part} linear" if entry.kind == "linear" else entry.kind
            if suffix == "weight":
                self._modules.setdefault((entry.layer, role), []).append(module)

        @cache
        def stored(name: str, *ranks: int) -> StoredMatrix:
            shards = [checkpoint.ranks[rank] for rank in ranks]
            advance(sum(shard.tensors[name].nbytes for shard in shards))
            return sketch_stored(shards, name, ranks, golden.facts.heads)

        self._stored = stored

    def rank_order(self, layer: _Layer) -> list[int]:
        """Return the ranks in the order of their slices. Any is valid: outputs are summed."""
        if self._graph.experts:  # but a rank's number decides which experts it serves
            return layer.ranks

        def slice_of(rank: int) -> int:
            runs = (self._mlp_input(layer, "fc", slot) for slot in range(self._tp))
            fits = [self._pair(f"{layer.prefix}mlp.fc", rank, each) for each in runs]
            return min(range(self._tp), key=lambda slot: sum(p.misfit() for p in fits[slot]))

        slots = dict(zip(map(slice_of, layer.ranks), layer.ranks, strict=True))
        return [slots[slot] for slot in range(self._tp)] if len(slots) == self._tp else layer.ranks

    def embeddings(self, ranks: list[int]) -> Iterator[Pairing]:
        tables = {"vocab_embedding": "tokens"}
        if self._graph.position_table:
            tables["position_embedding"] = "positions"
        split = self._graph.embedding_split
        if self._graph.embedding_norm:
            yield from self._copies("transformer.ln_embed", ranks, self._module(None, "norm", 0))
        for table, role in tables.items():
            name, module = f"transformer.{table}", self._module(None, role, 0)
            if split == 1:  # split by columns, so each row spans all the ranks
                yield from self._table(name, ranks, module, 0)
            else:
                for slot, rank in enumerate(ranks):
                    yield from self._table(name, [rank], module, slot if split == 0 else 0)

    def head(self, ranks: list[int]) -> Iterator[Pairing]:
        if self._graph.final_norm:
            yield from self._copies("transformer.ln_f", ranks, self._module(None, "norm", -1))
        for slot, rank in enumerate(ranks):
            yield from self._table("lm_head", [rank], self._module(None, "head", 0), slot)

    def qkv(self, layer: _Layer, grouped: bool, folded: bool) -> Iterator[Pairing]:
        graph, size = self._graph, self._graph.head_size
        heads, kv_heads = graph.heads // self._tp, -(-graph.kv_heads // self._tp)
        sources = self._modules.get((layer.number, "attention linear"), [])[:-1] or [""]
        group = graph.heads // graph.kv_heads

        def rows_of(blocks: Array) -> Array:
            return np.ravel(blocks[:, None] * size + np.arange(size))

        for slot, rank in enumerate(layer.ranks):
            q = slot * heads + np.arange(heads)
            kv = slot * graph.kv_heads // self._tp + np.arange(kv_heads)
            theirs = [q, kv, kv]
            if len(sources) == 1 and grouped:
                theirs = [q + 2 * (q // group), *(kv * (group + 2) + group + n for n in (0, 1))]
            elif len(sources) == 1:
                theirs = [q, graph.heads + kv, graph.heads + graph.kv_heads + kv]
            ours = np.split(np.arange(heads + 2 * kv_heads), [heads, heads + kv_heads])
            if graph.qk_norm and heads == kv_heads:
                ours = [3 * np.arange(heads) + part for part in range(3)]
            runs = []
            for part in range(3):
                source = sources[part % len(sources)]
                scaled = part == 0 or len(sources) > 1  # in a fused matrix, a fold scales only Q
                runs.append((rows_of(ours[part]), source, rows_of(theirs[part]), scaled))
            yield from self._pair(f"{layer.prefix}attention.qkv", rank, runs, folded)

    def rest_of_layer(self, layer: _Layer) -> Iterator[Pairing]:
        graph, number = self._graph, layer.number
        on_heads = ["attention.q_layernorm", "attention.k_layernorm"] if graph.qk_norm else []
        for index, norm in enumerate(["input_layernorm", *on_heads, *graph.norms_after_attention]):
            module = self._module(number, "norm", index)
            by_head = graph.qk_norm_by_head and norm in on_heads
            heads = (graph.heads if norm == on_heads[0] else graph.kv_heads) if by_head else 0
            yield from self._copies(layer.prefix + norm, layer.ranks, module, heads)
        yield from self._output(layer, "attention.dense", "attention linear")
        if graph.experts:
            yield from self._mixture(layer, graph.experts)
            return
        for name in ["fc", "gate"] if graph.mlp == "gated" else ["fc"]:
            for slot, rank in enumerate(layer.ranks):
                runs = self._mlp_input(layer, name, slot)
                yield from self._pair(f"{layer.prefix}mlp.{name}", rank, runs)
        yield from self._output(layer, "mlp.proj", "mlp linear")

    def _mixture(self, layer: _Layer, experts: Experts) -> Iterator[Pairing]:
        ours, groups = f"{layer.prefix}mlp", self._config.mapping.expert_groups
        theirs, held = self._mixtures.get(layer.number), experts.count // groups
        yield from self._copies(f"{ours}.router", layer.ranks, f"{theirs}.gate")
        for group in range(groups):
            modules = [f"{theirs}.experts.{group * held + index}" for index in range(held)]
            yield from self._experts(ours, layer.ranks[group::groups], modules)
        if experts.shared_width:
            yield from self._experts(
                f"{ours}.shared_expert", layer.ranks, [f"{theirs}.shared_expert"]
            )
            yield from self._copies(
                f"{ours}.shared_expert_gate", layer.ranks, f"{theirs}.shared_expert_gate"
            )

    def _experts(self, name: str, ranks: list[int], modules: list[str]) -> Iterator[Pairing]:
        """Pair these experts' matrices. Each rank holds one slice of every one of them."""
        outputs = self._stored(f"{name}.proj.weight", *ranks)
        width, hidden = outputs.width // len(ranks), np.arange(self._config.hidden_size)
        for index, module in enumerate(modules):
            reference = self._plain.get(f"{module}.down_proj.weight")
            yield from _paired(outputs, index * len(hidden) + hidden, reference, hidden)
        matrices = [f"{module}.{half}_proj" for module in modules for half in ("up", "gate")]
        for slot, rank in enumerate(ranks):
            rows = np.arange(width)
            runs = [
                (n * width + rows, m, slot * width + rows, False) for n, m in enumerate(matrices)
            ]
            yield from self._pair(f"{name}.fc", rank, runs)

    def _mlp_input(self, layer: _Layer, name: str, slot: int) -> list[Run]:
        """Map one rank's rows of mlp.fc or mlp.gate. TensorRT-LLM's fc is transformers' gate."""
        sources = self._modules.get((layer.number, "mlp linear"), [])[:-1] or [""]
        width = self._graph.intermediate
        ours = np.arange(width // self._tp)
        gate = (sources[0], slot * len(ours) + ours)
        up = (sources[1], gate[1]) if len(sources) > 1 else (sources[0], width + gate[1])
        if self._graph.mlp == "swiglu":
            return [(ours, *up, False), (len(ours) + ours, *gate, False)]
        return [(ours, *(gate if name == "fc" else up), False)]

    def _output(self, layer: _Layer, name: str, role: str) -> Iterator[Pairing]:
        """Pair a row-parallel linear. Its shards join by columns, and its bias counts once."""
        name, module, ranks = layer.prefix + name, self._module(layer.number, role, -1), layer.ranks
        rows = np.arange(self._config.hidden_size)
        weight = self._stored(f"{name}.weight", *ranks)
        yield from _paired(weight, rows, self._plain.get(f"{module}.weight"), rows)
        if "bias" not in self._suffixes(name):
            return
        biases = [self._stored(f"{name}.bias", rank) for rank in sorted(ranks)]
        reference = self._plain.get(f"{module}.bias")

        def times(*factors: float) -> list[Pairing]:
            pairs = zip(biases, factors, strict=True)
            return [p for b, f in pairs for p in _paired(b, rows, reference, rows, f)]

        on_one_rank = [times(*factors) for factors in np.eye(self._tp)]
        if self._graph.bias_on_every_rank:
            yield from best_of(*on_one_rank, times(*[1 / self._tp] * self._tp))
        else:  # where the loader zeroes the other ranks' biases, they may be stored either way
            zeroed = on_one_rank[:1] if self._graph.first_rank_bias else []
            yield from best_of(times(*[1] * self._tp), *zeroed)

    def _table(self, name: str, ranks: list[int], module: str, slot: int) -> Iterator[Pairing]:
        """Pair an embedding table or the head. Extra rows are padding, and must be zero."""
        for suffix in self._suffixes(name):
            stored = self._stored(f"{name}.{suffix}", *ranks)
            reference = self._folded.get(f"{module}.{suffix}")
            rows = np.arange(len(stored.norms))
            first = slot * len(rows) + (reference.entry.first_row if reference else 0)
            yield from _paired(stored, rows, reference, first + rows)

    def _copies(
        self, name: str, ranks: Sequence[int], module: str, heads: int = 0
    ) -> Iterator[Pairing]:
        """Pair a tensor that every rank holds whole, or that is split by `heads` if given."""
        for slot, rank in enumerate(ranks):
            rows = np.arange(self._sources[rank].tensors[f"{name}.weight"].rows)
            run = (rows, module, slot * heads // self._tp + rows, False)
            yield from self._pair(name, rank, [run], folded=True)

    def _pair(self, name: str, rank: int, runs: list[Run], folded: bool = False) -> list[Pairing]:
        pairings = []
        for suffix, (rows, module, theirs, scaled) in product(self._suffixes(name), runs):
            reference = (self._folded if folded else self._plain).get(f"{module}.{suffix}")
            factor = reference.entry.factor if reference and scaled else 1
            stored = self._stored(f"{name}.{suffix}", rank)
            pairings += _paired(stored, rows, reference, theirs, factor)
        return pairings

    def _suffixes(self, name: str) -> list[str]:
        """Return which of a module's weight and bias TensorRT-LLM loads."""
        graph, module = self._graph, name.rpartition(".")[2]
        has_bias = {
            "qkv": graph.qkv_bias,
            "dense": graph.dense_bias,
            "lm_head": graph.head_bias,
            **dict.fromkeys(("router", "shared_expert_gate"), False),
            **dict.fromkeys(("fc", "gate", "proj"), graph.mlp_bias),
        }.get(module, graph.has_norm_bias and "embedding" not in module)
        return ["weight", "bias"] if has_bias else ["weight"]

    def _module(self, layer: int | None, role: str, index: int) -> str:
        """Return the reference module's name, or "" if absent: its stored rows must be zero."""
        modules = self._modules.get((layer, role), [])
        return modules[index] if -len(modules) <= index < len(modules) else ""


def _paired(
    stored: StoredMatrix,
    rows: Array,
    reference: ReferenceTensor | None,
    theirs: Array,
    factor: float = 1,
) -> list[Pairing]:
    """Pair the rows that the reference has. Any other rows are expected to be zero."""
    fits = reference is not None and factor != 0 and reference.entry.width == stored.width
    held = theirs < (reference.entry.rows if reference and fits else 0)
    pairings = [
        Pairing(stored, rows[held], reference, theirs[held], factor),
        Pairing(stored, rows[~held]),
    ]
    return [pairing for pairing in pairings if len(pairing.rows)]
