"""Attention heads, and how they are shared among tensor-parallel ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadLayout:
    query_heads: int
    kv_heads: int
    head_size: int

    @property
    def kind(self) -> str:
        if self.kv_heads == self.query_heads:
            return "MHA"
        return "MQA" if self.kv_heads == 1 else "GQA"

    @property
    def query_rows(self) -> int:
        return self.query_heads * self.head_size

    @property
    def kv_rows(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def fused_rows(self) -> int:
        return self.query_rows + 2 * self.kv_rows

    def splits_over(self, tp_size: int) -> bool:
        kv_fits = self.kv_heads % tp_size == 0 or tp_size % self.kv_heads == 0
        return self.query_heads % tp_size == 0 and kv_fits

    def per_rank(self, tp_size: int) -> "HeadLayout":
        return HeadLayout(self.query_heads // tp_size, -(-self.kv_heads // tp_size), self.head_size)

    def query_heads_of(self, tp_rank: int, tp_size: int) -> range:
        count = self.per_rank(tp_size).query_heads
        return range(tp_rank * count, (tp_rank + 1) * count)

    def kv_heads_of(self, tp_rank: int, tp_size: int) -> range:
        """Return a rank's KV heads. With fewer heads than ranks, neighbouring ranks get copies."""
        first = tp_rank * self.kv_heads // tp_size
        return range(first, first + self.per_rank(tp_size).kv_heads)

    def __str__(self) -> str:
        kv = f"{self.kv_heads} KV head{'s' if self.kv_heads > 1 else ''}"
        return f"{self.kind}: {self.query_heads} query heads, {kv}, size {self.head_size}"
