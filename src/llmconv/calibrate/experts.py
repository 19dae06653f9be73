"""Watch what each expert of a layer reads during calibration."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llmconv.hf.live.streaming import StreamedModel
from llmconv.quantize.statistics import InputStatistics, LayerStatistics
from llmconv.quantize.types import EXPERT_ACTIVATION, EXPERT_INPUT, LinearGroup

_MODULE_OF_AN_EXPERT = re.compile(r"(?:.*\.)?experts\.(\d+)\.(\w+)")
_LAST_MATRICES = ("down_proj", "w2", "output_linear.weight")
_SECOND_READERS = ("up_proj", "w3")  # of an input that the gate's module has read, if there is one
_MOST_TOKENS = 8192  # of one expert; more would hardly change its Hessian
# An expert that few tokens reach also learns from the inputs of the others, which have the same
# large channels. Together, those count as this many tokens for each of its inputs.
_BORROWED_TOKENS = 0.25


class ExpertInputs:
    """Collects one layer's statistics for its experts.

    Runtimes use one input scale for all experts, so the peaks are shared. Hessians are by expert.
    They would not fit in memory together, so the inputs wait in the file `spill`, if there is one.
    """

    def __init__(self, found: LayerStatistics, spill: IO[bytes] | None) -> None:
        self._found, self._spill = found, spill
        self._stored: dict[tuple[str, int | None], list[tuple[int, int]]] = defaultdict(list)
        self._device = torch.device("cpu")
        if spill:
            spill.seek(0)
            found.of_expert = self._statistics

    @contextmanager
    def watching(self, live: StreamedModel, layer: Any) -> Iterator[None]:
        """Experts may be modules of their own, or slices of a stack that `linear` is called on."""
        load, linear, waiting = live.values_of, functional.linear, list[tuple[str, int]]()
        self._device = live.device

        def load_slice(parameter: Any, shape: tuple[int, ...], first_row: int = 0) -> Tensor:
            name = live.name_of(parameter)
            is_expert = len(live.shapes[name]) == 3 and len(shape) == 2
            waiting[:] = [(name, first_row // shape[0])] if is_expert else []
            return load(parameter, shape, first_row)

        def multiply(x: Tensor, *rest: Any, **named: Any) -> Tensor:
            if waiting:
                self._add(*waiting.pop(), None, (x,))
            return linear(x, *rest, **named)

        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(live, "values_of", load_slice))
            patches.enter_context(mock.patch.object(functional, "linear", multiply))
            for name, module in layer.named_modules():
                if expert := _MODULE_OF_AN_EXPERT.fullmatch(name):
                    siblings = dict(layer.get_submodule(name.rpartition(".")[0]).named_children())
                    is_second = expert[2] in _SECOND_READERS and siblings.keys() & {
                        "gate_proj",
                        "w1",
                    }
                    if isinstance(module, torch.nn.Linear) and not is_second:
                        hook = partial(self._add, name, int(expert[1]))
                        patches.enter_context(module.register_forward_pre_hook(hook))
            yield

    def _add(self, matrix: str, expert: int, _: Any, arguments: tuple[Tensor, ...]) -> None:
        kind = EXPERT_ACTIVATION if matrix.endswith(_LAST_MATRICES) else EXPERT_INPUT
        shared, x = (
            self._found.inputs.setdefault(kind, InputStatistics()),
            arguments[0].flatten(0, -2),
        )
        if not len(x):
            return
        shared.peak = max(float(x.abs().max()), shared.peak)  # this order keeps a NaN
        stored = self._stored[kind, expert]
        if self._spill and sum(tokens for _, tokens in stored) < _MOST_TOKENS:
            stored.append((self._spill.tell(), len(x)))
            self._spill.write(x.contiguous().cpu().numpy().data)
            if kind == EXPERT_INPUT:
                shared.add_to_hessian(x[::4])

    def _statistics(self, group: LinearGroup) -> InputStatistics:
        assert self._spill is not None
        shared, (_, width) = (
            self._found.inputs[group.input_module],
            next(iter(group.shapes.values())),
        )
        own = InputStatistics(shared.peak, torch.zeros(width, width, device=self._device))
        if shared.hessian is not None:
            own.tokens = min(_BORROWED_TOKENS * width, shared.tokens)
            own.hessian = shared.hessian * (own.tokens / shared.tokens)
        for offset, tokens in self._stored[group.input_module, group.expert]:
            x = np.empty((tokens, width), np.float32)
            self._spill.seek(offset)
            x.data.cast("B")[:] = self._spill.read(x.nbytes)
            own.add_to_hessian(torch.from_numpy(x).to(self._device))
        return own
