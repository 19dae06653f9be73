"""Runs a checkpoint on the CPU in float32, rank by rank, with TensorRT-LLM's semantics.

It reads only the written files, a block of rows at a time. Sequences are packed, as TensorRT-LLM
packs them. Their continuations are known in advance, so each layer takes the prompt and then
decodes token by token through its KV cache before the next layer's weights are read.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.validate.executor.positions import alibi_slopes, rotate
from llmconv.validate.golden.trace import Prompt, site_of
from llmconv.weights.source import TensorSource
from llmconv.weights.torch_io import read_tensor

_TANH_GELU = partial(functional.gelu, approximate="tanh")  # there is no other kind
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(
        ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "openai-gelu"), _TANH_GELU
    ),
    **dict.fromkeys(("relu2", "squared-relu"), lambda x: x.relu().square()),
    "relu": functional.relu,
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_QK_NORM_EPSILON = 1e-5
_WEIGHTS_AT_ONCE = 1 << 22
_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Shard:
    """One rank's tensors under a prefix."""

    source: TensorSource
    prefix: str = ""

    def vector(self, name: str) -> Tensor:
        return read_tensor(self.source, self.prefix + name).float()

    def row_blocks(self, name: str) -> Iterator[tuple[range, Tensor]]:
        info = self.source.tensors[self.prefix + name]
        step = max(1, _WEIGHTS_AT_ONCE // info.columns)
        for start in range(0, info.rows, step):
            rows = range(start, min(start + step, info.rows))
            yield rows, read_tensor(self.source, self.prefix + name, rows).float()


class Executor:
    def __init__(self, config: CheckpointConfig, ranks: Sequence[TensorSource]) -> None:
        self.config, self.graph, self.ranks = config, graph_of(config), ranks
        self.windows = config.windows
        self.slopes = alibi_slopes(config, self.graph)

    def run(
        self, prompts: Sequence[Prompt], observe: Callable[[int, Tensor], None] = lambda *_: None
    ) -> tuple[Tensor, ...]:
        """Each prompt's logits at its scored positions, with the vocabulary's padding."""
        config, graph, tp = self.config, self.graph, self.config.mapping.tp_size
        stages = [self.ranks[start : start + tp] for start in range(0, len(self.ranks), tp)]
        positions = [self.positions(prompt) for prompt in prompts]

        ids = torch.tensor([token for prompt in prompts for token in prompt.fed])
        states = [x * graph.embedding_scale for x in self.embed(stages[0], "vocab_embedding", ids)]
        if graph.position_table:
            rows = self.embed(stages[0], "position_embedding", torch.cat(positions))
            states = [x + row for x, row in zip(states, rows, strict=True)]
        observe(0, states[0])

        for stage, sources in enumerate(stages):
            for index, layer in enumerate(config.layers_of_stage(stage)):
                shards = [Shard(source, f"transformer.layers.{index}.") for source in sources]
                attend = partial(self.attention, layer, prompts, positions)
                states, attention, mlp = self.block(shards, states, attend)
                observe(site_of(layer, "attention"), attention)
                observe(site_of(layer, "mlp"), mlp)

        scored = torch.cat([torch.arange(len(p.fed)) >= p.scored.start for p in prompts])
        parts = []
        for source, x in zip(stages[-1], states, strict=True):
            x = x[scored]
            if graph.final_norm:
                x = self.norm(Shard(source), "transformer.ln_f", x, graph.final_epsilon)
            parts.append(self.linear(Shard(source), "lm_head", x, graph.head_bias))
        logits = torch.cat(parts, dim=-1)
        logits *= config.output_multiplier_scale / config.mup_width_multiplier
        return torch.split(logits, [len(prompt.scored) for prompt in prompts])

    def block(
        self,
        shards: list[Shard],
        states: list[Tensor],
        attend: Callable[[int, Shard, Tensor], Tensor],
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Every rank keeps its own copy of the hidden state, and uses its own copy of each norm."""
        graph = self.graph

        def normed(name: str, inputs: list[Tensor], epsilon: float) -> list[Tensor]:
            return [self.norm(s, name, x, epsilon) for s, x in zip(shards, inputs, strict=True)]

        def attention(inputs: list[Tensor]) -> list[Tensor]:
            heads = [attend(rank, shards[rank], x) for rank, x in enumerate(inputs)]
            return self.all_reduce(shards, "attention.dense", heads, graph.dense_bias)

        def mlp(inputs: list[Tensor]) -> list[Tensor]:
            inner = [self.expand(shard, x) for shard, x in zip(shards, inputs, strict=True)]
            return self.all_reduce(shards, "mlp.proj", inner, graph.mlp_bias)

        def add(inputs: list[Tensor], branch: list[Tensor]) -> list[Tensor]:
            return [x + graph.residual_scale * y for x, y in zip(inputs, branch, strict=True)]

        if graph.block == "post_norm":
            attended = attention(states)
            states = normed("input_layernorm", add(states, attended), graph.attention_epsilon)
            fed = mlp(states)
            return (
                normed("post_layernorm", add(states, fed), graph.mlp_epsilon),
                attended[0],
                fed[0],
            )
        inputs = normed("input_layernorm", states, graph.attention_epsilon)
        attended = attention(inputs)
        after = add(states, attended)
        if graph.mlp_norm:
            inputs = normed(
                graph.mlp_norm, states if graph.block == "parallel" else after, graph.mlp_epsilon
            )
        fed = mlp(inputs)
        return add(after, fed), attended[0], fed[0]

    def attention(
        self,
        layer: int,
        prompts: Sequence[Prompt],
        positions: list[Tensor],
        rank: int,
        shard: Shard,
        x: Tensor,
    ) -> Tensor:
        graph, tp = self.graph, self.config.mapping.tp_size
        heads, kv_heads = graph.heads // tp, -(-graph.kv_heads // tp)
        qkv = self.linear(shard, "attention.qkv", x, graph.qkv_bias).unflatten(
            -1, (-1, graph.head_size)
        )
        if graph.qk_norm and heads == kv_heads:
            q, k, v = qkv.unflatten(1, (heads, 3)).unbind(2)
        else:
            q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=1)
        if graph.qk_norm:
            q = self.norm(shard, "attention.q_layernorm", q, _QK_NORM_EPSILON)
            k = self.norm(shard, "attention.k_layernorm", k, _QK_NORM_EPSILON)
        window = self.windows[layer % len(self.windows)] if self.windows else None
        slopes = None if self.slopes is None else self.slopes[rank * heads : (rank + 1) * heads]

        outputs, start = [], 0
        for prompt, places in zip(prompts, positions, strict=True):
            length, span = len(prompt.ids), slice(start, start + len(prompt.fed))
            start = span.stop
            queries, keys = (rotate(t[span], places, length, self.config, graph) for t in (q, k))
            key_cache, value_cache = keys[:length], v[span][:length]
            for first in range(0, length, _QUERIES_AT_ONCE):
                last = min(first + _QUERIES_AT_ONCE, length)
                outputs.append(
                    self.attend(
                        queries[first:last], key_cache[:last], value_cache[:last], window, slopes
                    )
                )
            for step in range(length, len(prompt.fed)):
                key_cache = torch.cat([key_cache, keys[step : step + 1]])
                value_cache = torch.cat([value_cache, v[span][step : step + 1]])
                outputs.append(
                    self.attend(queries[step : step + 1], key_cache, value_cache, window, slopes)
                )
        return torch.cat(outputs)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, slopes: Tensor | None
    ) -> Tensor:
        """The queries are the last tokens of the cache. Neighbouring heads share a KV head."""
        grouped = q.unflatten(1, (k.shape[1], -1))
        scores = torch.einsum("qkgd,skd->kgqs", grouped, k)
        scores /= self.graph.head_size**0.5 * self.graph.q_scaling
        key_places = torch.arange(len(k))
        if slopes is not None:
            scores += slopes.view(k.shape[1], -1, 1, 1) * key_places
        age = key_places[-len(q) :, None] - key_places
        scores.masked_fill_((age < 0) | (age >= (window or len(k))), -torch.inf)
        return torch.einsum("kgqs,skd->qkgd", scores.softmax(-1), v).flatten(1)

    def expand(self, shard: Shard, x: Tensor) -> Tensor:
        graph = self.graph
        inner = self.linear(shard, "mlp.fc", x, graph.mlp_bias)
        if graph.mlp == "swiglu":
            up, gate = inner.chunk(2, dim=-1)
            return up * functional.silu(gate)
        inner = ACTIVATIONS[self.config.hidden_act](inner)
        if graph.mlp == "gated":
            inner *= self.linear(shard, "mlp.gate", x, graph.mlp_bias)
        return inner

    def all_reduce(
        self, shards: list[Shard], name: str, inputs: list[Tensor], bias: bool
    ) -> list[Tensor]:
        early = bias and self.graph.bias_on_every_rank
        total = torch.zeros(())
        for shard, x in zip(shards, inputs, strict=True):
            total = total + self.linear(shard, name, x, early)
        if not bias or early:
            return [total] * len(shards)
        owners = shards[:1] * len(shards) if self.graph.first_rank_bias else shards
        return [total + shard.vector(f"{name}.bias") for shard in owners]

    def embed(self, sources: Sequence[TensorSource], table: str, ids: Tensor) -> list[Tensor]:
        name = f"transformer.{table}.weight"
        by_rows = self.config.use_parallel_embedding and self.config.embedding_sharding_dim == 0
        parts = []
        for rank, source in enumerate(sources):
            info = source.tensors[name]
            part = torch.zeros(len(ids), info.columns)
            for token, row in enumerate((ids - by_rows * rank * info.rows).tolist()):
                if 0 <= row < info.rows:
                    part[token] = read_tensor(source, name, range(row, row + 1))
            parts.append(part)
        if not self.config.use_parallel_embedding:
            return parts
        return [torch.stack(parts).sum(0) if by_rows else torch.cat(parts, dim=-1)] * len(parts)

    def positions(self, prompt: Prompt) -> Tensor:
        return torch.arange(len(prompt.fed))

    def linear(self, shard: Shard, name: str, x: Tensor, bias: bool) -> Tensor:
        out = torch.empty(len(x), shard.source.tensors[f"{shard.prefix}{name}.weight"].rows)
        for rows, weight in shard.row_blocks(f"{name}.weight"):
            out[:, rows.start : rows.stop] = x @ weight.T
        return out.add_(shard.vector(f"{name}.bias")) if bias else out

    def norm(self, shard: Shard, name: str, x: Tensor, epsilon: float) -> Tensor:
        weight = shard.vector(f"{name}.weight")
        if self.graph.rms:
            return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight
        return functional.layer_norm(x, weight.shape, weight, shard.vector(f"{name}.bias"), epsilon)
