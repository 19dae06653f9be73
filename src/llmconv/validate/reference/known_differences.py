"""The ways in which a correct checkpoint differs from plain float32 transformers.

The reference adopts these differences, so that what is left can be held to a tight bound.

- TensorRT-LLM's GELU is always the tanh form. Its effect is measured, and must be within the noise.
- A setting that TensorRT-LLM lacks is folded (multiplied) into the weights, which rounds them once
  more. Gemma's norms multiply by 1 + w, and that 1 is added to the stored weight.
- transformers rounds Falcon's ALiBi bias to bfloat16 even in a float32 run. That is undone.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers.activations import GELUActivation

from llmconv.files.documents import Json
from llmconv.hf.live.weights import Weights
from llmconv.hf.names import layer_of
from llmconv.trtllm.graph import FIXED_EPSILON
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.reference.weights import Rounded, StoredWeights, rounded

_PROJECTIONS = {
    "model.decoder.embed_tokens.weight": "model.decoder.project_in.weight",
    "lm_head.weight": "model.decoder.project_out.weight",
}
_QUERIES_AND_KEYS = ("q_proj.weight", "k_proj.weight")


def use_tanh_gelu(model: Any) -> None:
    for parent, name in exact_gelus(model):
        setattr(parent, name, nn.GELU(approximate="tanh"))


def exact_gelus(model: Any) -> list[tuple[nn.Module, str]]:
    """Return each exact GELU, as its parent module and its attribute name."""
    return [
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, GELUActivation) or getattr(child, "approximate", "") == "none"
    ]


@contextmanager
def exact_alibi(config: Json) -> Iterator[None]:
    """Replace Falcon's ALiBi function with BLOOM's, which is the same without the rounding."""
    if not (config["model_type"] == "falcon" and config.get("alibi")):
        yield
        return
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor
    from transformers.models.falcon import modeling_falcon

    with mock.patch.object(modeling_falcon, "build_alibi_tensor", build_alibi_tensor):
        yield


def fold_of(model: Any, head_norm_epsilon: float | None) -> str | None:
    """Return the setting, if any, that a checkpoint of this model folds into its weights."""
    if getattr(model.get_decoder(), "project_in", None) is not None:
        return "projections"  # OPT-350m's, multiplied into the embedding and the head
    if getattr(model.config, "scale_attn_by_inverse_layer_idx", False):
        return "depth"  # GPT-2's division of the scores by the layer's number, into Q
    # Cohere's QK norm has a row for each head, and there TensorRT-LLM honours the epsilon.
    is_fixed = any(n.endswith("q_norm.weight") and p.ndim == 1 for n, p in model.named_parameters())
    return "epsilon" if is_fixed and head_norm_epsilon not in (None, FIXED_EPSILON) else None


def norms_add_one(layer: nn.Module) -> bool:
    """Return whether the norms multiply by 1 + w. A skeleton's w is zero, so any output tells."""
    norm = next(module for module in layer.children() if "Norm" in type(module).__name__)
    return bool(norm(torch.arange(float(len(next(norm.parameters()))))).any())


def adds_one(facts: ModelFacts, name: str) -> bool:
    return facts.norms_add_one and name.endswith("norm.weight")


def fold_factor(facts: ModelFacts, name: str) -> float | None:
    """Return the factor folded into this tensor (into Q's rows of a fused QKV), or None."""
    if facts.fold == "depth" and ".c_attn." in name:
        return 1 / ((layer_of(name) or 0) + 1)
    if facts.fold == "epsilon" and facts.head_norm_epsilon and name.endswith(_QUERIES_AND_KEYS):
        # rms_norm(c * x, epsilon * c**2) = rms_norm(x, epsilon)
        return math.sqrt(FIXED_EPSILON / facts.head_norm_epsilon)
    is_projected = facts.fold == "projections" and name in _PROJECTIONS
    return 1.0 if is_projected or adds_one(facts, name) else None


class AsInCheckpoint(Weights):
    """The weights after every rounding that a checkpoint in this dtype has gone through.

    A fold's factor is divided out again, since transformers still applies the setting itself.
    OPT's tables come out projected, and so need a model without projections: see `config`.
    """

    def __init__(self, inner: Weights, facts: ModelFacts, config: Json, dtype: str) -> None:
        self._inner, self._facts, self._dtype = Rounded(inner, dtype), facts, dtype
        # 1 + w is rounded once, unless a merge has rounded w before.
        self._norms = inner if isinstance(inner, StoredWeights) else self._inner
        unprojected = {"word_embed_proj_dim": None} if facts.fold == "projections" else {}
        self.config = config | unprojected

    def read(self, name: str, rows: range) -> torch.Tensor:
        if adds_one(self._facts, name):
            return rounded(1 + self._norms.read(name, rows), self._dtype) - 1
        block, factor = self._inner.read(name, rows), fold_factor(self._facts, name)
        hidden = self._facts.hidden_size
        if factor is None:
            return block
        if self._facts.fold == "projections":
            is_head, narrow = name == "lm_head.weight", block.shape[1]
            shape = (narrow, hidden) if is_head else (hidden, narrow)
            projection = self._inner.load(_PROJECTIONS[name], shape).double()
            product = block.double() @ (projection if is_head else projection.T)
            return rounded(product.float(), self._dtype)
        folded = block
        if self._facts.fold == "depth":  # GPT-2's weight is [in, out], with the queries first
            is_bias = name.endswith("bias")
            folded = block[: max(0, hidden - rows.start)] if is_bias else block[:, :hidden]
        folded.copy_(rounded((folded.double() * factor).float(), self._dtype).double() / factor)
        return block
