"""A transformers model whose modules load their weights as they run, and drop them afterwards.

Large matrices are never loaded whole. A linear layer runs on one block of its rows after another,
and the embedding gets only the rows that its tokens need. The modules' own `forward` still runs.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from llmconv.files.documents import Json
from llmconv.hf.live.experts import LazyStack, takes_one_expert_at_a_time
from llmconv.hf.live.loading import IS_TRANSFORMERS_4, load_config, unusable
from llmconv.hf.live.structure import decoder_layers, stored_buffers, stored_shapes
from llmconv.hf.live.weights import TORCH_DTYPES, Weights
from llmconv.weights.torch_io import row_blocks

_ONE_EXPERT_AT_A_TIME = {"experts_implementation": "eager"}


class StreamedModel:
    """A model that loads each weight only while it is needed.

    Pass in a `skeleton`, let PEFT wrap `module` if there is an adapter, and then call `stream`.
    """

    def __init__(self, module: Any, weights: Weights) -> None:
        self.module, self.weights, self.device = module, weights, torch.device("cpu")
        self.layers = decoder_layers(module)
        self.shapes = stored_shapes(module)
        for name, buffer in stored_buffers(module).items():  # they are small, and stay in memory
            buffer.copy_(weights.load(name, self.shapes[name]))
        self.order_of_use: dict[str, None] = {}  # the parameters that have been needed so far
        self._embedding = module.get_input_embeddings()
        self._streamed = {parameter: name for name, parameter in module.named_parameters()}

    def keep(self, parameters: Iterable[nn.Parameter]) -> None:
        """Stop streaming these parameters. They already hold their values, and stay in memory."""
        for parameter in parameters:
            self._streamed.pop(parameter, None)

    def name_of(self, parameter: nn.Parameter) -> str:
        return str(self._streamed[parameter])

    def is_unloaded(self, parameter: nn.Parameter) -> bool:
        return parameter in self._streamed and not parameter.numel()

    def stream(self, device: str) -> "StreamedModel":
        """Empty the streamed parameters, and make each module load its own when it runs."""
        for parameter in self._streamed:
            parameter.data = parameter.new_empty(0)
        self.device = torch.device(device)
        self.module.to(self.device).eval()
        for unit in _modules_with_weights(self.module):
            unit.forward = partial(self._forward, unit, unit.forward)
        return self

    @contextmanager
    def loaded(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        wanted = list(filter(self.is_unloaded, parameters))
        try:
            for parameter in wanted:
                name = self._streamed[parameter]
                self.order_of_use[name] = None
                parameter.data = self._placed(self.weights.load(name, self.shapes[name]), parameter)
            yield
        finally:
            for parameter in wanted:
                parameter.data = parameter.new_empty(0)

    def _forward(self, unit: Any, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        splits = unit is self._embedding or isinstance(unit, nn.Linear)
        if splits and len(arguments) == 1 and not keywords and self.is_unloaded(unit.weight):
            name = self._streamed[unit.weight]
            if len(list(row_blocks(self.shapes[name]))) > 1:
                self.order_of_use[name] = None
                run = self._look_up if unit is self._embedding else self._multiply
                with self.loaded(p for p in unit.parameters() if p is not unit.weight):
                    return run(unit, forward, name, arguments[0])
        with self._lazy_stacks(unit) as others, self.loaded(others):
            return forward(*arguments, **keywords)

    @contextmanager
    def _lazy_stacks(self, unit: Any) -> Iterator[list[nn.Parameter]]:
        """Make stacks of experts load lazily, and yield the module's other parameters.

        A whole stack may take gigabytes.
        """
        own = unit.named_parameters(recurse=False) if takes_one_expert_at_a_time(unit) else ()
        stacks = {
            attribute: parameter
            for attribute, parameter in own
            if self.is_unloaded(parameter) and len(self.shapes[self._streamed[parameter]]) == 3
        }
        try:
            for attribute, parameter in stacks.items():  # this hides the parameter of that name
                vars(unit)[attribute] = LazyStack(partial(self._expert, parameter))
            yield [p for p in unit.parameters() if all(p is not s for s in stacks.values())]
        finally:
            for attribute in stacks:
                del vars(unit)[attribute]

    def _expert(self, stack: nn.Parameter, expert: int) -> Tensor:
        name = self._streamed[stack]
        shape = self.shapes[name][1:]
        return self._placed(self.weights.load(name, shape, expert * shape[0]), stack)

    def _multiply(self, linear: Any, forward: Any, name: str, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], self.shapes[name][0])
        for rows in row_blocks(self.shapes[name]):
            part = slice(rows.start, rows.stop)
            values = {linear.weight: self._placed(self.weights.read(name, rows), linear.weight)}
            if linear.bias is not None:
                values[linear.bias] = linear.bias.data[part]
            with holding(values):
                out[..., part] = forward(x)
        return out

    def _look_up(self, embedding: Any, forward: Any, name: str, ids: Tensor) -> Any:
        tokens, places = ids.unique(return_inverse=True)
        rows = torch.cat([self.weights.read(name, range(n, n + 1)) for n in tokens.tolist()])
        embedding.padding_idx = None  # it affects only training, and indexes the full table
        with holding({embedding.weight: self._placed(rows, embedding.weight)}):
            return forward(places)

    def _placed(self, values: Tensor, parameter: nn.Parameter) -> Tensor:
        return values.to(self.device, parameter.dtype)


@contextmanager
def holding(values: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    """Replace the parameters' values for the duration of the `with` block."""
    before = {parameter: parameter.data for parameter in values}
    try:
        for parameter, value in values.items():
            parameter.data = value
        yield
    finally:
        for parameter, value in before.items():
            parameter.data = value


