"""Checks the answers that a client gets when it overrides none of the server's penalties."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from llmconv.validate.golden.file import EXACT, RECORD_AGAIN, Golden
from llmconv.validate.judge.findings import Findings
from llmconv.validate.server.client import Server
from llmconv.validate.server.positions import Observed
from llmconv.validate.server.replies import Name
from llmconv.validate.server.spelling import Spelling
from llmconv.validate.server.transport import Refusal
from llmconv.weights.dtypes import Array

DEFAULTS = "wrong_generation_settings"
_SENSITIVE_ROWS = 8
_FIX = "remove the server's default penalties, or make them those of the reference"


def check_defaults(
    golden: Golden, server: Server, observed: Observed, tie: float | None, findings: Findings
) -> None:
    """`tie` is the margin of a near-tie, or None if the server has another model anyway."""
    if tie is None:
        findings.skip(DEFAULTS, because="default penalties cannot be judged on wrong outputs")
        return
    files, spelling = golden.description.files, Spelling(golden)
    stated = files.generation.get("repetition_penalty") if files else None
    # A server may apply the reference's own penalty, or ignore generation_config.json.
    penalties = {1.0, float(stated)} if isinstance(stated, int | float) and stated > 0 else {1.0}
    answered = list(_tokens_by_default(golden, server, observed, tie, penalties))
    for row, name in answered:
        meanings = spelling.meanings(row, name, keeps_spaces=False)
        if not any(_is_near_best(golden, row, meanings, p, tie) for p in penalties):
            expected = golden.text(int(golden.traces[EXACT].best[row]))
            found = golden.text(meanings[0]) if meanings else server.transport.shown(name)
            cause = (
                f"With its own defaults, the server answers {found!r} where the reference has "
                f"{expected!r}. It applies a penalty, such as repetition_penalty."
            )
            if files:
                findings.count(DEFAULTS, [cause], _FIX)
            else:  # this golden file does not say whether the reference has a penalty too
                findings.doubts.append((cause, RECORD_AGAIN))
            return
    if answered:
        findings.count(DEFAULTS, [], _FIX)
    else:
        findings.skip(DEFAULTS, because="no answer with the server's defaults could be read")


def _tokens_by_default(
    golden: Golden, server: Server, observed: Observed, tie: float, penalties: set[float]
) -> Iterator[tuple[int, Name]]:
    """Yield rows with the server's token, for as long as it stays on the reference's text."""
    rows, spelling, best = golden.rows, Spelling(golden), golden.traces[EXACT].best
    agreed = {row for row, step in observed.steps.items() if step.token == best[row]}
    # Whole answers show the penalties on generated tokens, and single tokens those on the prompt.
    prompts = enumerate(rows.prompts)
    answers = [(rows.row(n, len(p.ids) - 1), len(p.continuation)) for n, p in prompts]
    sensitive = {row for penalty in penalties for row in _sensitive(golden, agreed, penalty, tie)}
    spans = [*answers, *((row, 1) for row in sorted(sensitive))]

    def read(span: tuple[int, int]) -> list[Name]:
        first, most = span
        count = next((n for n in range(most) if first + n not in agreed), most)
        with suppress(Refusal):
            if count:
                reply = server.complete_with_defaults(_text_before(golden, first), count)
                if reply.tokens is None and count == 1 and reply.text:
                    return [reply.text]
                return [token.name for token in reply.tokens or ()][:count]
        return []

    replies = server.transport.side_by_side(read, spans)
    for (first, _), names in zip(spans, replies, strict=True):
        for row, name in enumerate(names, first):
            yield row, name
            if best[row] not in spelling.meanings(row, name, keeps_spaces=False):
                break


def _sensitive(golden: Golden, rows: set[int], penalty: float, tie: float) -> list[int]:
    """Return the rows whose best token is a repeat that a slightly higher penalty would drop."""
    logits, needed = golden.traces[EXACT].logits, {}
    for row in rows:
        is_repeat = np.isin(golden.columns[row, : golden.top], _text_before(golden, row))
        own, others = _lowered(logits[row, 0], penalty), logits[row, : golden.top][~is_repeat]
        if is_repeat[0] and len(others) and own - others[0] > tie:
            needed[row] = (own - others[0] + tie) / (abs(own) + 1e-6)
    return sorted(needed, key=needed.__getitem__)[:_SENSITIVE_ROWS]


def _is_near_best(
    golden: Golden, row: int, tokens: Sequence[int], penalty: float, tie: float
) -> bool:
    columns, logits = (
        golden.columns[row, : golden.top],
        golden.traces[EXACT].logits[row, : golden.top],
    )
    scores = np.where(
        np.isin(columns, _text_before(golden, row)), _lowered(logits, penalty), logits
    )
    return bool((scores[np.isin(columns, tokens)] >= scores.max() - tie * max(1, penalty)).any())


def _lowered(logits: Array, penalty: float) -> Array:
    return np.where(logits > 0, logits / penalty, logits * penalty)


def _text_before(golden: Golden, row: int) -> tuple[int, ...]:
    return golden.rows.prompts[int(golden.rows.prompt[row])].fed[
        : int(golden.rows.position[row]) + 1
    ]
