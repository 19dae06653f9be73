"""A transformers model whose weights are loaded for each operation that uses them, then dropped.

Large tensors are never loaded whole. A linear layer runs on one block of its rows after another,
an embedding gets only the rows that its tokens need, and a stack gives one expert at a time. The
modules' own `forward` still runs.
"""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from llmconv.files.documents import Json
from llmconv.hf.live.loading import IS_TRANSFORMERS_4, load_config, unusable
from llmconv.hf.live.structure import decoder_layers, stored_buffers, stored_shapes
from llmconv.hf.live.weights import TORCH_DTYPES, Weights
from llmconv.weights.source import TensorInfo
from llmconv.weights.torch_io import row_blocks

_ONE_EXPERT_AT_A_TIME = {"experts_implementation": "eager"}
_OF_THE_SHAPE = ("shape", "ndim", "size", "dim", "__len__")
_NEED_NO_VALUES = ("__set__", "is_floating_point", "numel", "element_size", "requires_grad_")
_LARGE_TENSOR = 1 << 20  # elements
_RANDOM_FILLS = ("normal_", "kaiming_uniform_")
_VIEWS = ("T", "mT", "data")


class _Unloaded(nn.Parameter):
    """A parameter without values. An operation on it loads the rows that it needs."""

    model: "StreamedModel"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_getter = kwargs or {}, func.__name__ == "__get__"
        name = func.__self__.__name__ if is_getter else func.__name__
        if name in _OF_THE_SHAPE:
            return func(torch.empty(args[0].stored_shape, device="meta"), *args[1:], **kwargs)
        if name in _NEED_NO_VALUES or (is_getter and name not in _VIEWS):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "__getitem__" and isinstance(args[0], cls) and _is_one_index(args[1]):
            return args[0].entry(int(args[1]))
        if name == "bmm" and isinstance(args[1], cls):  # every expert runs, as in Llama 4
            return torch.stack([x @ args[1].entry(n).to(x.dtype) for n, x in enumerate(args[0])])
        if name == "embedding" and isinstance(args[1], cls) and _is_large(args[1].stored_shape):
            tokens, places = args[0].unique(return_inverse=True)
            return functional.embedding(places, torch.stack([args[1][n] for n in tokens.tolist()]))
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.model.shapes[self.model.name_of(self)]

    def whole(self) -> Tensor:
        return self.model.values_of(self, self.stored_shape)

    def entry(self, index: int) -> Tensor:
        """Load self[index]: one expert of a stack, or one row of a matrix."""
        count, *inner = self.stored_shape
        shape = tuple(inner) if len(inner) > 1 else (1, *inner)
        first_row = range(count)[index] * TensorInfo("F32", shape).rows
        return self.model.values_of(self, shape, first_row).view(inner)


def _is_one_index(index: object) -> bool:
    is_scalar = isinstance(index, Tensor) and not index.ndim and index.dtype != torch.bool
    return is_scalar or type(index) is int


def _is_large(shape: tuple[int, ...]) -> bool:
    return len(next(row_blocks(shape))) < TensorInfo("F32", shape).rows


