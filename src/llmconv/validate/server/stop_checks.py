"""Checks that a server ends an answer at the ids that end the reference's, and at no others."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

from llmconv.text import listing
from llmconv.validate.golden.file import RECORD_AGAIN, Golden
from llmconv.validate.golden.tokenizer import Ending
from llmconv.validate.judge.findings import Findings
from llmconv.validate.server.client import Server
from llmconv.validate.server.positions import Observed, ending_tokens
from llmconv.validate.server.spelling import Spelling
from llmconv.validate.server.transport import Refusal

STOPS = "wrong_stop_ids"
_PAST_THE_END = 3  # tokens to request when the first one should end the answer
_TO_FIND_AN_END = 128  # tokens to request when the reference's own end was not recorded


@dataclass
class _Seen:
    stopped_at: set[int] = field(default_factory=set)
    went_on_after: set[int] = field(default_factory=set)
    stopped_unnamed: bool = False  # the server stopped at an id that it left out of the reply


def check_stops(
    golden: Golden, server: Server, observed: Observed, tie: float | None, findings: Findings
) -> None:
    """Check the stop ids. `tie` is the near-tie margin, or None if a model check has failed."""
    described, spelling = golden.description, Spelling(golden)
    if not findings.supports(STOPS):
        return
    if described.stop_ids is None:
        findings.skip(STOPS, because="the reference names no end-of-sequence id")
        return
    required = set(described.stop_ids.required)
    ends = {step.token for step in observed.steps.values() if step.ends}
    seen = _Seen({token for token in ends if token is not None}, set(observed.went_on_after))
    for ending in described.serving.endings if described.serving else ():
        if ending.stop_id is not None or not (seen.stopped_at & required or seen.stopped_unnamed):
            _finish(ending, server, spelling, tie, seen)
    if server.has_logit_bias:
        for token in sorted(required - seen.stopped_at - seen.went_on_after):
            _force(token, golden, server, seen)

    faults = []
    if ignored := sorted(required & seen.went_on_after):
        faults.append(f"Answers do not stop: the server goes on after id {listing(ignored)}.")
    if surplus := sorted(seen.stopped_at - spelling.special):
        faults.append(f"Answers are cut short: the server stops at id {listing(surplus, 5)}.")
    if faults or seen.stopped_at & required or seen.stopped_unnamed:
        fix = (
            "serve the model with a generation_config.json whose eos_token_id is "
            f"{sorted(required)}"
        )
        findings.count(STOPS, faults, fix)
        if not faults and not seen.stopped_unnamed and (untried := required - seen.stopped_at):
            findings.notes.append(f"No answer ended with the stop id {listing(sorted(untried))}.")
        return
    findings.skip(STOPS, because="no answer came to its end")
    if described.tokenizer and described.tokenizer.chat_template:
        fix = (
            "pass --prompts that end just before an answer does"
            if described.serving
            else RECORD_AGAIN
        )
        findings.doubts.append(("No answer came to its end, so stopping is not proven.", fix))


def _finish(
    ending: Ending, server: Server, spelling: Spelling, tie: float | None, seen: _Seen
) -> None:
    """Send a chat whose answer is complete or nearly so, and record where the server stops."""
    wanted = _TO_FIND_AN_END if ending.stop_id is None else _PAST_THE_END
    count = int(min(wanted, (server.context_length or math.inf) - len(ending.ids)))
    if count < _PAST_THE_END:
        return
    try:
        reply = server.complete(ending.ids, count)
    except Refusal as refusal:
        if refusal.is_of_length:
            return
        raise
    names = [token.name for token in ending_tokens(reply, count, spelling)]
    seen.went_on_after.update(name for name in names[:-1] if isinstance(name, int))
    last = names[-1] if names and reply.stopped else None
    if isinstance(last, int):
        seen.stopped_at.add(last)
    elif ending.stop_id is None:
        # Only ids count: text would not show a stop id that the server passed on the way.
        seen.stopped_unnamed |= reply.stopped and any(isinstance(name, int) for name in names)
    if ending.stop_id is not None and tie is not None and ending.margin > tie:
        # The reference clearly chose to stop, so a server that goes on hides or bans that id.
        at_once = reply.stopped and max(len(names), reply.length or 0) <= 1
        if not at_once or (reply.text and not isinstance(last, int)):
            seen.went_on_after.add(ending.stop_id)
        elif not isinstance(last, int):
            seen.stopped_at.add(ending.stop_id)
    elif reply.stopped and reply.tokens == [] and not isinstance(last, int):
        seen.stopped_unnamed = True  # quantization noise can make a near-tie of every end


def _force(token: int, golden: Golden, server: Server, seen: _Seen) -> None:
    """Force a stop id that no answer reached, by logit_bias. The reply must show that id."""
    with suppress(Refusal):
        reply = server.complete(golden.rows.prompts[0].ids[:4], _PAST_THE_END, forced=token)
        names = [each.name for each in reply.tokens or ()]
        if names[:1] == [token]:
            if reply.stopped and len(names) == 1:
                seen.stopped_at.add(token)
            else:
                seen.went_on_after.add(token)
