"""The three ways in which Hugging Face stores Q, K and V.

Each is converted to one matrix per rank: [its query heads; its key heads; its value heads].
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from llmconv.convert.heads import HeadLayout
from llmconv.convert.rules import Linear, Operand, Rows, Rule, Shard, ShardContext, Sizes, stacked


@dataclass(frozen=True)
class QKV(Linear):
    # With QK norm and as many KV heads as query heads, TensorRT-LLM reads q0 k0 v0 q1 ...
    qk_norm: bool = field(default=False, kw_only=True)
    # Q and K are divided by this. Ahead of a QK norm, that is the same as changing its epsilon.
    qk_divisor: float = field(default=1, kw_only=True)
    # GPT-2's scale_attn_by_inverse_layer_idx, folded into the queries.
    divide_by_depth: bool = field(default=False, kw_only=True)

    @abstractmethod
    def locate(self, heads: HeadLayout, part: str, head: int) -> tuple[str, int]:
        """Return the module that holds a "q", "k" or "v" head, and the head's index there."""

    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        return [(self.module, sizes.heads.fused_rows, sizes.hidden)]

    def shard(self, context: ShardContext, kind: str) -> Shard:
        heads, rank, ranks = context.sizes.heads, context.tp_rank, context.layout.tp_size

        def rows(part: str, head: int) -> Rows:
            module, index = self.locate(heads, part, head)
            divisor = 1 if part == "v" else self.qk_divisor
            if self.divide_by_depth and part == "q":
                divisor = context.layer + 1
            run = range(index * heads.head_size, (index + 1) * heads.head_size)
            return self.operand(context, kind, module, divisor), run

        queries = [rows("q", head) for head in heads.query_heads_of(rank, ranks)]
        keys = [rows("k", head) for head in heads.kv_heads_of(rank, ranks)]
        values = [rows("v", head) for head in heads.kv_heads_of(rank, ranks)]
        if self.qk_norm and len(queries) == len(keys):
            by_head = zip(queries, keys, values, strict=True)
            return stacked((run for head in by_head for run in head), context, kind)
        return stacked(queries + keys + values, context, kind)


class SeparateQKV(QKV):
    """q_proj, k_proj and v_proj under one module."""

    def modules(self, sizes: Sizes) -> Iterable[tuple[str, int, int]]:
        rows = {"q": sizes.heads.query_rows, "k": sizes.heads.kv_rows, "v": sizes.heads.kv_rows}
        return [(f"{self.module}.{part}_proj", rows[part], sizes.hidden) for part in rows]

    def locate(self, heads: HeadLayout, part: str, head: int) -> tuple[str, int]:
        return f"{self.module}.{part}_proj", head


class StackedQKV(QKV):
    """One matrix: all queries, then all keys, then all values."""

    def locate(self, heads: HeadLayout, part: str, head: int) -> tuple[str, int]:
        first = {"q": 0, "k": heads.query_heads, "v": heads.query_heads + heads.kv_heads}
        return self.module, first[part] + head


class GroupedQKV(QKV):
    """One matrix, with a block for each KV head: that head's queries, its key, and its value."""

    def locate(self, heads: HeadLayout, part: str, head: int) -> tuple[str, int]:
        queries = heads.query_heads // heads.kv_heads
        if part == "q":
            group, index = divmod(head, queries)
        else:
            group, index = head, queries + {"k": 0, "v": 1}[part]
        return self.module, group * (queries + 2) + index


@dataclass(frozen=True)
class NormOfEachHead(Rule):
    """Cohere's QK norm. It has one row per head, and each rank gets the rows of its heads."""

    module: str
    of_keys: bool = False

    def source_shapes(self, context: ShardContext) -> Iterator[tuple[str, tuple[int, ...]]]:
        heads = context.sizes.heads
        count = heads.kv_heads if self.of_keys else heads.query_heads
        yield f"{context.prefix}{self.module}.weight", (count, heads.head_size)

    def shards(self, context: ShardContext) -> Iterator[tuple[str, Shard]]:
        heads, ((name, _),) = context.sizes.heads, self.source_shapes(context)
        own = heads.kv_heads_of if self.of_keys else heads.query_heads_of
        rows = own(context.tp_rank, context.layout.tp_size)
        yield "weight", Shard((len(rows), heads.head_size), ((Operand(name), rows),))
