"""Completes a server's few log-probabilities into a trace to compare with the reference's.

A server lists only its likeliest tokens. The remaining probability is divided among the others in
the reference's proportions, as far as the list allows. That is the closest distribution the server
could have, so the KL is never overstated. A server that lists quite different tokens still gets a
large KL.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from llmconv.validate.golden.file import EXACT, Golden
from llmconv.validate.golden.measures import log_probabilities
from llmconv.validate.golden.trace import Trace
from llmconv.validate.server.positions import Step
from llmconv.weights.dtypes import Array

_LEAST_LEFT = 1e-5  # a float32 softmax sums to 1 no more exactly than this
_BISECTIONS = 50


@dataclass(frozen=True)
class Listed:
    """Log-probabilities of the reference's likeliest tokens, where they are known."""

    values: Array  # [rows, top]; NaN for a token that was not listed
    others: Array  # [rows]: the probability of the listed tokens that are not among those
    ceilings: Array  # [rows]: the highest log-probability that an unlisted token can have

    @property
    def known(self) -> Array:
        return ~np.isnan(self.values)


def listed_by_server(golden: Golden, steps: Mapping[int, Step]) -> Listed:
    rows = len(golden.rows)
    listed = Listed(np.full((rows, golden.top), np.nan), np.zeros(rows), np.zeros(rows))
    for row, step in steps.items():
        columns = {int(token): n for n, token in enumerate(golden.columns[row, : golden.top])}
        listed.ceilings[row] = step.ceiling
        for token, logprob in step.logprobs.items():
            if token in columns:
                listed.values[row, columns[token]] = logprob
            else:
                listed.others[row] += np.exp(logprob)
    return listed


def listed_like_a_server(golden: Golden, trace: Trace, count: int) -> Listed:
    """Return what a server would list for this run: the `count` likeliest tokens of each row."""
    values = log_probabilities(trace, golden.top)[:, :-1]
    ceilings = np.sort(values, axis=1)[:, -min(count, golden.top)]
    known = np.where(values >= ceilings[:, None], values, np.nan)
    return Listed(known, np.zeros(len(values)), ceilings)


def closest_trace(golden: Golden, listed: Listed, best: Array) -> Trace:
    exact = golden.traces[EXACT]
    expected = log_probabilities(exact, golden.top)
    left = np.maximum(1 - np.nansum(np.exp(listed.values), axis=1), _LEAST_LEFT)

    def unlisted(shift: Array) -> tuple[Array, Array]:
        tokens = np.minimum(expected[:, :-1] + shift[:, None], listed.ceilings[:, None])
        rest = np.maximum(np.exp(expected[:, -1] + shift), listed.others)
        return np.where(listed.known, -np.inf, tokens), np.maximum(rest, 1e-300)

    low, high = np.full(len(left), -200.0), np.full(len(left), 200.0)
    for _ in range(_BISECTIONS):
        shift = (low + high) / 2
        tokens, rest = unlisted(shift)
        is_over = np.exp(tokens).sum(axis=1) + rest > np.maximum(left, listed.others + _LEAST_LEFT)
        low, high = np.where(is_over, low, shift), np.where(is_over, shift, high)
    logits = exact.logits.astype(np.float64)
    logits[:, : golden.top] = np.where(listed.known, listed.values, tokens)
    return Trace(logits, np.log(rest), best, hidden=None)
