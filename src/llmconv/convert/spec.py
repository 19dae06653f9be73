"""ModelSpec: the checkpoint that a family describes for a Hugging Face config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from llmconv.convert.heads import HeadLayout
from llmconv.convert.rules import Rule, Sizes
from llmconv.errors import InputError
from llmconv.files.documents import Document, Json, parse_as
from llmconv.text import listing

D = TypeVar("D", bound=Document)

_MOST_HEADS_OR_CHANNELS = 1 << 16  # a larger count is a typing error
_ACTIVATIONS = {
    "gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_new", "gelu_accurate": "gelu_new",
    "gelu_fast": "gelu_fast", "gelu_pytorch_tanh": "gelu_pytorch_tanh", "quick_gelu": "quick_gelu",
    "relu": "relu", "relu2": "squared-relu", "silu": "silu", "swish": "silu",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    sizes: Sizes
    head_evidence: str  # the config setting that decides the head layout, quoted in messages
    config: Json  # the checkpoint config's keys, other than sizes, dtype and mapping
    first: dict[str, Rule]  # on the first pipeline stage
    layer_prefix: str
    layer: dict[str, Rule]
    last: dict[str, Rule]  # on the last stage
    # The architecture to use with pipeline parallelism, or None if the family does not support it.
    pipeline_architecture: str | None
    # Each layer's attention window, in tokens, including the query's own. None or () means no
    # limit.
    windows: Sequence[int | None] = ()
    # Some TensorRT-LLM classes always split the embedding. These are the axes that they allow.
    always_splits_embedding: tuple[int, ...] = ()
    is_text_part: bool = False  # only the text model of a multimodal model is converted


@dataclass(frozen=True)
class HFConfig:
    """A model's config.json, with the checks and errors that families share."""

    values: Json
    where: str

    def read(self, keys: type[D]) -> D:
        return parse_as(keys, self.values, self.where)

    def unsupported(self, setting: str, cause: str) -> InputError:
        return InputError(
            f"{self.where} sets {setting}, which TensorRT-LLM cannot express",
            cause=cause,
            fix="serve this model with transformers; an engine would compute something else",
        )

    def require_epsilon(self, key: str, value: float) -> None:
        if value != 1e-5:
            raise self.unsupported(
                f"{key} = {value}",
                "for this family, TensorRT-LLM fixes some norms' epsilon at 1e-05",
            )

    def activation(self, name: str) -> str:
        if name not in _ACTIVATIONS:
            raise self.unsupported(
                f"the activation {name}", f"TensorRT-LLM supports {listing(_ACTIVATIONS)}"
            )
        return _ACTIVATIONS[name]

    def heads(self, hidden: int, query: int, kv: int | None, size: int | None = None) -> HeadLayout:
        kv = kv or query
        absurd = max(query, size or hidden // query) > _MOST_HEADS_OR_CHANNELS
        if absurd or query % kv or (size is None and hidden % query):
            raise InputError(
                f"{self.where} gives head counts that do not fit together",
                found=f"{query} query heads and {kv} KV heads, for a hidden size of {hidden}",
                fix="restore the config.json that came with the model",
            )
        return HeadLayout(query, kv, size or hidden // query)

    def windows(self, size: int | None, limited: Sequence[bool], layers: int) -> list[int | None]:
        """Return each layer's window: `size` where `limited` is true, and otherwise None."""
        if len(limited) != layers:
            raise InputError(
                f"{self.where} does not give one attention type for each of its {layers} layers",
                fix="restore the config.json that came with the model",
            )
        return [size if is_limited else None for is_limited in limited]

    def kv_evidence(self) -> str:
        if stated := self.values.get("num_key_value_heads"):
            return f"num_key_value_heads is {stated}"
        return "num_key_value_heads is unset, so transformers' default applies"
