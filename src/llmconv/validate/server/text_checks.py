"""Checks that a server turns text and chats into the reference's token ids.

If the server returns its ids, they are compared. Otherwise the token count must match, and the
server must answer the text as it answers the reference's ids, within its own run-to-run noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

from llmconv.files.documents import Json
from llmconv.validate.golden.file import RECORD_AGAIN, Golden
from llmconv.validate.golden.tokenizer import ChatSample, TextSample
from llmconv.validate.golden.trace import shared_length
from llmconv.validate.judge.bounds import NOISE_FACTOR
from llmconv.validate.judge.findings import Findings
from llmconv.validate.server.client import Server
from llmconv.validate.server.replies import PART_OF_A_CHARACTER, Reply
from llmconv.validate.server.transport import Refusal

TOKENIZER, TEMPLATE = "tokenizer_differences", "wrong_chat_template"
_ANSWER_TOKENS = 8
_ROUNDS = 3
_SAME = 1e-6  # a gap between log-probabilities this small comes from printing them
_AROUND, _MOST_QUOTED = 24, 100  # characters: beside a difference, and of the difference itself
_LONGEST_DATE = 4  # by how many tokens one date may be longer than another
_FIXES = {
    TOKENIZER: "serve the tokenizer that was saved with the fine-tune",
    TEMPLATE: "serve the fine-tune's chat template, and let nothing add to the messages",
}

_Sample = TextSample | ChatSample


@dataclass(frozen=True)
class _Outcome:
    fault: str | None = None
    doubt: str | None = None
    judged_by: str | None = None  # the indirect evidence, if the server did not return its ids


def check_texts(golden: Golden, server: Server, findings: Findings) -> None:
    described, serving = golden.description, golden.description.serving
    if serving is None and (described.tokenizer or TOKENIZER in golden.gaps.checks):
        findings.skip(TOKENIZER, TEMPLATE, because="this golden file has no samples for a server")
        cause = "This golden file cannot show a wrong tokenizer or chat template on a server."
        findings.doubts.append((cause, RECORD_AGAIN))
        return
    if serving is None:
        findings.skip(TOKENIZER, TEMPLATE, because="the reference has no tokenizer that loads")
        return
    of_texts = _try_all(serving.texts, golden, server, in_words=False)
    _judge(TOKENIZER, "tokenizer", of_texts, findings)
    if not (described.tokenizer and described.tokenizer.chat_template):
        findings.skip(TEMPLATE, because="the reference has no chat template")
        return
    try:
        # Only the right tokenizer can turn the reference's ids into the reference's text.
        in_words = not any(outcome.fault for outcome in of_texts)
        outcomes = _try_all(serving.chats, golden, server, in_words)
    except Refusal as refusal:
        if refusal.lacks_route:
            findings.skip(TEMPLATE, because="the server has no /v1/chat/completions")
            return
        if not refusal.is_of_template:
            raise
        outcomes = [_Outcome(f"is missing, or refuses a sample chat ({refusal.found})")]
    _judge(TEMPLATE, "chat template", outcomes, findings)


def _judge(name: str, part: str, outcomes: list[_Outcome], findings: Findings) -> None:
    outcomes = outcomes or [_Outcome(doubt="no recorded sample fits the server's context")]
    faults = [f"The server's {part} {outcome.fault}." for outcome in outcomes if outcome.fault]
    doubt = next((outcome.doubt for outcome in outcomes if outcome.doubt), None)
    if doubt and not faults:
        findings.skip(name, because=doubt)
        fix = "record the reference again with --no-cache, or validate the folder that is served"
        findings.doubts.append((f"The server's {part} is not proven: {doubt}.", fix))
        return
    findings.at_most(name, len(faults), 0)
    findings.explain(faults[:1], _FIXES[name])
    if not faults and (basis := next(filter(None, (o.judged_by for o in outcomes)), None)):
        findings.notes.append(
            f"The server does not return token ids, so its {part} was judged by token counts and "
            f"by {basis}."
        )


def _try_all(
    samples: Sequence[_Sample], golden: Golden, server: Server, in_words: bool
) -> list[_Outcome]:
    """Try one sample at a time: in a batch, the noise could hide a wrong template."""
    outcomes = []
    for sample in samples:
        try:
            outcomes.append(_try(sample, golden, server, in_words))
        except Refusal as refusal:
            if not refusal.is_of_length:
                raise
    return outcomes


def _try(sample: _Sample, golden: Golden, server: Server, in_words: bool) -> _Outcome:
    """With `in_words`, wrong ids are shown as text, if the server can detokenize them."""
    prompt: str | list[Json] = sample.text if isinstance(sample, TextSample) else [*sample.messages]
    ids = server.tokenized(prompt)
    if ids is not None and isinstance(sample, TextSample):
        return _Outcome(_id_fault(sample, ids, golden))
    # Send a chat even if its ids are known: a gateway may add to it on the chat route alone.
    reply = server.answer(prompt, _ANSWER_TOKENS)
    if (ids := reply.prompt_ids or ids) is not None:
        count = reply.prompt_length or len(ids)
        fault = _id_fault(sample, ids, golden)
        if fault and in_words and isinstance(sample, ChatSample):
            fault = _text_fault(sample, ids, server) or fault
        fault = fault or _count_fault(count, len(ids))
        if fault or isinstance(sample, TextSample):
            return _Outcome(fault)
        # Right ids do not show that it is the model which answers on this route.
        return replace(_compare_answers(ids, prompt, reply, server), judged_by=None)
    if reply.prompt_length is None:
        return _Outcome(doubt="the server does not count a prompt's tokens")
    if fault := _count_fault(reply.prompt_length, len(sample.ids)):
        outcome = _Outcome(fault)
    else:
        outcome = _compare_answers(sample.ids, prompt, reply, server)
    is_dated = isinstance(sample, ChatSample) and sample.around_date
    is_near = abs(reply.prompt_length - len(sample.ids)) <= _LONGEST_DATE
    if is_dated and is_near and not outcome.judged_by:
        return _Outcome(
            doubt="the template prints the date, which may have changed since recording"
        )
    return outcome


def _id_fault(sample: _Sample, ids: list[int], golden: Golden) -> str | None:
    expected, agreed = sample.ids, shared_length(sample.ids, ids)
    if ids == expected:
        return None
    if isinstance(sample, ChatSample) and sample.around_date:
        before, after = sample.around_date
        is_same_around = agreed >= before and shared_length(expected[::-1], ids[::-1]) >= after
        if is_same_around and abs(len(ids) - len(expected)) <= _LONGEST_DATE:
            return None
    ours, theirs = (each[agreed : agreed + 4] for each in (ids, expected))
    return (
        f"is not the reference's: from token {agreed} of a sample it gives the ids {ours}, "
        f"where the reference has {theirs}, {golden.text(*theirs)!r}"
    )


def _text_fault(sample: ChatSample, ids: list[int], server: Server) -> str | None:
    """Quote where the server's chat differs from the reference's. None if no text shows that."""
    found, expected = server.detokenized(ids), server.detokenized(sample.ids)
    if found is None or expected is None or found == expected:
        return None
    ours, theirs = [*map(ord, found)], [*map(ord, expected)]
    head = shared_length(ours, theirs)
    tail = shared_length(ours[head:][::-1], theirs[head:][::-1])
    # If all is right up to the date, the first difference may be only that date.
    is_past_date = sample.around_date and shared_length(sample.ids, ids) >= sample.around_date[0]

    def quoted(text: str) -> str:
        start, stop = head, len(text) - tail
        if is_past_date:
            start = max(start, stop - _MOST_QUOTED)
        start, stop = max(0, start - _AROUND), min(stop, start + _MOST_QUOTED) + _AROUND
        excerpt = server.transport.shown(text[start:stop])
        return f'"{"..." * (start > 0)}{excerpt}{"..." * (stop < len(text))}"'

    return (
        f"is not the reference's: for a sample chat it writes {quoted(found)}, "
        f"where the reference has {quoted(expected)}"
    )


def _count_fault(count: int, expected: int) -> str | None:
    if count == expected:
        return None
    return f"is not the reference's: it makes {count} tokens of a sample, and not {expected}"


def _compare_answers(
    ids: list[int], prompt: str | list[Json], first: Reply, server: Server
) -> _Outcome:
    """Compare the server's answers to a prompt and to the reference's ids for that prompt.

    Caching and batching can change the numbers for equal ids, so repeats measure that noise.
    """
    of_chat = not isinstance(prompt, str)
    by_ids, by_text = [server.answer_ids(ids, _ANSWER_TOKENS, of_chat)], [first]
    ended_at_once = first.stopped and not first.text and not first.tokens
    is_scored = _has_logprobs(by_ids[0]) and (_has_logprobs(first) or ended_at_once)
    gap = _logprob_gap if is_scored else _text_gap
    passed = _Outcome(judged_by="its log-probabilities" if is_scored else "its greedy answers")
    for _ in range(_ROUNDS):
        if min(gap(*pair) for pair in product(by_ids, by_text)) <= _SAME:
            return passed
        # Three requests a round, so that two replicas that take turns both get both kinds.
        by_ids.append(server.answer_ids(ids, _ANSWER_TOKENS, of_chat))
        by_text += [server.answer(prompt, _ANSWER_TOKENS) for _ in range(2)]
    apart = min(gap(*pair) for pair in product(by_ids, by_text))
    # The first of each kind may have missed the prefix cache, which would overstate the noise.
    repeats = [*combinations(by_ids[1:], 2), *combinations(by_text[1:], 2)]
    noise = max(filter(math.isfinite, (gap(*pair) for pair in repeats)), default=0)
    if apart <= max(_SAME, NOISE_FACTOR * noise):
        return passed
    if is_scored:
        return _Outcome(
            "is not the reference's: a sample and its correct ids get different answers"
        )
    return _Outcome(doubt="a sample and its correct ids get differently worded answers")


def _has_logprobs(reply: Reply) -> bool:
    logprobs = [token.logprob or 0.0 for token in reply.tokens or ()]
    return any(logprobs) and all(map(math.isfinite, logprobs))


def _logprob_gap(first: Reply, second: Reply) -> float:
    """Return the largest gap in the chosen tokens' log-probabilities, until the tokens differ.

    The alternatives are not compared, since the two routes list them differently. The gap is
    infinite if the same tokens come with another text or another end, which no noise explains.
    """
    texts = sorted(
        (r.text.replace(PART_OF_A_CHARACTER, "").strip() for r in (first, second)), key=len
    )
    has_other_text, gaps = texts[0] not in texts[1], []
    ours, theirs = first.tokens or [], second.tokens or []
    for one, other in zip(ours, theirs, strict=False):
        lower, higher = sorted((one.logprob or 0, other.logprob or 0))
        gaps.append(higher - lower)
        if one.name != other.name:
            if has_other_text:  # so it is another token, and not another spelling
                # In the other reply, the likelier token had at most what that reply's choice left.
                gaps.append(higher - math.log(max(-math.expm1(lower), _SAME)))
            return max(gaps)
    # One route may leave out the token that ends an answer.
    has_other_end = first.stopped != second.stopped and abs(len(ours) - len(theirs)) > 1
    return math.inf if has_other_text or has_other_end else max(gaps, default=math.inf)


def _text_gap(by_ids: Reply, by_text: Reply) -> float:
    """Return 0 if the texts agree. A substring will do: chat replies can lose reasoning marks."""
    whole, part = by_ids.text.strip(), by_text.text.strip()
    return 0 if part in whole and (part or not whole) else math.inf
