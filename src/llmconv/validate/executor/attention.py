"""Causal attention over packed sequences: each prompt at once, then token by token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import FIXED_EPSILON, Graph
from llmconv.validate.executor import positions
from llmconv.validate.executor.linear import Module, column_parallel, row_parallel
from llmconv.validate.executor.norm import norm
from llmconv.validate.golden.trace import Prompt

_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Attention:
    module: Module
    config: CheckpointConfig
    graph: Graph
    prompts: Sequence[Prompt]
    window: int | None

    def __call__(self, x: Tensor) -> Tensor:
        lengths, outputs = [len(prompt.fed) for prompt in self.prompts], []
        for rank, qkv in enumerate(column_parallel(self.module / "qkv", x, self.graph.qkv_bias)):
            parts = (part.split(lengths) for part in self._heads(rank, qkv))
            sequences = zip(self.prompts, *parts, strict=True)
            outputs.append(torch.cat([self._sequence(rank, *each) for each in sequences]))
        return row_parallel(self.module / "dense", outputs, self.graph.dense_bias, self.graph)

    def _heads(self, rank: int, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return one rank's queries, keys and values, each [tokens, heads, head size]."""
        graph, ranks = self.graph, len(self.module.ranks)
        heads, kv_heads = graph.heads // ranks, -(-graph.kv_heads // ranks)
        if clip := graph.caps.get("qkv"):
            qkv = qkv.clamp(-clip, clip)
        qkv = qkv.unflatten(-1, (-1, graph.head_size))
        if graph.qk_norm and heads == kv_heads:  # TensorRT-LLM then reads q0 k0 v0 q1 k1 v1 ...
            q, k, v = qkv.unflatten(1, (heads, 3)).unbind(2)
        else:
            q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=1)
        if graph.qk_norm:
            own = Module(self.module.ranks[rank : rank + 1], self.module.path)
            epsilon = graph.attention_epsilon if graph.qk_norm_by_head else FIXED_EPSILON
            q = norm(own / "q_layernorm", q[None], epsilon, graph)[0]
            k = norm(own / "k_layernorm", k[None], epsilon, graph)[0]
        return q, k, v

    def _sequence(self, rank: int, prompt: Prompt, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend over one sequence. After `end` tokens, k[:end] and v[:end] are the KV cache."""
        length, heads = len(prompt.ids), q.shape[1]
        q, k = (positions.rotate(x, prompt, self.config, self.graph) for x in (q, k))
        k, v = self.module.rounded(rank, torch.stack([k, v], 1)).unbind(1)
        slopes = positions.alibi_slopes(self.config, self.graph)[rank * heads : (rank + 1) * heads]
        scale = 1 / (self.graph.head_size**0.5 * self.graph.q_scaling)
        step = max(1, _SCORES_AT_ONCE // (heads * length))
        cap = self.graph.caps.get("attention")
        starts = [*range(0, length, step), *range(length, len(prompt.fed))]
        return torch.cat(
            [
                attend(q[start:end], k[:end], v[:end], scale, slopes, self.window, cap)
                for start, end in zip(starts, [*starts[1:], len(prompt.fed)], strict=True)
            ]
        )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    slopes: Tensor,
    window: int | None,
    cap: float | None,
) -> Tensor:
    """softmax(scale * q @ k.T + slope * key position) @ v, where q is the cache's last tokens.

    Neighbouring query heads share a KV head. A query sees `window` keys, itself included.
    """
    scores = torch.einsum("qkgd,skd->kgqs", q.unflatten(1, (k.shape[1], -1)), k) * scale
    scores, places = soft_capped(scores, cap), torch.arange(len(k))
    scores += slopes.view(k.shape[1], -1, 1, 1) * places
    age = places[-len(q) :, None] - places
    scores.masked_fill_((age < 0) | (age >= (window or len(k))), -torch.inf)
    return torch.einsum("kgqs,skd->qkgd", scores.softmax(-1), v).flatten(1)


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return x.div_(cap).tanh_().mul_(cap) if cap else x
