"""Lay out an adapter's LoRA factors so that TensorRT-LLM applies them correctly to one checkpoint.

The loader splits each module's B (or A) evenly among the tensor-parallel ranks, and scales it by
alpha / r. So B's rows are put in the order of the checkpoint's shards, one rank after another. The
adapter's scale, and any divisor that the checkpoint folded in, are multiplied into B. All factors
are zero-padded to the same LoRA rank r, and alpha is set to r.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from llmconv.adapters.terms import LowRank
from llmconv.convert.rules import Rows, ShardContext
from llmconv.convert.scheme_fit import quantized_linears
from llmconv.convert.spec import ModelSpec
from llmconv.files.documents import Json
from llmconv.options import Layout
from llmconv.weights.dtypes import Array
from llmconv.weights.plan import OutputFile, OutputTensor, Span
from llmconv.weights.source import TensorInfo, TensorSource

_PARTNERS = {"mlp.gate_proj": "mlp.up_proj", "mlp.up_proj": "mlp.gate_proj"}


@dataclass(frozen=True)
class Module:
    layer: int
    name: str  # such as self_attn.q_proj
    inputs: int
    rows: tuple[Rows, ...]  # rows of the base's matrices, in the order in which the ranks hold them
    terms: dict[str, LowRank]  # the updates to those matrices; several if Q, K and V interleave

    @property
    def rank(self) -> int:
        return sum(term.down.info.rows for term in self.terms.values())

    @property
    def outputs(self) -> int:
        return sum(len(run) for _, run in self.rows)

    def key(self, factor: str) -> str:
        return f"base_model.model.model.layers.{self.layer}.{self.name}.lora_{factor}.weight"

    def down(self, rank: int) -> Array:
        import numpy as np

        parts = [term.down.source.read_float32(term.down.name) for term in self.terms.values()]
        return np.concatenate([*parts, np.zeros((rank - self.rank, self.inputs), np.float32)])

    def up(self, rank: int) -> Array:
        import numpy as np

        up, column = np.zeros((self.outputs, rank), np.float32), 0
        for name, term in self.terms.items():
            factor, first = term.up.source.read_float32(term.up.name), 0
            if values := term.singular_values:
                factor = factor * values.source.read_float32(values.name).T
            for operand, run in self.rows:
                if operand.name == name:
                    scaled = factor[run.start : run.stop] * (term.scale / operand.divisor)
                    up[first : first + len(run), column : column + factor.shape[1]] = scaled
                first += len(run)
            column += factor.shape[1]
        return up


class LoraPlan(TensorSource):
    """The exported factors. They stay in float32, and the loader rounds them for the engine."""

    def __init__(self, spec: ModelSpec, layout: Layout, terms: Mapping[str, LowRank]) -> None:
        every = [m for n in range(spec.sizes.layers) for m in _modules(spec, layout, n, terms)]
        adapted = {(module.layer, module.name) for module in every if module.terms}
        # TensorRT-LLM would drop an update to only half of a gated MLP, so add the other as zeros.
        adapted |= {(layer, _PARTNERS.get(name, name)) for layer, name in adapted}
        self.modules = [module for module in every if (module.layer, module.name) in adapted]
        self.rank = max((module.rank for module in self.modules), default=0)
        self._by_key = {m.key(factor): m for m in self.modules for factor in "AB"}
        self.tensors = {m.key("A"): TensorInfo("F32", (self.rank, m.inputs)) for m in self.modules}
        self.tensors |= {
            m.key("B"): TensorInfo("F32", (m.outputs, self.rank)) for m in self.modules
        }

    def read(self, name: str, rows: range) -> Array:
        module = self._by_key[name]
        whole = module.down(self.rank) if name == module.key("A") else module.up(self.rank)
        return whole[rows.start : rows.stop]

    @cached_property
    def file(self) -> OutputFile:
        tensors = {n: OutputTensor(i, (Span(n, range(i.rows)),)) for n, i in self.tensors.items()}
        return OutputFile("adapter_model.safetensors", tensors)

    def config(self, base: object) -> Json:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.rank,
            "lora_alpha": self.rank,
            "use_rslora": False,
            "modules_to_save": None,  # some TensorRT-LLM releases expect this key
            "target_modules": sorted({module.name.rpartition(".")[2] for module in self.modules}),
        }
        # Mark an export with moved or rescaled rows: it no longer fits the Hugging Face model.
        is_plain = all(
            m.outputs == term.up.info.rows and len(m.terms) == len({o for o, _ in m.rows}) == 1
            for m in self.modules
            for term in m.terms.values()
        ) and all(operand.divisor == 1 for m in self.modules for operand, _ in m.rows)
        return config if is_plain else config | {"llmconv_rearranged": True}


def rearranged_modules(spec: ModelSpec) -> set[str]:
    """Return the modules whose rows `convert` rescales or reorders, unlike PEFT's factors."""
    return {
        module.name.rpartition(".")[2]
        for module in _modules(spec, Layout(), 0, {})
        if len({operand for operand, _ in module.rows}) > 1
        or module.rows[0][0].divisor != 1
        or not module.rows[0][0].name.endswith(f"{module.name}.weight")
    }


def _modules(
    spec: ModelSpec, layout: Layout, layer: int, terms: Mapping[str, LowRank]
) -> Iterator[Module]:
    sizes, prefix = spec.sizes, f"{spec.layer_prefix}.{layer}."
    for rule in quantized_linears(spec).values():
        modules = list(rule.modules(sizes))
        is_qkv = len(modules) == 3
        # Only QKV's rows move. The loader splits any other matrix just as `convert` does.
        own = layout if is_qkv else Layout()
        shards = [
            rule.shard(ShardContext(sizes, prefix, layer, own, rank), "weight")
            for rank in range(own.tp_size)
        ]
        heads = sizes.heads.per_rank(layout.tp_size)
        counts = [heads.query_rows, heads.kv_rows, heads.kv_rows] if is_qkv else [modules[0][1]]
        for index, (name, _, inputs) in enumerate(modules):
            part = range(sum(counts[:index]), sum(counts[: index + 1]))
            rows = tuple(run for shard in shards for run in _within(shard.rows, part))
            used = {
                operand.name: terms[operand.name] for operand, _ in rows if operand.name in terms
            }
            yield Module(layer, name, inputs, rows, used)


def _within(runs: Sequence[Rows], part: range) -> Iterator[Rows]:
    """Yield the pieces of `runs` that form the rows `part` when the runs are stacked."""
    first = 0
    for operand, run in runs:
        if kept := run[max(0, part.start - first) : max(0, part.stop - first)]:
            yield operand, kept
        first += len(run)
