"""Measures the accuracy that quantization loses, and checks it against the scheme's budget."""

import numpy as np

from llmconv.options import ValidateOptions
from llmconv.results import LayerError, QuantizationCost
from llmconv.schemes import Scheme, default_budget
from llmconv.validate.golden.file import EXACT, Golden
from llmconv.validate.golden.measures import distance, finite, hidden_errors, root_mean_square
from llmconv.validate.golden.trace import Trace
from llmconv.validate.judge.adapter import effect_left
from llmconv.validate.judge.findings import Findings
from llmconv.weights.dtypes import Array

_NAMED_LAYERS = 3


def cost_of(golden: Golden, found: Trace, scheme: Scheme) -> QuantizationCost:
    exact, rows = golden.traces[EXACT], found.present
    apart = distance(exact, found, golden.top)
    # Perplexity skips the continuations: the reference chose them, so they would favour it.
    lengths = np.array([len(prompt.ids) for prompt in golden.rows.prompts])
    in_text = rows & (golden.rows.position < lengths[golden.rows.prompt] - 1)
    return QuantizationCost(
        scheme=scheme.description,
        kl=finite(apart.kl[rows].mean()),
        top1_agreement=float(1 - apart.disagrees[rows].mean()),
        perplexity=_perplexity(found, in_text, golden.top),
        reference_perplexity=_perplexity(exact, in_text, golden.top),
        adapter_effect_left=effect_left(golden, found),
        worst_layers=_worst_layers(exact, found),
    )


def check_cost(
    cost: QuantizationCost, scheme: Scheme, options: ValidateOptions, findings: Findings
) -> None:
    was_faithful = not findings.failed
    budget = default_budget(scheme) if options.max_kl is None else options.max_kl
    findings.at_most("quantization_kl", cost.kl, budget, "--max-kl")
    if options.min_top1 is not None:
        findings.at_least("quantization_top1", cost.top1_agreement, options.min_top1, "--min-top1")
    if was_faithful and findings.failed:
        findings.explain(
            [
                "No fault was found, but this scheme loses more accuracy on this model than the "
                "budget allows."
            ],
            "choose a finer scheme with `llmconv compare`, calibrate on your own data, "
            "or accept the cost with a higher --max-kl or a lower --min-top1",
        )


def _perplexity(trace: Trace, rows: Array, top: int) -> float | None:
    if trace.following is None or not rows.any():
        return None
    logits = np.column_stack([trace.logits[rows, :top], trace.rest[rows]]).astype(np.float64)
    with np.errstate(all="ignore"):
        return finite(np.exp((np.logaddexp.reduce(logits, axis=1) - trace.following[rows]).mean()))


def _worst_layers(exact: Trace, found: Trace) -> tuple[LayerError, ...]:
    if exact.hidden is None or found.hidden is None:
        return ()
    errors = root_mean_square(hidden_errors(exact.hidden, found.hidden))[1:]
    return tuple(
        LayerError(
            layer=int(site // 2),
            part=("attention", "mlp")[site % 2],
            error=finite(errors[site]),
            bound=0,
        )
        for site in np.argsort(-errors, kind="stable")[:_NAMED_LAYERS]
    )
