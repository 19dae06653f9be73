"""Makes a transformers model round its activations and KV cache as a quantized runtime does."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor

from llmconv.errors import InputError
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.structure import attention_of, name_of
from llmconv.validate.stored.decoded import Decoded


@contextmanager
def rounding_activations(model: StreamedModel, weights: Decoded) -> Iterator[None]:
    def round_input(module: str, _: Any, arguments: tuple[Tensor]) -> Tensor:
        return weights.rounded(module, arguments[0].flatten(0, -2)).view_as(arguments[0])

    def attend(original: Any, attention: Any, q: Tensor, *rest: Any, **named: Any) -> Any:
        def cached(part: str, states: Tensor) -> Tensor:
            by_token, name = states.transpose(1, 2), f"{names[attention]}.{part}_proj.{part}_scale"
            rounded = weights.rounded(name, by_token.flatten(0, 1))
            return rounded.view(by_token.shape).transpose(1, 2)

        k, v, *more = rest
        return original(attention, q, cached("k", k), cached("v", v), *more, **named)

    attentions = list(filter(None, map(attention_of, model.layers)))
    names = {attention: name_of(attention, model.module) for attention in attentions}
    with ExitStack() as hooks:
        for name, module in model.module.named_modules():
            if weights.holds_codes(f"{name}.weight"):
                hooks.enter_context(module.register_forward_pre_hook(partial(round_input, name)))
        if weights.scheme.kv_cache:
            family = sys.modules[type(attentions[0]).__module__]
            if not hasattr(family, "eager_attention_forward"):
                raise InputError(
                    "a quantized KV cache cannot be simulated in this family's attention",
                    fix="validate the running server with --url",
                )
            rounding = partial(attend, family.eager_attention_forward)
            hooks.enter_context(mock.patch.object(family, "eager_attention_forward", rounding))
        yield
