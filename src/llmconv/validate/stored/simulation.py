"""Makes a transformers model round its activations and KV cache as a quantized runtime does."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.nn import functional

from llmconv.errors import InputError
from llmconv.hf.live.loaded import LoadedTensors
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.structure import attention_of, live_namer, name_of
from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.headers import USE_A_SERVER
from llmconv.validate.stored.places import coded_places
from llmconv.weights.source import Part

_Rounding = Callable[[Tensor], Tensor]


@contextmanager
def rounding_activations(model: StreamedModel, weights: Decoded) -> Iterator[None]:
    with ExitStack() as hooks:
        if weights.rounds_inputs:
            _round_inputs(model, weights, hooks)
        if weights.scheme.kv_cache:
            _round_cache(model, weights, hooks)
        yield


def _round_inputs(model: StreamedModel, weights: Decoded, hooks: ExitStack) -> None:
    loaded = LoadedTensors(weights, model.module, any_experts=True)

    def rounding(name: str, rows: range) -> _Rounding:
        places = coded_places(loaded, Part(name, rows, ()))
        coded = [place.stored for place in places if weights.holds_codes(place.stored)]
        return partial(_rounded, weights, [each.removesuffix(".weight") for each in coded])

    def before_linear(rounded: _Rounding, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return rounded(arguments[0]), *arguments[1:]

    def take_expert(name: str, take: Callable[[int], Tensor], expert: int) -> _Expert:
        height = model.shapes[name][1]
        unrounded.discard(name)
        return _Expert(take(expert), rounding(name, range(expert * height, (expert + 1) * height)))

    def check_all_were_rounded(*_: object) -> None:
        if unrounded:
            raise _cannot_simulate(f"the quantized inputs of {min(unrounded)}")

    unrounded = set()
    for name, origin in loaded.origins.items():
        if weights.matrices.isdisjoint(origin.sources):
            continue
        path, _, attribute = name.rpartition(".")
        module = model.module.get_submodule(path)
        if isinstance(module, nn.Linear):
            hook = partial(before_linear, rounding(name, range(origin.shape[0])))
            hooks.enter_context(module.register_forward_pre_hook(hook))
        elif not isinstance(module, nn.Embedding):
            stack = getattr(module, attribute)
            taking = partial(take_expert, name, stack.entry)
            hooks.enter_context(mock.patch.object(stack, "entry", taking))
            unrounded.add(name)
    hooks.enter_context(model.module.register_forward_hook(check_all_were_rounded))


def _rounded(weights: Decoded, modules: Sequence[str], x: Tensor) -> Tensor:
    """Round the input of stored matrices that run as one. Each keeps count for its own scale."""
    rounded = [weights.rounded(module, x.reshape(-1, x.shape[-1])) for module in modules]
    return rounded[0].view(x.shape) if rounded else x


@dataclass(frozen=True)
class _Expert:
    """Stands in for an expert's part of a stack, which has no module of its own to hook."""

    matrix: Tensor
    rounded: _Rounding

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear:
            raise _cannot_simulate("the quantized inputs of this family's experts")
        x, own, *bias = args
        return func(own.rounded(x), own.matrix, *bias, **kwargs or {})


def _round_cache(model: StreamedModel, weights: Decoded, hooks: ExitStack) -> None:
    live_name = live_namer(model.module)
    stored_as = {live_name(name): name for name in weights.static_scales}
    attentions = list(filter(None, map(attention_of, model.layers)))
    names = {attention: name_of(attention, model.module) for attention in attentions}

    def attend(original: Any, attention: Any, q: Tensor, *rest: Any, **named: Any) -> Any:
        def cached(part: str, states: Tensor) -> Tensor:
            by_token, name = states.transpose(1, 2), f"{names[attention]}.{part}_scale"
            rounded = weights.rounded(stored_as.get(name, name), by_token.flatten(0, 1))
            return rounded.view(by_token.shape).transpose(1, 2)

        k, v, *more = rest
        return original(attention, q, cached("k", k), cached("v", v), *more, **named)

    family = sys.modules[type(attentions[0]).__module__] if attentions else None
    if family is None or not hasattr(family, "eager_attention_forward"):
        raise _cannot_simulate("a quantized KV cache in this family's attention")
    rounding = partial(attend, family.eager_attention_forward)
    hooks.enter_context(mock.patch.object(family, "eager_attention_forward", rounding))


def _cannot_simulate(what: str) -> InputError:
    return InputError(f"validate cannot simulate {what}", fix=USE_A_SERVER)
