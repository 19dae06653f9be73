"""The checks on what a subject computes: its logits, its hidden states and its tokens."""

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np

from llmconv.options import ValidateOptions
from llmconv.results import LayerError
from llmconv.validate.golden.file import BASE, EXACT, Golden
from llmconv.validate.golden.measures import Distance, finite
from llmconv.validate.golden.trace import SubjectOutput, Trace, shared_length
from llmconv.validate.judge.bounds import Bounds
from llmconv.validate.judge.diagnosis import layer_errors
from llmconv.validate.judge.findings import Findings
from llmconv.weights.dtypes import Array


def given_or(override: float | None, measured: float) -> float:
    """Return the user's bound if there is one, and otherwise the measured one."""
    return measured if override is None else override


def near_tie(bounds: Bounds, options: ValidateOptions) -> float:
    override = options.max_logit_error
    return bounds.near_tie() if override is None else 2 * override


def check_logits(
    bounds: Bounds,
    apart: Distance,
    whole: Distance,
    compared: Array,
    options: ValidateOptions,
    findings: Findings,
) -> None:
    """Check the subject's logits.

    A measured bound applies to `apart`, the distance from the reference with the subject's own
    rounding. A user's bound applies to `whole`, the distance from the float32 reference.
    """

    def judged(override: float | None) -> Distance:
        return apart if override is None else whole

    if not compared.any():
        names = ("nonfinite_positions", "kl", "kl_decode", "top1_agreement", "max_logit_error")
        findings.skip(*names, because="the subject gave no logits")
        return
    errors = judged(options.max_logit_error).logit_error[compared]
    findings.at_most("nonfinite_positions", int((~np.isfinite(errors)).sum()), 0)
    # Decoding gets its own check: the many prompt positions would dilute its error.
    for name, rows in {"kl": compared, "kl_decode": compared & bounds.golden.rows.decoding}.items():
        if name == "kl_decode" and bounds.golden.description.cache_drifts and not bounds.on_gpu:
            findings.skip(name, because="transformers' own cache changes this model's logits")
        elif rows.any():
            bound = given_or(options.max_kl, bounds.kl(rows))
            kl = finite(judged(options.max_kl).kl[rows].mean())
            findings.at_most(name, kl, bound, "--max-kl")
        else:
            findings.skip(name, because="no token was decoded")
    agreement = float(1 - judged(options.min_top1).disagrees[compared].mean())
    fewest = given_or(options.min_top1, bounds.top1_agreement(compared))
    findings.at_least("top1_agreement", agreement, fewest, "--min-top1")
    limit = given_or(options.max_logit_error, bounds.logit_error())
    findings.at_most("max_logit_error", finite(errors.max()), limit, "--max-logit-error")


def check_hidden(
    bounds: Bounds, found: Trace, options: ValidateOptions, findings: Findings
) -> list[LayerError]:
    """Check the worst attention or MLP output, and return the errors of all of them."""
    if not findings.supports("hidden_error"):
        return []
    if options.max_hidden_error is not None:
        bounds = replace(bounds, expected=bounds.golden.traces[EXACT])
    if not (layers := layer_errors(bounds, found, options.max_hidden_error)):
        findings.skip("hidden_error", because="the outputs of this model's layers cannot be read")
        return []
    errors = [math.inf if site.error is None else site.error for site in layers]
    ratios = [error / max(site.bound, 1e-30) for error, site in zip(errors, layers, strict=True)]
    worst = layers[int(np.argmax(ratios))]
    findings.at_most("hidden_error", worst.error, worst.bound, "--max-hidden-error", max(errors))
    return layers


def check_tokens(
    bounds: Bounds,
    choices: dict[int, int],
    covered: Array,
    found: Trace,
    options: ValidateOptions,
    findings: Findings,
) -> None:
    by_logits = [row for row in choices if found.present[row] and found.best[row] == choices[row]]
    check_greedy_margin(bounds, choices, options, findings, by_logits)
    decoding = bounds.golden.rows.decoding
    if decoding.any() and not (covered & decoding).any():
        cause = (
            "Decoding was not tested: every answer differed from the reference's at a near-tie "
            "on its first token."
        )
        findings.doubts.append((cause, "pass other --prompts"))


def check_greedy_margin(
    bounds: Bounds,
    choices: dict[int, int],
    options: ValidateOptions,
    findings: Findings,
    by_logits: Container[int] = (),
) -> None:
    """Check that the subject's greedy tokens differ from the reference's only at near-ties.

    Where dozens of tokens nearly tie, a correct subject may choose one whose logit was not
    recorded. In the rows `by_logits`, the choice follows from logits that are checked themselves,
    so such a token counts as the last of the top tokens. In any other row it fails.
    """

    def margin_at(row: int, token: int) -> float | None:
        if (known := margin_of(bounds, row, token)) is None and row in by_logits:
            return float(np.ptp(bounds.expected.logits[row, : bounds.golden.top]))
        return known

    margins = [margin_at(row, token) for row, token in choices.items()]
    margin = None if None in margins else max(filter(None, margins), default=0.0)
    tie = near_tie(bounds, options)
    findings.at_most("greedy_margin", margin, tie, "--max-logit-error", (margin or 0) / 2)


def token_choices(golden: Golden, outcome: SubjectOutput) -> tuple[dict[int, int], Array]:
    """Return each prompt's first differing token, by row, and a mask of the rows tested."""
    choices, covered = {}, outcome.trace.present.copy()
    for index, tokens in (outcome.tokens or {}).items():
        prompt = golden.rows.prompts[index]
        agreed = shared_length(tokens, prompt.continuation)
        first = golden.rows.row(index, len(prompt.ids) - 1)
        covered[first : first + min(agreed + 1, len(tokens))] = True
        if agreed < len(tokens):
            choices[first + agreed] = tokens[agreed]
    return choices, covered


def margin_of(bounds: Bounds, row: int, token: int) -> float | None:
    """Return how far the token's reference logit is below the best, or None if not recorded."""
    logits = bounds.expected.logits[row]
    kept = np.flatnonzero(bounds.golden.columns[row] == token)
    return float(logits.max() - logits[kept[0]]) if len(kept) else None


def tokens_show_adapter(bounds: Bounds, rows: Array) -> bool:
    """Return whether the base without the adapter would fail the comparison of greedy tokens."""
    best = bounds.golden.traces[BASE].best
    margins = [margin_of(bounds, int(row), best[row]) for row in np.flatnonzero(rows)]
    return any(margin is None or margin > bounds.near_tie() for margin in margins)
