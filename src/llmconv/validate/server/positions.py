"""Asks the server for its next token at positions that the reference recorded.

A server scores only the tokens that it generates. So it is sent the reference's tokens up to a
position, and its answer counts until it leaves the reference's text. The next request starts there.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from llmconv.events import task
from llmconv.validate.golden.file import Golden
from llmconv.validate.server.client import Server
from llmconv.validate.server.replies import Reply, Token
from llmconv.validate.server.spelling import Spelling, shows_spaces
from llmconv.validate.server.transport import Refusal

# How many prompt positions to test in all. Each costs a request, and a token alone tells less.
_WITH_LOGPROBS, _WITHOUT_LOGPROBS = 64, 512


@dataclass(frozen=True)
class Step:
    """What the server did at one position."""

    token: int | None  # None for a text that is none of the reference's likeliest tokens
    text: str  # to show
    decoded: bool  # computed through the KV cache, and not as a prompt's last position
    logprobs: dict[int, float]  # by id; empty if the server gave none, and NaN if invalid
    ceiling: float  # no token outside `logprobs` has a higher log-probability
    ends: bool  # the answer stopped here


@dataclass
class Observed:
    steps: dict[int, Step] = field(default_factory=dict)  # by row
    lengths: list[int] = field(default_factory=list)  # of the prompts, as far as they ran
    notes: list[str] = field(default_factory=list)
    went_on_after: set[int] = field(default_factory=set)
    miscount: tuple[int, int] | None = None  # a prompt's length, and what the server said it was

    @property
    def has_logprobs(self) -> bool:
        """Whether any is nonzero. Some servers report the greedy distribution, which is all 0."""
        return any(any(step.logprobs.values()) for step in self.steps.values())


def observe(golden: Golden, server: Server) -> Observed:
    """Query every prompt, the shortest first, so that a refusal for length can be recognised."""
    prompts, reader = golden.rows.prompts, _Reader(golden, server)
    observed = reader.observed
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    # Negotiate with four tokens, which no length limit can refuse.
    server.negotiate(prompts[order[0]].ids[:4], 3)
    with task("server: next tokens", len(prompts)) as advance:
        for index in order:
            try:
                reader.read_prompt(index)
            except Refusal as refusal:
                length = len(prompts[index].ids)
                if not refusal.is_of_length or length <= max(observed.lengths, default=length):
                    raise
                observed.notes.append(
                    f"The server refused a prompt of {length} tokens: {refusal.found}"
                )
            advance(1)
    if not observed.has_logprobs and any(step.logprobs for step in observed.steps.values()):
        observed.notes.append("The server's log-probabilities are all 0, so they were ignored.")
        observed.steps = {row: replace(s, logprobs={}) for row, s in observed.steps.items()}
    return observed


class _Reader:
    def __init__(self, golden: Golden, server: Server) -> None:
        self._golden, self._server, self._spelling = golden, server, Spelling(golden)
        self.observed = Observed()

    def read_prompt(self, index: int) -> None:
        golden, prompt = self._golden, self._golden.rows.prompts[index]
        # Positions are those of the last token sent. The context must also hold the answer.
        stop = min(len(prompt.fed), (self._server.context_length or math.inf) - 1)
        first, switch = prompt.scored.start, golden.facts.longrope_length
        if switch and len(prompt.ids) > switch:  # a shorter start would get the other rotary table
            first = max(first, switch)
        answer = max(first, min(len(prompt.ids) - 1, int(stop) - len(prompt.continuation)))
        if stop < len(prompt.fed):
            self.observed.notes.append(
                f"The server's context of {self._server.context_length} tokens is too short for "
                f"prompt {index}, which has {len(prompt.fed) + 1} with its answer."
            )
        self._read_span(index, answer, int(stop))
        budget = _WITH_LOGPROBS if self.observed.has_logprobs else _WITHOUT_LOGPROBS
        share = budget // len(golden.rows.prompts)
        for position in range(max(first, answer - share), min(answer, int(stop))):
            self._read_span(index, position, position + 1)
        if first < stop:
            self.observed.lengths.append(min(len(prompt.ids), int(stop)))

    def _read_span(self, index: int, start: int, stop: int) -> None:
        prompt = self._golden.rows.prompts[index]
        text = prompt.ids + prompt.continuation
        while start < stop:
            position = start
            for token, ends in self._generated(text[: start + 1], stop - start):
                row = self._golden.rows.row(index, position)
                is_certain = self._take(row, token, ends, text[position], position > start)
                if position > start:
                    self.observed.went_on_after.add(text[position])
                position += 1
                if not is_certain or self.observed.steps[row].token != text[position]:
                    break
            start = max(position, start + 1)

    def _take(self, row: int, token: Token, ends: bool, previous: int, decoded: bool) -> bool:
        """Record a step, unless it is unreadable. Return whether its token id is certain."""
        spelling, name = self._spelling, token.name
        if isinstance(name, str) and not spelling.is_legible(previous):
            return False  # its text may begin in the token before
        meanings = spelling.meanings(row, name, shows_spaces(token))
        chosen = meanings[0] if meanings else None
        if isinstance(name, str) and chosen is not None and not spelling.is_legible(chosen):
            return False
        logprobs = spelling.rivals(row, token)
        if token.logprob is not None:
            logprobs[self._golden.facts.vocab_size if chosen is None else chosen] = token.logprob
        by_id = bool(token.rivals) and all(isinstance(rival, int) for rival in token.rivals)
        listed = [*token.rivals.values(), token.logprob or 0.0]
        ceiling = min(token.rivals.values()) if by_id else max(listed)
        shown = self._server.transport.shown(name) if chosen is None else self._golden.text(chosen)
        self.observed.steps[row] = Step(chosen, shown, decoded, logprobs, ceiling, ends)
        return len(meanings) == 1

    def _generated(self, ids: Sequence[int], count: int) -> Iterator[tuple[Token, bool]]:
        """Yield each token that the server generates, and whether the answer ends there."""
        if self._server.gives_only_text:
            yield from self._from_growing_texts(ids, count)
            return
        reply = self._complete(ids, count)
        tokens = ending_tokens(reply, count, self._spelling.special)
        if not tokens and reply.text and count == 1:  # as for an unfinished character
            tokens = [Token(reply.text)]
        # Some servers say "stop" when max_tokens runs out, too.
        is_end = len(tokens) < count or tokens[-1].name in {"", *self._spelling.special}
        for number, token in enumerate(tokens, 1):
            yield token, reply.stopped and is_end and number == len(tokens)

    def _from_growing_texts(self, ids: Sequence[int], count: int) -> Iterator[tuple[Token, bool]]:
        """Yield the tokens of a text-only server, by asking for one more token each time."""
        before, added = "", None
        for length in range(1, count + 1):
            reply = self._complete(ids, length)
            if not reply.text.startswith(before):  # a near-tie went the other way this time
                return
            if added == "" and reply.stopped and reply.text == before:  # that one was the end
                return
            before, added = reply.text, reply.text[len(before) :]
            yield Token(added), reply.stopped and not added

    def _complete(self, ids: Sequence[int], count: int) -> Reply:
        reply = self._server.complete(ids, count)
        if reply.prompt_length not in (None, len(ids)):
            self.observed.miscount = (len(ids), reply.prompt_length or 0)
        return reply


def ending_tokens(reply: Reply, most: int, special: set[int]) -> list[Token]:
    """Return the reply's tokens, and restore the stop token that trtllm-serve leaves out."""
    tokens = (reply.tokens or [])[:most]
    last = tokens[-1].name if tokens else None
    is_there = last is not None and (last == reply.stop_id or last in special)
    if not reply.stopped or is_there or len(tokens) == most or isinstance(last, str):
        return tokens
    return [*tokens, Token("" if reply.stop_id is None else reply.stop_id)]
