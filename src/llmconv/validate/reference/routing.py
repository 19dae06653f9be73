"""Records which experts each token goes to, and makes later runs choose the same ones.

When two experts score almost alike, rounding decides between them, and the output jumps. So two
correct programs agree only if they route alike. The routers' weights are compared separately.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from llmconv.hf.live.structure import mlp_of
from llmconv.weights.dtypes import Array

_FREE = -1  # padding, or a token whose choice is not recorded yet


@dataclass
class Routing:
    """The chosen experts, by prompt: [layers, fed tokens, top_k]. The first run fills them in."""

    top_k: int
    chosen: dict[int, Array] = field(default_factory=dict)
    # If set, a choice is flipped wherever the relative gap to the next expert is below this.
    tipped_within: float = 0


@contextmanager
def routed(
    layers: Any, routing: Routing | None, batch: Sequence[int], spans: Sequence[range]
) -> Iterator[None]:
    """Record or replay the choice of experts. `spans` locate each prompt in its padded row."""
    if routing is None:
        yield
        return
    length = max(span.stop for span in spans)
    table = torch.full((len(layers), len(batch), length, routing.top_k), _FREE)
    for row, (index, span) in enumerate(zip(batch, spans, strict=True)):
        if index in routing.chosen:
            table[:, row, span.start : span.stop] = torch.from_numpy(routing.chosen[index])
    with ExitStack() as hooks:
        for choices, layer in zip(table, layers, strict=True):
            mlp, mode = mlp_of(layer), _Steering(choices, routing.tipped_within)
            assert mlp is not None
            hooks.enter_context(mlp.register_forward_pre_hook(mode.start))
            hooks.enter_context(mlp.register_forward_hook(mode.stop, always_call=True))
        yield
    for row, (index, span) in enumerate(zip(batch, spans, strict=True)):
        routing.chosen.setdefault(index, table[:, row, span.start : span.stop].short().numpy())


class _Steering(TorchFunctionMode):
    """Intercepts topk in one layer's mixture, which sees consecutive runs of tokens in order."""

    def __init__(self, choices: Tensor, tipped_within: float) -> None:
        super().__init__()
        self._choices, self._tipped_within, self._seen = choices, tipped_within, 0
        self._active = ExitStack()

    def start(self, *_: object) -> None:
        self._active.enter_context(self)

    def stop(self, *_: object) -> None:
        self._active.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") != "topk":
            return result
        scores, own = args[0], result.indices
        batch, _, top_k = self._choices.shape
        run = self._choices[:, self._seen : self._seen + len(own) // batch]
        self._seen += run.shape[1]
        run.copy_(torch.where(run == _FREE, own.view(run.shape).cpu(), run))
        picks = run.reshape(own.shape).to(own.device, copy=True)
        if self._tipped_within and top_k < scores.shape[-1]:
            _tip(picks, scores, self._tipped_within)
        return scores.gather(-1, picks), picks


def _tip(picks: Tensor, scores: Tensor, within: float) -> None:
    """Swap the last pick for the best of the rest, wherever the two nearly tie."""
    are_probabilities = scores.min() >= 0 and torch.allclose(scores.sum(-1), scores.new_ones(1))
    logits = scores.clamp_min(1e-30).log() if are_probabilities else scores
    best_other = logits.scatter(-1, picks, -torch.inf).max(-1)
    gap = logits.gather(-1, picks[:, -1:])[:, 0] - best_other.values
    size = (logits - logits.mean(-1, keepdim=True)).abs().amax(-1)
    picks[:, -1] = torch.where(gap < within * size, best_other.indices, picks[:, -1])