class StreamedModel:
    """A model that loads each weight only while it is needed.

    Pass in a `skeleton`, let PEFT wrap `module` if there is an adapter, and then call `stream`.
    """

    def __init__(self, module: Any, weights: Weights) -> None:
        self.module, self.weights, self.device = module, weights, torch.device("cpu")
        self.layers = decoder_layers(module)
        self.shapes = stored_shapes(module)
        for name, buffer in stored_buffers(module).items():  # they are small, and stay in memory
            values = weights.load(name, self.shapes[name])
            buffer.copy_(values if buffer.is_floating_point() else values.round())
        self.order_of_use: dict[str, None] = {}  # the parameters that have been needed so far
        self._streamed = {parameter: name for name, parameter in module.named_parameters()}

    def keep(self, parameters: Iterable[nn.Parameter]) -> None:
        """Stop streaming these parameters. They already hold their values, and stay in memory."""
        for parameter in parameters:
            self._streamed.pop(parameter, None)

    def name_of(self, parameter: nn.Parameter) -> str:
        return str(self._streamed[parameter])

    def stream(self, device: str) -> "StreamedModel":
        """Empty the streamed parameters. From now on, each is loaded whenever it is used."""
        for parameter in self._streamed:
            parameter.data = parameter.new_empty(0)
        self.device = torch.device(device)
        self.module.to(self.device).eval()
        for parameter in self._streamed:
            parameter.__class__, parameter.model = _Unloaded, self
        for unit in self.module.modules():
            if _is_plain_linear(unit):
                unit.forward = partial(self._linear, unit, unit.forward)
            elif type(unit).__name__ == "ParamWrapper":  # PEFT's, which swaps the parameter itself
                unit.forward = partial(self._with_loaded, unit.get_param(), unit.forward)
        return self

    def values_of(self, parameter: Any, shape: tuple[int, ...], first_row: int = 0) -> Tensor:
        name = self._streamed[parameter]
        self.order_of_use[name] = None
        return self._placed(self.weights.load(name, shape, first_row), parameter)

    @contextmanager
    def loaded(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        """Keep these parameters in memory for the duration of the `with` block."""
        with holding({p: p.whole() for p in parameters if isinstance(p, _Unloaded)}):
            yield

    def _with_loaded(self, parameter: Any, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        with self.loaded([parameter]):
            return forward(*arguments, **keywords)

    def _linear(self, linear: Any, forward: Any, x: Tensor) -> Any:
        if not (is_unloaded(linear.weight) and _is_large(linear.weight.stored_shape)):
            return self._with_loaded(linear.weight, forward, x)
        self.order_of_use[name := self._streamed[linear.weight]] = None
        return self._with_loaded(linear.bias, self._multiply, linear, forward, name, x)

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

    def _placed(self, values: Tensor, parameter: nn.Parameter) -> Tensor:
        return values.to(self.device, parameter.dtype)


def is_unloaded(value: object) -> bool:
    return isinstance(value, _Unloaded)


@contextmanager
def holding(values: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    """Replace the parameters' values for the duration of the `with` block."""
    before = []
    try:
        for parameter, value in values.items():
            kind, parameter.__class__ = type(parameter), nn.Parameter
            before.append((parameter, parameter.data, kind))
            parameter.data = value
        yield
    finally:
        for parameter, value, kind in before:
            parameter.data, parameter.__class__ = value, kind


def is_plain_lora(module: Any) -> bool:
    """Return whether this is PEFT's plain base(x) + scale * B(A(x)) around a linear layer."""
    kind = type(module)
    is_lora = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_lora and not module.lora_variant and isinstance(module.base_layer, nn.Linear)


def _is_plain_linear(module: nn.Module) -> bool:
    """Return whether each output depends on one row alone. A router may be an nn.Linear too."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"


class _UnallocatedWeights(TorchFunctionMode):
    """Keeps a model's large tensors out of memory as it is built. A stack may not fit at all."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:  # there are no values to fill, yet torch would take milliseconds
                return tensor
        if func in (torch.empty, torch.zeros) and kwargs.get("device") is None:
            meta = func(*args, **kwargs | {"device": "meta"})
            if meta.numel() > _LARGE_TENSOR:
                return meta if meta.ndim == 3 else _zeros_like(meta)
        return func(*args, **kwargs)


def _zeros_like(meta: Tensor) -> Tensor:
    """Return zeros that take no memory until written. Unlike a meta tensor, PEFT takes them."""
    if meta.ndim == 3 and meta.numel() > _LARGE_TENSOR:  # the system may not even reserve a stack
        return torch.zeros((), dtype=meta.dtype).expand(meta.shape)
    pages = mmap.mmap(-1, max(1, meta.nbytes), access=mmap.ACCESS_COPY)
    return (
        torch.frombuffer(pages, dtype=torch.uint8)[: meta.nbytes].view(meta.dtype).view(meta.shape)
    )


def _set_dtype(config: Any, dtype: str) -> None:
    """transformers 4 builds each part of a wrapper in the dtype of that part's own config."""
    config.dtype = TORCH_DTYPES[dtype]
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PretrainedConfig):
            _set_dtype(inner, dtype)


def _without_initial_values() -> Any:
    """transformers 4 fails to initialise some empty weights. In 5, that step also fills buffers."""
    modeling: Any = transformers.modeling_utils
    return modeling.no_init_weights() if IS_TRANSFORMERS_4 else nullcontext()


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
    _set_dtype(loaded, dtype)
    sees_images = type(loaded) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = transformers.AutoModelForCausalLM
    # Some causal models without a tower, such as Mistral 4's, are listed only with those that see.
    is_unlisted = type(loaded) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if sees_images and (
        config.get("vision_config") or (is_unlisted and not loaded.is_encoder_decoder)
    ):
        auto = transformers.AutoModelForImageTextToText
    try:
        with (
            init_empty_weights(include_buffers=False),
            _without_initial_values(),
            _UnallocatedWeights(),
        ):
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
            setattr(module, name, nn.Parameter(_zeros_like(meta), requires_grad=False))
    if tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    return model
