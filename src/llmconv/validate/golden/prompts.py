"""Chooses the token ids to test with, and how far to continue each prompt."""

import math
import random
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

from llmconv.errors import InputError
from llmconv.hf.prompt_file import PromptEntry
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.passages import PASSAGES

PROMPT_TOKENS = 512  # in all; fewer hide faults in the positions
NEW_TOKENS = 16
_LARGE_MODEL = 2e9  # parameters; each new token reads them all, so such a model gets half as many
_PROMPT_LENGTH = 128
_PAST_THE_EDGE = 64
# What one long prompt may cost in a pass: about two minutes on two cores, and 1 GB of scores.
_AFFORDABLE_FLOPS = 2e13
_AFFORDABLE_SCORES = 2**28


@dataclass(frozen=True)
class Request:
    ids: tuple[int, ...]
    new_tokens: int


@dataclass(frozen=True)
class LengthLimits:
    """The most tokens that a subject takes: in a prompt, and in a prompt with its answer."""

    max_prompt: int
    max_total: int


def built_in(facts: ModelFacts, tokenizer: Any, limits: LengthLimits) -> list[Request]:
    total = min(limits.max_total, facts.longrope_length or limits.max_total)
    new_tokens = max(1, min(NEW_TOKENS, total // 4))
    length = max(1, min(_PROMPT_LENGTH, limits.max_prompt, total - new_tokens))
    lengths = [length] * math.ceil(PROMPT_TOKENS / length)
    for edge in sorted(facts.edges.values()):
        longer = min(edge + _PAST_THE_EDGE, limits.max_prompt, limits.max_total - new_tokens)
        if max(lengths) <= edge < longer and _affordable(facts, longer):
            lengths.append(longer)
    prompts = [_passage(facts, tokenizer, index, size) for index, size in enumerate(lengths)]
    return [Request(ids, _new_tokens(facts, len(ids), limits, new_tokens)) for ids in prompts]


def from_entries(
    entries: list[PromptEntry], facts: ModelFacts, tokenizer: Any, limits: LengthLimits
) -> list[Request]:
    requests = []
    for entry in entries:
        ids = tuple(entry.ids or _encode(entry, tokenizer))
        if not ids or not all(0 <= token < facts.vocab_size for token in ids):
            raise InputError(
                f"{entry.where} has no tokens, or ids outside the vocabulary of {facts.vocab_size}",
                fix="tokenize it with this model's tokenizer",
            )
        if len(ids) > (longest := min(limits.max_prompt, limits.max_total - 1)):
            raise InputError(
                f"{entry.where} has {len(ids)} tokens, and at most {longest} fit", fix="shorten it"
            )
        requests.append(Request(ids, _new_tokens(facts, len(ids), limits, NEW_TOKENS)))
    return requests


def untested(facts: ModelFacts, lengths: list[int]) -> list[str]:
    """What prompts of these lengths cannot show."""
    return [
        f"No prompt passes the {name} of {edge} tokens, so it was not tested; "
        "pass a longer one with --prompts."
        for name, edge in facts.edges.items()
        if max(lengths) <= edge
    ]


def _new_tokens(facts: ModelFacts, length: int, limits: LengthLimits, wanted: int) -> int:
    # HF switches its longrope table as a sequence grows; TensorRT-LLM keeps the prompt's.
    edge = facts.longrope_length
    if facts.parameters > _LARGE_MODEL:
        wanted = min(wanted, NEW_TOKENS // 2)
    limit = min(edge, limits.max_total) if edge and length <= edge else limits.max_total
    return max(1, min(wanted, limit - length))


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


def _encode(entry: PromptEntry, tokenizer: Any) -> list[int]:
    if tokenizer is None:
        raise InputError(
            f"{entry.where} is text, but the model has no tokenizer that loads",
            fix='put its tokenizer files beside it, or write {"input_ids": [...]} on each line',
        )
    try:
        if entry.messages is None:
            return list(tokenizer.encode(entry.text))
        answer = entry.messages[-1]["role"] != "assistant"
        text = tokenizer.apply_chat_template(
            entry.messages, tokenize=False, add_generation_prompt=answer
        )
        return list(tokenizer.encode(text, add_special_tokens=False))
    except Exception as error:  # a chat template can raise anything
        raise InputError(
            f"{entry.where} cannot be tokenized",
            found=str(error)[:200],
            fix="give the prompt as plain text, or as token ids",
        ) from error
