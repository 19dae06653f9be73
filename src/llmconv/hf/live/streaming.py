"""A transformers model whose layers load their weights as they run, and drop them afterwards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from llmconv.files.documents import Json
from llmconv.hf.live.loading import load_config, unusable
from llmconv.hf.live.structure import decoder_layers
from llmconv.hf.live.weights import TORCH_DTYPES, Weights


class StreamedModel:
    """Build it, let PEFT wrap `module` if there is an adapter, then call `stream`."""

    def __init__(
        self,
        config: Json,
        where: str,
        weights: Weights,
        tied: bool,
        dtype: str = "float32",
        fused: bool = False,
    ) -> None:
        self.weights = weights
        self.device = torch.device("cpu")
        self.module = skeleton(config, where, tied, dtype, fused)
        self.layers = decoder_layers(self.module)
        self.shapes = {
            name: tuple(parameter.shape)
            for name, parameter in self.module.named_parameters(remove_duplicate=False)
        }
        self._streamed = {parameter: name for name, parameter in self.module.named_parameters()}
        self._spare: list[torch.Tensor] = []
        self._held: set[nn.Parameter] = set()

    def keep(self, parameters: Iterable[nn.Parameter]) -> None:
        """These have values of their own now, and stay in memory."""
        for parameter in parameters:
            self._streamed.pop(parameter, None)

    def stream(self, device: str) -> None:
        for parameter in self._streamed:
            parameter.data = parameter.new_empty(0)
        self.device = torch.device(device)
        self.module.to(self.device).eval()
        for unit in self._units(self.module):
            self._load_when_called(unit)

    @contextmanager
    def loaded(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        wanted = [p for p in parameters if p in self._streamed and p not in self._held]
        # Reusing the last layer's memory halves the time of a pass; other sizes are freed first.
        spare, self._spare = self._spare, []
        buffers = [_take(spare, self.shapes[self._streamed[parameter]]) for parameter in wanted]
        if wanted:
            spare.clear()
        self._held.update(wanted)
        try:
            for parameter, buffer in zip(wanted, buffers, strict=True):
                name = self._streamed[parameter]
                values = torch.empty(self.shapes[name]) if buffer is None else buffer
                self.weights.fill(name, values)
                parameter.data = values.to(self.device, parameter.dtype)
                spare.append(values)
            yield
        finally:
            for parameter in wanted:
                parameter.data = parameter.new_empty(0)
            self._held.difference_update(wanted)
            self._spare = spare

    def release(self) -> None:
        self._spare = []

    def _units(self, module: nn.Module) -> Iterator[nn.Module]:
        """Each decoder layer; and outside them, each module that uses weights directly."""
        if module in set(self.layers) or _uses_weights(module):
            yield module
        else:
            for child in module.children():
                yield from self._units(child)

    def _load_when_called(self, unit: nn.Module) -> None:
        forward = unit.forward

        def forward_loaded(*arguments: Any, **keywords: Any) -> Any:
            with self.loaded(unit.parameters()):
                return forward(*arguments, **keywords)

        unit.forward = forward_loaded


def _take(spare: list[torch.Tensor], shape: tuple[int, ...]) -> torch.Tensor | None:
    index = next((index for index, buffer in enumerate(spare) if buffer.shape == shape), None)
    return None if index is None else spare.pop(index)


def _uses_weights(module: nn.Module) -> bool:
    # PEFT's wrappers read their base layer's weight without calling it.
    is_wrapper = type(module).__module__.startswith("peft.")
    return is_wrapper or next(module.parameters(recurse=False), None) is not None


def skeleton(
    config: Json, where: str, tied: bool = False, dtype: str = "float32", fused: bool = False
) -> Any:
    """The model's modules, with weights that are zero and take no memory."""
    loaded = load_config(config | {"tie_word_embeddings": tied}, where)
    # In transformers 4.57, eager Falcon adds ALiBi twice, and SDPA GPT-2 ignores its scaling flags.
    attention: str | None = (
        "sdpa" if config["model_type"] == "falcon" and config.get("alibi") else "eager"
    )
    if fused and config["model_type"] != "gpt2":
        attention = None  # transformers' own choice, which is SDPA wherever it can be
    try:
        with init_empty_weights(include_buffers=False):
            model = transformers.AutoModelForCausalLM.from_config(
                loaded,
                attn_implementation=attention,
                dtype=TORCH_DTYPES[dtype],
                trust_remote_code=False,
            )
    except Exception as error:  # each model class has its own errors
        raise unusable(where, error) from error
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False)):
            # Zeros that take no memory until written. Unlike meta tensors, they are real to PEFT.
            zeros = torch.from_numpy(np.zeros(meta.numel() * meta.element_size(), np.uint8))
            setattr(module, name, nn.Parameter(zeros.view(meta.dtype).view(meta.shape), False))
    if tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    return model
