"""The ways in which a right checkpoint differs from plain float32 transformers.

The reference takes them on, so that what is left can be held to a tight bound.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.activations import GELUActivation

from llmconv.files.documents import Json
from llmconv.hf.live.weights import TORCH_DTYPES, Weights
from llmconv.hf.names import layer_of
from llmconv.trtllm.classes import has_class_for
from llmconv.validate.reference.weights import Rounded, round_in_place

_OPT_EMBEDDING = "model.decoder.embed_tokens.weight"


def adopt(model: Any, config: Json) -> list[str]:
    """Change the model in place. Returns the names of the differences that apply to it."""
    adopted = ["exact ALiBi"] if _has_alibi(config) else []
    for parent in model.modules() if has_class_for(config["model_type"]) else ():
        for name, child in list(parent.named_children()):
            if isinstance(child, GELUActivation | nn.GELU):
                setattr(parent, name, nn.GELU(approximate="tanh"))
                adopted.append("tanh GELU")
            elif name in ("q_norm", "k_norm"):
                child.variance_epsilon = 1e-5
                adopted.append("a QK-norm epsilon of 1e-5")
    return sorted(set(adopted))


@contextmanager
def exact_alibi(config: Json) -> Iterator[None]:
    """Falcon rounds its ALiBi bias to bfloat16. BLOOM has the same function without that."""
    if not _has_alibi(config):
        yield
        return
    from transformers.models.bloom import modeling_bloom
    from transformers.models.falcon import modeling_falcon

    original = modeling_falcon.build_alibi_tensor
    modeling_falcon.build_alibi_tensor = modeling_bloom.build_alibi_tensor
    try:
        yield
    finally:
        modeling_falcon.build_alibi_tensor = original


def has_folded_weights(config: Json) -> bool:
    return _projection_width(config) is not None or _scales_by_depth(config)


def as_stored(config: Json, weights: Weights, dtype: str) -> tuple[Json, Weights]:
    """The model with every rounding that a checkpoint in this dtype has gone through."""
    weights = Rounded(weights, dtype)
    if width := _projection_width(config):
        return config | {"word_embed_proj_dim": None}, _Projected(weights, width, dtype)
    return config, _DividedQueries(weights, dtype) if _scales_by_depth(config) else weights


def first_unfolded_row(config: Json, name: str, rows: int) -> int:
    """Rows of an [out, in] matrix before this one do not appear in a checkpoint as they are."""
    if _scales_by_depth(config) and ".c_attn." in name:
        return rows // 3
    if "embed_positions" in name:
        return 2
    return rows if _projection_width(config) and layer_of(name) is None else 0


class _Projected(Weights):
    """OPT-350m's projections, multiplied into the tables and rounded once more."""

    def __init__(self, inner: Weights, width: int, dtype: str) -> None:
        self._inner, self._width, self._dtype = inner, width, TORCH_DTYPES[dtype]

    def fill(self, name: str, out: torch.Tensor) -> None:
        if name not in (_OPT_EMBEDDING, "lm_head.weight"):
            self._inner.fill(name, out)
            return
        rows, hidden = out.shape
        if name == _OPT_EMBEDDING:
            projection = self._inner.load(
                "model.decoder.project_in.weight", (hidden, self._width)
            ).T
        else:
            projection = self._inner.load("model.decoder.project_out.weight", (self._width, hidden))
        out.copy_(self._inner.load(name, (rows, self._width)).double() @ projection.double())
        round_in_place(out, self._dtype)


class _DividedQueries(Weights):
    """GPT-2's scaling by depth, divided into the query weights and rounded once more."""

    def __init__(self, inner: Weights, dtype: str) -> None:
        self._inner, self._dtype = inner, TORCH_DTYPES[dtype]

    def fill(self, name: str, out: torch.Tensor) -> None:
        self._inner.fill(name, out)
        if ".c_attn." in name:
            depth = (layer_of(name) or 0) + 1
            queries = out[..., : out.shape[-1] // 3]
            queries.copy_((queries.double() / depth).float().to(self._dtype).float() * depth)


def _has_alibi(config: Json) -> bool:
    return config["model_type"] == "falcon" and bool(config.get("alibi"))


def _scales_by_depth(config: Json) -> bool:
    return config["model_type"] == "gpt2" and bool(config.get("scale_attn_by_inverse_layer_idx"))


def _projection_width(config: Json) -> int | None:
    width = config.get("word_embed_proj_dim") if config["model_type"] == "opt" else None
    return width if width != config.get("hidden_size", 768) else None
