"""After a mismatch: where the subject first goes wrong, and what the evidence suggests."""

from collections.abc import Sequence

import numpy as np

from llmconv.hf.names import layer_of
from llmconv.results import LayerError, WeightFault
from llmconv.text import counted, listing
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.measures import finite, hidden_errors, root_mean_square
from llmconv.validate.golden.trace import ScoredPositions, Trace
from llmconv.validate.judge.bounds import Bounds
from llmconv.weights.dtypes import Array

_NAMED_FAULTS = 3
_EXPLAINED = 0.05  # a cause is named only if it explains all but this share of the error


def layer_errors(bounds: Bounds, found: Trace, override: float | None) -> list[LayerError]:
    if bounds.expected.hidden is None or found.hidden is None:
        return []
    errors = root_mean_square(hidden_errors(bounds.expected.hidden, found.hidden))
    return [
        LayerError(
            layer=(site - 1) // 2 if site else None,
            part=("mlp", "attention")[site % 2] if site else "embedding",
            error=finite(error),
            bound=float(bound) if override is None else override,
        )
        for site, (error, bound) in enumerate(zip(errors, bounds.hidden_error(), strict=True))
    ]


def exceeds(site: LayerError) -> bool:
    return site.error is None or site.error > site.bound


def first_divergence(
    layers: list[LayerError],
    damaged: set[tuple[int | None, str | None]],
    logit_error: float,
    logit_bound: float,
) -> LayerError | None:
    """Return the first site whose output is out of bounds, or whose weights are wrong.

    `damaged` has the layer and part of each wrong weight, which the hidden states may not reveal.
    """
    for site in layers:
        if exceeds(site) or (site.layer, site.part) in damaged:
            return site
    if layers and ((None, "head") in damaged or not logit_error <= logit_bound):
        return LayerError(layer=None, part="head", error=finite(logit_error), bound=logit_bound)
    return None


def describe_site(site: LayerError) -> str:
    names = {"embedding": "the embedding", "head": "the final norm or the output head"}
    return (
        names.get(site.part)
        or f"layer {site.layer}, in {'the MLP' if site.part == 'mlp' else 'attention'}"
    )


def causes_in_config(
    facts: ModelFacts, config: CheckpointConfig, ignored_tensors: Sequence[str] = ()
) -> list[str]:
    """Return the mistakes in a TensorRT-LLM config that affect every position."""
    causes = []
    if facts.rotary_style not in (None, config.position_embedding_type):
        ours, theirs = config.position_embedding_type, facts.rotary_style
        causes.append(
            f"Wrong rotary style: the subject has {ours}, but the reference has {theirs}."
        )
    if ignored := listing(ignored_tensors, 3):
        causes.append(f"TensorRT-LLM ignores tensors that the config does not call for: {ignored}.")
    graph = graph_of(config)
    has_bias = {"QKV": graph.qkv_bias, "MLP": graph.mlp_bias}
    if missing := listing(name for name in facts.biases if not has_bias.get(name)):
        causes.append(
            f"A missing bias: the reference has one in its {missing}, but the config has none."
        )
    return causes


def causes_in_weights(faults: list[WeightFault]) -> list[str]:
    causes = [f"{fault}." for fault in faults[:_NAMED_FAULTS]]
    more = len(faults) - _NAMED_FAULTS
    return [*causes, f"And {counted(more, 'more tensor')}."] if more > 0 else causes


def causes_in_states(
    rows: ScoredPositions, expected: Array, found: Array, site: LayerError
) -> list[str]:
    """Return the causes that the hidden states suggest, at the first site that diverges."""
    if not np.isfinite(found).all():
        return ["The first output that diverges holds NaN or infinite values."]
    error = (found - expected).astype(np.float64)
    size = np.linalg.norm(error)
    if np.linalg.norm(error - error.mean(axis=0)) < _EXPLAINED * size:
        return [
            "The first output that diverges has the same error at every position. That suggests "
            "a missing bias, or one added twice."
        ]
    ours, theirs = found - found.mean(axis=0), expected - expected.mean(axis=0)  # without any bias
    factor = float((ours * theirs).sum() / max(np.square(theirs).sum(), 1e-30))
    if np.linalg.norm(ours - factor * theirs) < _EXPLAINED * np.linalg.norm(ours - theirs):
        return [
            f"The first output that diverges is {factor:.3g} times the reference's. That "
            "suggests a scaled matrix."
        ]
    wrong = hidden_errors(expected, found) > site.bound
    at_start = rows.position[rows.sketched] == 0
    if site.part == "attention" and at_start.any() and not wrong[at_start].any():
        return [
            "Attention is right for the first token, which rules out V and the output projection. "
            "Check Q, K and the position encoding."
        ]
    return []


def causes_in_positions(rows: ScoredPositions, compared: Array, wrong: Array) -> list[str]:
    if (compared & ~rows.decoding).any() and wrong.any() and not (wrong & ~rows.decoding).any():
        return [
            "The prompt is right, and only decoding is wrong. Check the decode position and the "
            "KV cache."
        ]
    return []


def site_of_tensor(tensor: str) -> tuple[int | None, str]:
    """Return the layer and the part that a Hugging Face tensor belongs to, from its name."""
    layer = layer_of(tensor)
    if layer is None:
        return None, "head" if tensor.startswith(("lm_head", "embed_out")) else "embedding"
    return layer, "attention" if "attn" in tensor or "attention" in tensor else "mlp"