def is_plain_lora(module: Any) -> bool:
    """Return whether this is PEFT's plain base(x) + scale * B(A(x)) around a linear layer."""
    kind = type(module)
    is_lora = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_lora and not module.lora_variant and isinstance(module.base_layer, nn.Linear)


def _modules_with_weights(module: nn.Module) -> Iterator[Any]:
    """Yield the outermost modules that use weights directly. Each loads its children's too."""
    # PEFT's other wrappers read their base layer's weight without calling it.
    reads_within = type(module).__module__.startswith("peft.") and not is_plain_lora(module)
    if reads_within or next(module.parameters(recurse=False), None) is not None:
        yield module
    else:
        for child in module.children():
            yield from _modules_with_weights(child)


def skeleton(
    config: Json, where: str, tied: bool = False, dtype: str = "float32", fused: bool = False
) -> Any:
    """Build the transformers model with all-zero weights that take no memory.

    `fused` asks for SDPA attention, in the families where SDPA computes the right result.
    """
    loaded = load_config(config | {"tie_word_embeddings": tied}, where)
    # In transformers 4.57, eager Falcon adds ALiBi twice, and SDPA GPT-2 ignores its scaling flags.
    attention: str | None = "sdpa" if config["model_type"] == "falcon" else "eager"
    # SDPA also drops Gemma 2's soft cap.
    if fused and config["model_type"] not in ("gpt2", "gemma2"):
        attention = None  # transformers' own choice, which is SDPA wherever it can be
    sees_images = type(loaded) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = transformers.AutoModelForCausalLM
    if sees_images and config.get("vision_config"):
        auto = transformers.AutoModelForImageTextToText
    try:
        with init_empty_weights(include_buffers=False):
            model = auto.from_config(
                loaded,
                attn_implementation=attention,
                dtype=TORCH_DTYPES[dtype],
                trust_remote_code=False,
                **({} if IS_TRANSFORMERS_4 else _ONE_EXPERT_AT_A_TIME),
            )
    except Exception as error:  # each model class has its own errors
        raise unusable(where, error) from error
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False)):
            # np.zeros takes no memory until written. Unlike a meta tensor, PEFT treats it as real.
            zeros = torch.from_numpy(np.zeros(meta.numel() * meta.element_size(), np.uint8))
            zeros = zeros.view(meta.dtype).view(meta.shape)
            setattr(module, name, nn.Parameter(zeros, requires_grad=False))
    if tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    return model
