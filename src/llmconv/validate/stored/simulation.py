"""Makes a transformers model round its activations and KV cache as a quantized runtime does."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from llmconv.errors import InputError
from llmconv.hf.live.experts import matrices_in, takes_one_expert_at_a_time
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.structure import attention_of, live_namer, name_of
from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.headers import USE_A_SERVER


@contextmanager
def rounding_activations(model: StreamedModel, weights: Decoded) -> Iterator[None]:
    with ExitStack() as hooks:
        if weights.rounds_inputs:
            _round_inputs(model, weights, hooks)
        if weights.scheme.kv_cache:
            _round_cache(model, weights, hooks)
        yield


def _round_inputs(model: StreamedModel, weights: Decoded, hooks: ExitStack) -> None:
    def round_input(stored: str, _: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, *rest = arguments
        return weights.rounded(stored, x.reshape(-1, x.shape[-1])).view(x.shape), *rest

    live_name = live_namer(model.module)
    stored_as = {
        matrix: name.removesuffix(".weight")
        for name in weights.matrices
        for matrix in matrices_in(live_name(name), ())
    }
    experts: dict[tuple[str, int], list[str]] = {}  # by stack and expert
    for name, shape in model.shapes.items():
        module = model.module.get_submodule(name.rpartition(".")[0])
        parts = matrices_in(name, shape)
        for matrix in filter(stored_as.__contains__, parts):
            if len(shape) == 3 and takes_one_expert_at_a_time(module):
                place = name, parts[matrix].rows.start // shape[1]
                experts.setdefault(place, []).append(stored_as[matrix])
            elif isinstance(module, nn.Linear):
                hook = partial(round_input, stored_as[matrix])
                hooks.enter_context(module.register_forward_pre_hook(hook))
            elif not isinstance(module, nn.Embedding):
                raise _cannot_simulate(f"the quantized inputs of {matrix}")

    def load_expert(load: Any, stack: nn.Parameter, expert: int) -> Any:
        matrix, modules = load(stack, expert), experts.get((model.name_of(stack), expert))
        return _Expert(matrix, modules, weights) if modules else matrix

    hooks.enter_context(mock.patch.object(model, "_expert", partial(load_expert, model._expert)))


@dataclass(frozen=True)
class _Expert:
    """Stands in for an expert's part of a stack, which has no module of its own to hook."""

    matrix: Tensor
    modules: Sequence[str]  # its gate and up projections, or its down projection
    weights: Decoded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or len(args) != 2 or kwargs:
            raise _cannot_simulate("the quantized inputs of this family's experts")
        x, own = args
        parts = zip(own.modules, own.matrix.chunk(len(own.modules)), strict=True)
        return torch.cat([func(own.weights.rounded(name, x), part) for name, part in parts], -1)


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
