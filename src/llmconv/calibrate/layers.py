"""Collect calibration statistics layer by layer, so that memory does not grow with depth."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle, islice
from math import isfinite
from typing import Any

import torch
import transformers
from greenlet import getcurrent, greenlet
from torch import Tensor

from llmconv.calibrate.experts import ExpertInputs
from llmconv.errors import InputError
from llmconv.hf.live.loaded import LoadedTensors, LoadedWeights
from llmconv.hf.live.loading import quietly, readable_config
from llmconv.hf.live.streaming import StreamedModel, skeleton
from llmconv.hf.model import Model
from llmconv.quantize.statistics import InputStatistics, LayerStatistics
from llmconv.quantize.types import LinearGroup
from llmconv.schemes import Scheme
from llmconv.weights.torch_io import require_device

_BATCH_TOKENS = 2048


class _Batch:
    """A batch's forward pass through the whole model, which `_pause` stops after each layer.

    The model's own loop runs, so each layer gets all that it would from the layers before it.
    """

    def __init__(self, live: StreamedModel, samples: list[Sequence[int]], with_cache: bool) -> None:
        length = max(map(len, samples))
        # Padding on the right needs no mask: no earlier position can see it. An expert's inputs
        # cannot be traced back to their positions, so the padding is more of the same text.
        ids = torch.tensor([list(islice(cycle(s), length)) for s in samples], device=live.device)
        lengths = torch.tensor(list(map(len, samples)), device=live.device)
        self.is_real = torch.arange(length, device=live.device) < lengths[:, None]
        self.cache_peak = 0.0  # of the latest layer's keys and values
        cache = transformers.DynamicCache()
        cache.update = self._see_cache
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        caching = {"use_cache": with_cache, "past_key_values": cache if with_cache else None}
        self._forward = greenlet(partial(live.module, **inputs, **caching))

    def run_next_layer(self) -> None:
        self._forward.switch()

    def close(self) -> None:
        """End the pass where it is. The logits are never needed."""
        self._forward.throw()

    def _see_cache(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Record the peak, and store nothing."""
        peaks = (part.abs().amax((1, 3))[self.is_real].max() for part in (keys, values))
        self.cache_peak = float(max(peaks))
        return keys, values


def _pause(*_: Any) -> None:
    """A module's hook that returns from `run_next_layer`."""
    getcurrent().parent.switch()


def measure_layers(
    model: Model,
    samples: Sequence[Sequence[int]],
    groups: Sequence[Sequence[LinearGroup]],
    scheme: Scheme,
    device: str,
) -> Iterator[LayerStatistics]:
    """Yield each layer's input statistics, as the scheme needs them, computed in float32."""
    require_device(device)
    with quietly():
        module = skeleton(readable_config(model.config, model.config_label), model.config_label)
        weights = LoadedWeights(LoadedTensors(model.weights, module))
        live = StreamedModel(module, weights).stream(device)
    # Pausing before the next layer frees this one's input.
    for layer in live.layers[1:]:
        layer.register_forward_pre_hook(_pause)
    live.layers[-1].register_forward_hook(_pause)
    with tempfile.TemporaryFile() as spill, ExitStack() as passes:
        batches = [
            passes.enter_context(closing(_Batch(live, batch, bool(scheme.kv_cache))))
            for batch in _batched(samples)
        ]
        for number, (layer, own) in enumerate(zip(live.layers, groups, strict=True)):
            statistics, watching = LayerStatistics(), ExitStack()
            if any(group.expert is not None for group in own):
                experts = ExpertInputs(statistics, spill if scheme.needs_hessians else None)
                watching.enter_context(experts.watching(live, layer))
            with quietly(), watching:
                for batch in batches:
                    _run(layer, batch, own, scheme, statistics)
            _check(statistics, own, model, number)
            yield statistics


def _check(found: LayerStatistics, groups: Sequence[LinearGroup], model: Model, layer: int) -> None:
    if not all(isfinite(inputs.peak) for inputs in found.inputs.values()):
        raise InputError(
            f"{model.folder.label} computes NaN or infinite values in or before layer {layer}",
            cause="the training run diverged, or a file is damaged",
            fix="use an earlier checkpoint, or fetch the model again",
        )
    for group in groups:
        if group.input_module not in found.inputs:
            raise InputError(
                f"calibration saw no input of {next(iter(group.shapes))}",
                cause="text does not reach that module, or transformers does not run it by itself",
                fix="choose a scheme that needs no calibration; `llmconv merge --help` lists them",
            )


def _batched(samples: Sequence[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    """Yield batches of samples of similar length, to waste little on padding."""
    group: list[Sequence[int]] = []
    for sample in sorted(samples, key=len):
        if group and (len(group) + 1) * len(sample) > _BATCH_TOKENS:
            yield group
            group = []
        group.append(sample)
    yield group


def _run(
    layer: Any, batch: _Batch, groups: Sequence[LinearGroup], scheme: Scheme, found: LayerStatistics
) -> None:
    """Run a batch through its next layer, and add to the statistics in `found`."""
    seen: list[tuple[Tensor, InputStatistics]] = []

    def measure(name: str, _: Any, arguments: tuple[Tensor, ...]) -> None:
        for earlier, statistics in seen:
            if earlier is arguments[0]:
                found.inputs[name] = statistics
                return
        statistics = found.inputs.setdefault(name, InputStatistics())
        seen.append((arguments[0], statistics))
        x, is_real = arguments[0].flatten(0, -2), batch.is_real.flatten()
        x = x[is_real] if len(x) == len(is_real) and not is_real.all() else x
        lowest, highest = map(float, x.aminmax())
        statistics.peak = max(-lowest, highest, statistics.peak)  # this order keeps a NaN
        if scheme.needs_hessians:
            statistics.add_to_hessian(x)

    with ExitStack() as hooks:
        for name in (group.input_module for group in groups if group.expert is None):
            hook = partial(measure, name)
            hooks.enter_context(layer.get_submodule(name).register_forward_pre_hook(hook))
        batch.run_next_layer()
    found.cache_peak = max(found.cache_peak, batch.cache_peak)
