"""After a mismatch: where the subject first goes wrong, and what the evidence suggests."""

import math

import numpy as np

from llmconv.hf.names import layer_of
from llmconv.results import LayerError
from llmconv.text import listing
from llmconv.trtllm.classes import graph_of
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.measures import finite, hidden_errors, root_mean_square
from llmconv.validate.golden.trace import ScoredPositions, Trace
from llmconv.validate.judge.arrival import Share
from llmconv.validate.judge.bounds import Bounds
from llmconv.validate.subjects.base import Subject
from llmconv.weights.source import Array

_EXPLAINED = 0.05  # a cause must leave no more than this share of the error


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
    layers: list[LayerError], lost: list[Share], logit_error: float, logit_bound: float
) -> LayerError | None:
    """A layer that lacks its adapter may diverge too little for its hidden states to show it."""
    unmerged = {_place(share.tensor) for share in lost}
    for site in layers:
        if exceeds(site) or (site.layer, site.part) in unmerged:
            return site
    if layers and not logit_error <= logit_bound:
        return LayerError(layer=None, part="head", error=finite(logit_error), bound=logit_bound)
    return None


def describe_place(site: LayerError) -> str:
    names = {"embedding": "the embedding", "head": "the final norm or the output head"}
    return (
        names.get(site.part)
        or f"layer {site.layer}, in {'the MLP' if site.part == 'mlp' else 'attention'}"
    )


def causes_in_config(facts: ModelFacts, subject: Subject) -> list[str]:
    config, causes = subject.config, []
    if config is None:
        return []
    if facts.rotary_style:
        settings = {
            "rotary style": (config.position_embedding_type, facts.rotary_style),
            "rotary base": (config.rotary_base, facts.rotary_base),
            "rotary scaling": (config.scaling_type, facts.rotary_scaling),
        }
        causes += [
            f"Wrong {name}: TensorRT-LLM uses {ours}, and the model has {theirs}."
            for name, (ours, theirs) in settings.items()
            if ours != theirs
        ]
    if facts.wrong_windows(subject.windows, subject.limits(facts).max_total):
        causes.append(
            "A lost or wrong attention window: "
            f"the model's is {facts.edges.get('attention window')} "
            f"tokens, and the {subject.kind} runs with {subject.windows or 'none'}."
        )
    graph = graph_of(config)
    used = {graph.attention_epsilon, graph.mlp_epsilon, graph.final_epsilon}
    if facts.norm_epsilon and not all(math.isclose(value, facts.norm_epsilon) for value in used):
        causes.append(
            f"Wrong norm epsilon: TensorRT-LLM uses {listing(sorted(used))}, "
            f"and the model has {facts.norm_epsilon}."
        )
    if subject.ignored_tensors:
        causes.append(
            "TensorRT-LLM ignores tensors that the config does not call for: "
            f"{listing(subject.ignored_tensors, 3)}."
        )
    missing = [
        name
        for name, has in (("QKV", graph.qkv_bias), ("MLP", graph.mlp_bias))
        if name in facts.biases and not has
    ]
    if missing:
        causes.append(
            f"A missing bias: the model has one in its {listing(missing)}, and the config has none."
        )
    return causes


def causes_in_states(
    rows: ScoredPositions, expected: Array, found: Array, site: LayerError
) -> list[str]:
    """`expected` and `found` are the sketches at the first site that diverges."""
    if not np.isfinite(found).all():
        return ["Its values there are not finite: a weight is NaN or infinite."]
    error = (found - expected).astype(np.float64)
    size = np.linalg.norm(error)
    if np.linalg.norm(error - error.mean(axis=0)) < _EXPLAINED * size:
        return [
            "The error there is the same at every position: a missing bias, or one added twice."
        ]
    ours, theirs = found - found.mean(axis=0), expected - expected.mean(axis=0)  # without any bias
    factor = float((ours * theirs).sum() / max(np.square(theirs).sum(), 1e-30))
    if np.linalg.norm(ours - factor * theirs) < _EXPLAINED * np.linalg.norm(ours - theirs):
        return [f"The output there is {factor:.3g} times the reference's: a matrix was scaled."]
    wrong = hidden_errors(expected, found) > site.bound
    at_start = rows.position[rows.sketched] == 0
    if site.part == "attention" and at_start.any() and not wrong[at_start].any():
        return [
            "The first token is right, so values and output are: suspect Q, K or the positions."
        ]
    return []


def causes_in_positions(rows: ScoredPositions, compared: Array, wrong: Array) -> list[str]:
    if (compared & ~rows.decoding).any() and wrong.any() and not (wrong & ~rows.decoding).any():
        return [
            "The prompt is right and only decoding is wrong: "
            "suspect the decode position or the KV cache."
        ]
    return []


def causes_in_adapter(lost: list[Share], probed: int) -> list[str]:
    if not lost:
        return []
    share = float(np.median([item.value for item in lost]))
    state = "is missing" if abs(share) < 0.1 else f"is at {share:.0%} of its scale"
    if len(lost) == probed:
        tail = ": this is the bare base, or rounding erased the change" if abs(share) < 0.1 else ""
        return [f"The adapter {state}{tail}."]
    return [f"The adapter {state} in {listing((item.tensor for item in lost), 3)}."]


def _place(tensor: str) -> tuple[int | None, str]:
    layer = layer_of(tensor)
    if layer is None:
        return None, "head" if tensor.startswith(("lm_head", "embed_out")) else "embedding"
    return layer, "attention" if "attn" in tensor or "attention" in tensor else "mlp"
