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
from llmconv.validate.server.spelling import Spelling
from llmconv.validate.server.transport import OutOfTimeError, Refusal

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
    # Each is a prompt's length, and what the server said it was.
    miscounts: set[tuple[int, int]] = field(default_factory=set)
    timeout: OutOfTimeError | None = None  # set if the time ran out before every step was read

    @property
    def has_logprobs(self) -> bool:
        """Whether any is nonzero. Some servers report the greedy distribution, which is all 0."""
        return any(any(step.logprobs.values()) for step in self.steps.values())


@dataclass(frozen=True)
class _Span:
    """Consecutive positions in one prompt. A position is that of the last token sent."""

    prompt: int
    start: int
    stop: int


def observe(golden: Golden, server: Server) -> Observed:
    """Read every answer, and then single positions inside the prompts, as long as time lasts."""
    prompts, reader = golden.rows.prompts, _Reader(golden, server)
    observed = reader.observed
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    # Negotiate with four tokens, which no length limit can refuse.
    server.negotiate(prompts[order[0]].ids[:4], 3, bool(golden.description.token_texts))
    answers = reader.read_answers(order)
    share = (_WITH_LOGPROBS if observed.has_logprobs else _WITHOUT_LOGPROBS) // len(prompts)
    singles: list[_Span] = []
    for answer in answers:
        first = max(_first_position(golden, answer.prompt), answer.start - share)
        singles += [_Span(answer.prompt, n, n + 1) for n in range(first, answer.start)]
    if refusals := reader.read("server: next tokens in the prompts", singles):
        raise next(iter(refusals.values()))
    if observed.timeout and not observed.steps:
        raise observed.timeout
    observed.steps = dict(sorted(observed.steps.items()))
    if not observed.has_logprobs and any(step.logprobs for step in observed.steps.values()):
        observed.notes.append("The server's log-probabilities are all 0, so they were ignored.")
        observed.steps = {row: replace(s, logprobs={}) for row, s in observed.steps.items()}
    return observed


def _first_position(golden: Golden, index: int) -> int:
    prompt, switch = golden.rows.prompts[index], golden.facts.longrope_length
    if switch and len(prompt.ids) > switch:  # a shorter start would get the other rotary table
        return max(prompt.scored.start, switch)
    return prompt.scored.start


class _Reader:
    """Fills an Observed from several threads. No two spans share a row."""

    def __init__(self, golden: Golden, server: Server) -> None:
        self._golden, self._server, self._spelling = golden, server, Spelling(golden)
        self.observed = Observed()

    def read_answers(self, order: Sequence[int]) -> list[_Span]:
        """Read the answers to these prompts, and return the spans that the server accepted."""
        prompts, observed = self._golden.rows.prompts, self.observed
        spans = [span for span in map(self._answer_span, order) if span.start < span.stop]
        refusals = self.read("server: answers", spans)
        accepted = [span for span in spans if span not in refusals]
        answered = {int(self._golden.rows.prompt[row]) for row in observed.steps}
        observed.lengths = [
            min(len(prompts[span.prompt].ids), span.stop)
            for span in accepted
            if span.prompt in answered or not observed.timeout
        ]
        for span, refusal in refusals.items():
            length = len(prompts[span.prompt].ids)
            if length <= max(observed.lengths, default=length):  # so length is not the reason
                raise refusal
            observed.notes.append(
                f"The server refused a prompt of {length} tokens: {refusal.found}"
            )
        return accepted

    def read(self, label: str, spans: Sequence[_Span]) -> dict[_Span, Refusal]:
        """Read the spans side by side, and return those that the server found too long."""
        refusals = {}
        with task(label, len(spans)) as advance:
            outcomes = self._server.transport.side_by_side(self._try_span, spans)
            for span, refusal in zip(spans, outcomes, strict=True):
                if refusal:
                    refusals[span] = refusal
                advance(1)
        return refusals

    def _answer_span(self, index: int) -> _Span:
        prompt, context = self._golden.rows.prompts[index], self._server.context_length
        stop = int(min(len(prompt.fed), (context or math.inf) - 1))  # the answer must fit too
        if stop < len(prompt.fed):
            self.observed.notes.append(
                f"The server's context of {context} tokens is too short for "
                f"prompt {index}, which has {len(prompt.fed) + 1} with its answer."
            )
        start = min(len(prompt.ids) - 1, stop - len(prompt.continuation))
        return _Span(index, max(_first_position(self._golden, index), start), stop)

    def _try_span(self, span: _Span) -> Refusal | None:
        try:
            self._read_span(span.prompt, span.start, span.stop)
        except OutOfTimeError as timeout:
            self.observed.timeout = timeout
        except Refusal as refusal:
            if not refusal.is_of_length:
                raise
            return refusal
        return None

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
        meanings = spelling.meanings(row, name, token.shows_spaces or self._server.keeps_spaces)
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
        tokens = ending_tokens(reply, count, self._spelling)
        if not tokens and reply.text and count == 1:  # as for an unfinished character
            tokens = [Token(reply.text)]
        # Some servers say "stop" when max_tokens runs out, too.
        is_end = len(tokens) < count or self._spelling.is_special(tokens[-1].name)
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
        reply = self._server.score(ids, count)
        if reply.prompt_length not in (None, len(ids)):
            self.observed.miscounts.add((len(ids), reply.prompt_length or 0))
        return reply


def ending_tokens(reply: Reply, most: int, spelling: Spelling) -> list[Token]:
    """Return the reply's tokens, and restore the stop token that trtllm-serve leaves out."""
    tokens = (reply.tokens or [])[:most]
    last = tokens[-1].name if tokens else None
    is_there = last is not None and (last == reply.stop_id or spelling.is_special(last))
    is_whole = isinstance(last, str) and not reply.may_lack_end
    if not reply.stopped or is_there or len(tokens) == most or is_whole:
        return tokens
    return [*tokens, Token("" if reply.stop_id is None else reply.stop_id)]
