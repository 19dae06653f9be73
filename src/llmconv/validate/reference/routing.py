"""Records which experts each token goes to, and makes later runs choose the same ones.

When two experts score almost alike, rounding decides between them, and the output jumps. So two
correct programs agree only if they route alike. The routers' weights are compared separately.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from llmconv.hf.live.structure import routers_of
from llmconv.weights.dtypes import Array

_FREE = -1  # padding, or a choice that is not recorded yet
_PICKS = ("topk", "max")  # Phi-MoE picks with max, and then masks the scores far below its pick
_MASKS = ("gt", "__gt__", "lt", "__lt__")


@dataclass
class Routing:
    """The routers' choices, by prompt: [layers, fed tokens, choices]. The first run fills them in.

    A token's choices are all that a layer's routers decide, in order. Most pick only the experts.
    DeepSeek's picks groups of experts first.
    """

    chosen: dict[int, Array] = field(default_factory=dict)
    # If set, a choice is flipped wherever the relative gap to the next expert is below this.
    tipped_within: float = 0


@contextmanager
def routed(
    layers: Any, routing: Routing | None, batch: Sequence[int], spans: Sequence[range]
) -> Iterator[None]:
    """Record or replay the choice of experts. `spans` locate each prompt in its padded row.

    Enter this before `in_parts`, so that a router sees each part of a long prompt by itself.
    """
    if routing is None:
        yield
        return
    width = max((chosen.shape[2] for chosen in routing.chosen.values()), default=0)
    table = torch.full((len(layers), len(batch), max(span.stop for span in spans), width), _FREE)
    for row, (index, span) in enumerate(zip(batch, spans, strict=True)):
        if index in routing.chosen:
            table[:, row, span.start : span.stop] = torch.from_numpy(routing.chosen[index])
    modes = [_Steering(choices, routing.tipped_within) for choices in table]
    with ExitStack() as hooks:
        for mode, layer in zip(modes, layers, strict=True):
            for router in routers_of(layer):
                steered = partial(mode.run, router.forward)
                hooks.enter_context(mock.patch.object(router, "forward", steered))
        yield
    if width := max((mode.choices.shape[2] for mode in modes), default=0):
        table = torch.stack([_widened(mode.choices, width) for mode in modes]).short()
        for row, (index, span) in enumerate(zip(batch, spans, strict=True)):
            routing.chosen.setdefault(index, table[:, row, span.start : span.stop].numpy())


def _widened(choices: Tensor, width: int) -> Tensor:
    missing = width - choices.shape[2]
    return functional.pad(choices, (0, missing), value=_FREE) if missing > 0 else choices


class _Steering(TorchFunctionMode):
    """Intercepts the decisions of one layer's routers, which see consecutive runs of tokens."""

    def __init__(self, choices: Tensor, tipped_within: float) -> None:
        super().__init__()
        self.choices, self._tipped_within = choices, tipped_within  # [batch, tokens, choices]
        self._runs: dict[object, slice] = {}  # by router: the tokens that it was last given
        self._columns: dict[tuple[object, int], slice] = {}  # by router, and decision in turn

    def run(self, router: Any, *arguments: Any, **keywords: Any) -> Any:
        states = next(iter((*arguments, *keywords.values())))
        seen = self._runs[router].stop if router in self._runs else 0
        self._runs[router] = slice(seen, seen + states.shape[:-1].numel() // len(self.choices))
        self._router, self._decisions, self._scores = router, 0, None
        with self:
            return router(*arguments, **keywords)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in _MASKS and args[0].is_floating_point() and result.shape == self._scores:
            return self._followed(result.long(), 2).bool()
        if name not in _PICKS or not isinstance(result, tuple) or not args[0].is_floating_point():
            return result
        scores, own = args[0], result[1]
        by_score = own.reshape(*scores.shape[:-1], -1)
        picks, self._scores = self._followed(by_score, scores.shape[-1]), scores.shape
        if self._tipped_within and scores.ndim == 2 and picks.shape[-1] < scores.shape[-1]:
            _tip(picks, scores, self._tipped_within)
        return type(result)((scores.gather(-1, picks).view(own.shape), picks.view(own.shape)))

    def _followed(self, own: Tensor, options: int) -> Tensor:
        """Return the recorded decision in place of the router's own. Record it if there is none."""
        run, key = self._runs[self._router], (self._router, self._decisions)
        self._decisions += 1
        if run.stop > self.choices.shape[1]:  # a layer that runs several times chooses freely
            return own
        by_token = own.reshape(len(self.choices), run.stop - run.start, -1).cpu()
        first = max((columns.stop for columns in self._columns.values()), default=0)
        columns = self._columns.setdefault(key, slice(first, first + by_token.shape[2]))
        self.choices = _widened(self.choices, columns.stop)
        recorded = self.choices[:, run, columns]
        # A subject with fewer experts than the reference cannot follow every choice.
        recorded.copy_(torch.where((recorded == _FREE) | (recorded >= options), by_token, recorded))
        return recorded.reshape(own.shape).to(own.device, copy=True)


def _tip(picks: Tensor, scores: Tensor, within: float) -> None:
    """Swap the weakest pick for the best of the rest, wherever the two nearly tie."""
    are_probabilities = scores.min() >= 0 and torch.allclose(scores.sum(-1), scores.new_ones(1))
    logits = scores.clamp_min(1e-30).log() if are_probabilities else scores
    best_other = logits.scatter(-1, picks, -torch.inf).max(-1, keepdim=True)
    weakest = logits.gather(-1, picks).min(-1, keepdim=True)
    open_ones = logits.where(logits.isfinite(), torch.nan)  # a router may rule out whole groups
    spread = (open_ones - open_ones.nanmean(-1, keepdim=True)).abs().nan_to_num()
    is_near = weakest.values - best_other.values < within * spread.amax(-1, keepdim=True)
    kept = picks.gather(-1, weakest.indices)
    picks.scatter_(-1, weakest.indices, torch.where(is_near, best_other.indices, kept))
