"""Limit the memory for a long sequence by having transformers process it in chunks.

Eager attention holds heads x tokens x tokens scores: 8 GB for 32 heads and 8,000 tokens. Each
query's output depends only on the keys before it, so the queries can be processed in chunks.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from llmconv.hf.live.structure import attention_of, mlp_of

TOKENS_AT_ONCE = 1024
SCORES_AT_ONCE = 1 << 24


@contextmanager
def in_parts(layers: Any, length: int) -> Iterator[None]:
    """While these layers run on `length` tokens, split their attention and their MLPs."""
    with ExitStack() as patches:

        def wrap(owner: object, name: str, wrapper: Any) -> None:
            if original := getattr(owner, name, None):
                patches.enter_context(mock.patch.object(owner, name, partial(wrapper, original)))

        if length > TOKENS_AT_ONCE:
            wrap(functional, "scaled_dot_product_attention", _fused_attention)
            for module in {type(attention_of(layer)).__module__ for layer in layers}:
                wrap(sys.modules[module], "eager_attention_forward", _eager_attention)
            for layer in layers:
                wrap(mlp_of(layer), "forward", _mlp)
        yield


def _query_runs(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield slices of the queries, [batch, heads, tokens, size], each with the keys it sees."""
    queries, cached = q.shape[2], k.shape[2] - q.shape[2]
    step = max(1, SCORES_AT_ONCE // (q.shape[0] * q.shape[1] * k.shape[2]))
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        yield slice(start, stop), slice(cached + stop)


def _eager_attention(
    attend: Any,
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *more: Any,
    **named: Any,
) -> tuple[Tensor, None]:
    parts = []
    for run, seen in _query_runs(q, k):
        mask = None if attention_mask is None else attention_mask[..., run, seen]
        states = (q[:, :, run], k[:, :, seen], v[:, :, seen])
        parts.append(attend(module, *states, mask, *more, **named)[0])
    return torch.cat(parts, dim=1), None


def _fused_attention(
    attend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **named: Any,
) -> Tensor:
    parts = []
    for run, seen in _query_runs(q, k):
        mask = attn_mask
        if is_causal:
            places = torch.arange(seen.stop, device=q.device)
            mask = places[run, None] >= places
        elif mask is not None:
            mask = mask.expand(*mask.shape[:-2], q.shape[2], -1)[..., run, seen]
        parts.append(attend(q[:, :, run], k[:, :, seen], v[:, :, seen], attn_mask=mask, **named))
    return torch.cat(parts, dim=2)


def _mlp(forward: Any, x: Tensor, *more: Any, **named: Any) -> Any:
    if more or named:  # other arguments might have to be split by token too
        return forward(x, *more, **named)
    parts = [forward(part.contiguous()) for part in x.split(TOKENS_AT_ONCE, dim=-2)]
    if isinstance(parts[0], tuple):  # a mixture of experts adds its router's logits
        return torch.cat([part[0] for part in parts], dim=-2), *parts[0][1:]
    return torch.cat(parts, dim=-2)
