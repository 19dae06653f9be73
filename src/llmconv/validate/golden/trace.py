"""The trace of a run: a summary of its logits, and random projections of its hidden states.

Whole logits would fill gigabytes. At each position a trace keeps the reference's likeliest tokens,
a slice of the vocabulary that moves from position to position, and the total mass of the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmconv.weights.dtypes import Array

TOP_TOKENS = 32
_MOST_SWEPT_TOKENS = 256
# These belong to the golden format: a file recorded with other values could not be read.
SCORED_PROMPT_POSITIONS = 256  # the last of each prompt
SKETCHED_POSITIONS = 96
SKETCH_WIDTH = 12
_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    continuation: tuple[int, ...]  # the reference's greedy tokens

    @property
    def fed(self) -> tuple[int, ...]:
        return self.ids + self.continuation[:-1]

    @property
    def scored(self) -> range:
        return range(max(0, len(self.ids) - SCORED_PROMPT_POSITIONS), len(self.fed))


@dataclass(frozen=True)
class ScoredPositions:
    """A row for each scored position of each prompt, in order."""

    prompts: Sequence[Prompt]

    @cached_property
    def prompt(self) -> Array:
        return np.repeat(np.arange(len(self.prompts)), [len(p.scored) for p in self.prompts])

    @cached_property
    def position(self) -> Array:
        return np.concatenate([np.array(prompt.scored) for prompt in self.prompts])

    @cached_property
    def decoding(self) -> Array:
        lengths = np.array([len(prompt.ids) for prompt in self.prompts])
        return np.asarray(self.position >= lengths[self.prompt])

    @cached_property
    def sketched(self) -> Array:
        """The rows whose hidden states are kept: 3/4 from prompts and 1/4 from continuations."""
        parts = (
            (~self.decoding, SKETCHED_POSITIONS * 3 // 4),
            (self.decoding, SKETCHED_POSITIONS // 4),
        )
        chosen = []
        for mask, count in parts:
            rows = np.flatnonzero(mask)
            chosen.append(
                rows[np.arange(count) * (len(rows) - 1) // (count - 1)] if len(rows) else rows
            )
        return np.unique(np.concatenate(chosen))

    def row(self, prompt: int, position: int) -> int:
        first_row = int(np.searchsorted(self.prompt, prompt))
        return first_row + position - self.prompts[prompt].scored.start

    def __len__(self) -> int:
        return len(self.prompt)


@dataclass(frozen=True)
class Trace:
    logits: Array  # [rows, columns]
    rest: Array  # [rows]: logsumexp outside the top tokens; NaN where any logit is not finite
    best: Array  # [rows]: the likeliest token; -1 where the runner gave no logits
    hidden: Array | None  # [sites, sketched rows, SKETCH_WIDTH]
    following: Array | None = None  # [rows]: the logit of the token that comes next in the text

    @property
    def present(self) -> Array:
        return np.asarray(self.best >= 0)


@dataclass(frozen=True)
class SubjectOutput:
    trace: Trace
    ran_on: str
    lengths: list[int]  # of the prompts that ran
    tokens: dict[int, list[int]] | None = None  # by prompt, where the subject chose its own
    notes: tuple[str, ...] = ()


def with_swept_columns(top: Array, vocab_size: int) -> Array:
    """Add to each row's top tokens a slice of the vocabulary, so that together they cover it."""
    swept = min(_MOST_SWEPT_TOKENS, -(-vocab_size // len(top)))
    ids = np.arange(len(top) * swept, dtype=np.int32).reshape(-1, swept) % vocab_size
    return np.concatenate([top, ids], axis=1)


def site_of(layer: int, part: str) -> int:
    """Number a hidden state's site: 0 is the embedding, then each attention and MLP output."""
    return 1 + 2 * layer + (part == "mlp")


def site_count(layers: int) -> int:
    return 1 + 2 * layers


def batches(lengths: Sequence[int], switch: int | None = None) -> Iterator[list[int]]:
    """Group the indices of sequences into passes of at most about 1024 tokens.

    longrope picks one table for a whole batch, so none mixes lengths on both sides of `switch`.
    """
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        crosses = (
            switch is not None and bool(batch) and lengths[batch[0]] <= switch < lengths[index]
        )
        if batch and (crosses or (len(batch) + 1) * lengths[index] > _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(index)
    yield batch


class Recorder:
    """Builds a trace. Without `columns` it chooses them, as the reference's first run must."""

    def __init__(
        self, rows: ScoredPositions, vocab_size: int, layers: int, top: int, columns: Array | None
    ) -> None:
        self.rows = rows
        self._vocab_size, self._top = vocab_size, top
        self._choosing = columns is None
        if columns is None:
            columns = with_swept_columns(np.zeros((len(rows), top), np.int32), vocab_size)
        self.columns = columns
        self._logits = np.zeros(self.columns.shape, np.float32)
        self._rest = np.zeros(len(rows), np.float32)
        self._following = np.zeros(len(rows), np.float32)
        self._best = np.full(len(rows), -1, np.int32)
        self._hidden = np.zeros((site_count(layers), len(rows.sketched), SKETCH_WIDTH), np.float32)
        self._sites_seen: set[int] = set()
        self._projections: dict[int, Array] = {}

    def add_logits(self, prompt: int, first_position: int, logits: Array) -> None:
        """Record the logits of consecutive positions. Padding past the vocabulary is dropped."""
        first, own = self.rows.row(prompt, first_position), self.rows.prompts[prompt]
        text = own.ids + own.continuation
        for row, padded in enumerate(logits, first):
            values = padded[: self._vocab_size].astype(np.float64)
            if self._choosing:
                self._choose_columns(row, values)
            self._logits[row] = values[self.columns[row]]
            self._best[row] = values.argmax()
            self._following[row] = values[text[self.rows.position[row] + 1]]
            if np.isfinite(values).all():
                values[self.columns[row, : self._top]] = -np.inf
                self._rest[row] = values.max() + np.log(np.exp(values - values.max()).sum())
            else:
                self._rest[row] = np.nan

    def add_hidden(self, site: int, prompt: int, states: Array) -> None:
        """Record one prompt's hidden states at a site. `states` starts at position 0."""
        sketched = self.rows.sketched
        slots = np.flatnonzero(self.rows.prompt[sketched] == prompt)
        width = states.shape[-1]
        if width not in self._projections:  # RandomState's stream is the same in every numpy
            self._projections[width] = np.random.RandomState(0).standard_normal(
                (width, SKETCH_WIDTH)
            )
        chosen = states[self.rows.position[sketched[slots]]]
        with np.errstate(invalid="ignore", over="ignore"):
            self._hidden[site, slots] = np.einsum("ph,hs->ps", chosen, self._projections[width])
        self._sites_seen.add(site)

    def trace(self) -> Trace:
        complete = len(self._sites_seen) == len(self._hidden)
        hidden = self._hidden if complete else None
        return Trace(self._logits, self._rest, self._best, hidden, self._following)

    def _choose_columns(self, row: int, values: Array) -> None:
        top = np.argpartition(-values, self._top)[: self._top]
        self.columns[row, : self._top] = top[np.argsort(-values[top], kind="stable")]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
