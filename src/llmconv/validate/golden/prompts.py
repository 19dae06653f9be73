"""Chooses the token ids to test with, and how far to continue each prompt."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

from llmconv.data.samples import DataSet, SampleTokens
from llmconv.errors import InputError
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.passages import PASSAGES

# A file with more rows than the first number is taken for a data set, and sampled.
_MOST_PROMPTS, _SAMPLED_PROMPTS = 64, 16
_SAMPLED_TOKENS, _SAMPLED_CHARACTERS = 512, 2000
_MOST_CHARACTERS_PER_TOKEN = 32
_PAST_THE_THRESHOLD = 64
# The most that one long prompt may cost: about two minutes on two cores, 2**28 attention scores.
_AFFORDABLE_FLOPS = 2e13
_AFFORDABLE_SCORES = 2**28
_NEW_TOKENS = 16
_MANY_PARAMETERS = 2e9  # each new token reads all weights, so such a model gets half as many


@dataclass(frozen=True)
class Request:
    ids: tuple[int, ...]
    new_tokens: int
    is_cut: bool = False  # to the longest prompt that the subject takes


@dataclass(frozen=True)
class LengthLimits:
    """The most tokens that a subject takes: in a prompt, and in a prompt with its answer."""

    max_prompt: int
    max_total: int


@dataclass(frozen=True)
class PromptPlan:
    """How many tokens to test with.

    A `brief` plan is for a subject whose weights and settings can all be read. Its prompts need
    only show that the parts are wired together correctly.
    """

    facts: ModelFacts
    limits: LengthLimits
    brief: bool = False

    def built_in_lengths(self) -> list[int]:
        facts, limits = self.facts, self.limits
        count, longest = (2, 48) if self.brief else (4, 128)
        total = min(limits.max_total, facts.longrope_length or limits.max_total)
        new_tokens = self._most_new_tokens(built_in=True)
        length = max(1, min(longest, limits.max_prompt, total - new_tokens))
        lengths = [length] * math.ceil(count * longest / length)
        for threshold in [] if self.brief else sorted(facts.thresholds.values()):
            longer = threshold + _PAST_THE_THRESHOLD
            longer = min(longer, limits.max_prompt, limits.max_total - new_tokens)
            if max(lengths) <= threshold < longer and _affordable(facts, longer):
                lengths.append(longer)
        return lengths

    def new_tokens(self, length: int, built_in: bool) -> int:
        # HF switches its longrope table as a sequence grows; TensorRT-LLM keeps the prompt's.
        switch, total = self.facts.longrope_length, self.limits.max_total
        total = min(switch, total) if switch and length <= switch else total
        most = _NEW_TOKENS // 2 if self.facts.parameters > _MANY_PARAMETERS else _NEW_TOKENS
        return max(1, min(most, self._most_new_tokens(built_in), total - length))

    @property
    def longest_prompt(self) -> int:
        return min(self.limits.max_prompt, self.limits.max_total - 1)

    def requests(self, data: DataSet | None, tokenizer: Any) -> list[Request]:
        if data is None:
            lengths = enumerate(self.built_in_lengths())
            passages = [_passage(self.facts, tokenizer, *numbered) for numbered in lengths]
            return [Request(ids, self.new_tokens(len(ids), built_in=True)) for ids in passages]
        requests, longest = [], self.longest_prompt
        for ids in _users_prompts(data, tokenizer, self.facts.vocab_size, longest):
            new_tokens = self.new_tokens(min(len(ids), longest), built_in=False)
            requests.append(Request(tuple(ids[:longest]), new_tokens, len(ids) > longest))
        return requests

    def _most_new_tokens(self, built_in: bool) -> int:
        most, total = 4 if self.brief else _NEW_TOKENS, self.limits.max_total
        total = min(total, self.facts.longrope_length or total)
        return max(1, min(most, total // 4)) if built_in else most


def prompt_count(data: DataSet) -> int:
    return len(data.samples) if len(data.samples) <= _MOST_PROMPTS else _SAMPLED_PROMPTS


def _users_prompts(
    data: DataSet, tokenizer: Any, vocab_size: int, longest: int
) -> Iterator[list[int]]:
    """Yield each row of a file of prompts. Of a whole data set, yield one part of a few rows."""
    chance, is_sampled = random.Random(0), prompt_count(data) < len(data.samples)
    for number in sorted(chance.sample(range(len(data.samples)), prompt_count(data))):
        sample = data.samples[number]
        width = _SAMPLED_CHARACTERS if is_sampled else _MOST_CHARACTERS_PER_TOKEN * longest
        row, parts = (
            SampleTokens(sample, tokenizer, vocab_size),
            math.ceil(sample.characters / width),
        )
        index = chance.randrange(parts) if is_sampled else 0
        # Without the token that begins every text, many models are far noisier.
        start = tokenizer.encode("")[:1] if index and not sample.ids else []
        if not (ids := start + row.part(index, parts)):
            raise InputError(f"{sample.where} has no tokens", fix="remove it")
        yield ids[:_SAMPLED_TOKENS] if is_sampled else ids


def untested(facts: ModelFacts, lengths: list[int]) -> list[str]:
    """Return a note for each length threshold that no prompt exceeds."""
    return [
        f"No prompt is longer than the {name} of {threshold} tokens, so it was not tested by "
        "running. Pass a longer prompt with --prompts."
        for name, threshold in facts.thresholds.items()
        if max(lengths) <= threshold
    ]


def _affordable(facts: ModelFacts, length: int) -> bool:
    flops, scores = 2 * facts.parameters * length, facts.heads * length**2
    return flops <= _AFFORDABLE_FLOPS and scores <= _AFFORDABLE_SCORES


def _passage(facts: ModelFacts, tokenizer: Any, index: int, length: int) -> tuple[int, ...]:
    if tokenizer is None:
        generator = random.Random(index)
        return tuple(int(generator.random() * facts.vocab_size) for _ in range(length))
    first = index % len(PASSAGES)
    ids = [
        token % facts.vocab_size
        for token in tokenizer.encode("\n\n".join(PASSAGES[first:] + PASSAGES[:first]))
    ]
    # Where positions are few, later prompts go on from where earlier ones stopped.
    skip = index // len(PASSAGES) * length
    return tuple(islice(chain(ids[:1], islice(cycle(ids[1:] or ids), skip, None)), length))
