"""What a server answered, as arrays to compare with the reference's."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmconv.validate.golden.file import EXACT, Golden
from llmconv.validate.golden.measures import distance, log_probabilities
from llmconv.validate.golden.trace import Trace
from llmconv.validate.server import probabilities
from llmconv.validate.server.positions import Observed
from llmconv.validate.server.probabilities import Listed
from llmconv.weights.dtypes import Array


@dataclass(frozen=True)
class Evidence:
    """The server's steps as arrays, by row of the golden file."""

    golden: Golden
    observed: Observed
    simulated: Trace | None = None  # the quantized weights that it serves, run on the CPU

    @cached_property
    def best(self) -> Array:
        """The server's token by row: -1 if it was not asked, and vocab_size if it is unknown."""
        best = np.full(len(self.golden.rows), -1)
        for row, step in self.observed.steps.items():
            best[row] = self.golden.facts.vocab_size if step.token is None else step.token
        return best

    @cached_property
    def covered(self) -> Array:
        return np.asarray(self.best >= 0)

    @cached_property
    def decoded(self) -> Array:
        return self._mask([row for row, step in self.observed.steps.items() if step.decoded])

    @cached_property
    def broken(self) -> Array:
        steps = self.observed.steps.items()
        return self._mask([row for row, s in steps if np.isnan([*s.logprobs.values()]).any()])

    @cached_property
    def scored(self) -> Array:
        steps = self.observed.steps.items()
        return self._mask([row for row, step in steps if step.logprobs]) & ~self.broken

    @cached_property
    def listed(self) -> Listed:
        steps = {row: step for row, step in self.observed.steps.items() if self.scored[row]}
        return probabilities.listed_by_server(self.golden, steps)

    @cached_property
    def listed_count(self) -> int:
        """How many log-probabilities the server gave at a typical position."""
        counts = [len(step.logprobs) for step in self.observed.steps.values() if step.logprobs]
        return int(np.median(counts)) if counts else 0

    @cached_property
    def kl(self) -> Array:
        closest = probabilities.closest_trace(self.golden, self.listed, self.best)
        return distance(self.golden.traces[EXACT], closest, self.golden.top).kl

    @cached_property
    def errors(self) -> Array:
        return largest_errors(self.golden, self.listed)

    @cached_property
    def differing(self) -> list[int]:
        return np.flatnonzero(self.covered & (self.best != self.golden.traces[EXACT].best)).tolist()

    def _mask(self, rows: list[int]) -> Array:
        return np.isin(np.arange(len(self.golden.rows)), rows)


def largest_errors(golden: Golden, listed: Listed) -> Array:
    expected = log_probabilities(golden.traces[EXACT], golden.top)[:, :-1]
    return np.asarray(np.where(listed.known, np.abs(listed.values - expected), 0).max(axis=1))
