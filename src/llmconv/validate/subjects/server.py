"""A running OpenAI-compatible server as the subject. It needs neither torch nor transformers."""

import numpy as np

from llmconv.errors import InputError
from llmconv.events import task
from llmconv.text import listing
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import HALF_DTYPES, RECORD_AGAIN, Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits, untested
from llmconv.validate.judge.checks import near_tie
from llmconv.validate.judge.findings import DESCRIPTIONS, Findings
from llmconv.validate.judge.topics import TOKENIZER_PARTS
from llmconv.validate.server.address import Address, api_key
from llmconv.validate.server.client import Server, connect
from llmconv.validate.server.default_checks import check_defaults
from llmconv.validate.server.model_checks import (
    Evidence,
    ServerBounds,
    check_model,
    closest_model_told_apart,
)
from llmconv.validate.server.positions import observe
from llmconv.validate.server.stop_checks import check_stops
from llmconv.validate.server.text_checks import TEMPLATE, TOKENIZER, check_texts
from llmconv.validate.server.transport import Transport
from llmconv.validate.subjects.base import Comparison, Observation, Subject

_DESCRIPTIONS = DESCRIPTIONS | {
    "nonfinite_positions": "positions whose log-probabilities are NaN, infinite or above zero",
    "kl": "mean KL divergence from the reference, as far as the listed tokens show it",
    "max_logit_error": "the largest error in any log-probability that the server listed",
    "adapter_missing_in_logits": "the share of the adapter's effect that the probabilities lack",
    TOKENIZER: "sample texts that the server tokenizes differently from the reference",
    TEMPLATE: "sample chats that the server turns into other ids than the reference does",
}


class ServerSubject(Subject):
    kind = "server"
    descriptions = _DESCRIPTIONS

    def __init__(self, address: Address, model: str | None, timeout: float) -> None:
        """Connect at once, so that a server that is down is reported before any long work."""
        self._transport = Transport(address, api_key(address), timeout)
        self._server = connect(self._transport, model)

    @property
    def noun(self) -> str:
        return self.kind

    def needs(self, facts: ModelFacts, has_adapter: bool) -> tuple[LengthLimits, Coverage]:
        """Ask for the noise of both 16-bit dtypes, since a server does not report its own."""
        longest = min(facts.positions, self._server.context_length or facts.positions)
        return LengthLimits(longest, longest), Coverage()

    def check_model(self, comparison: Comparison, findings: Findings) -> Observation:
        """Ask for next tokens by id, which tests the model without its tokenizer."""
        golden, options, server = comparison.golden, comparison.options, self._server
        _require_noise(golden)
        self._transport.restart_clock()  # recording the reference does not count
        self._observed = observed = observe(golden, server)
        evidence = Evidence(golden, observed)
        bounds = check_model(evidence, options, findings)
        self._near_tie = None if findings.failed else near_tie(bounds.whole, options)
        findings.notes += [_method(evidence, server, bounds), *observed.notes]
        findings.notes += untested(golden.facts, observed.lengths or [0])
        findings.limits.append(closest_model_told_apart(evidence, bounds, options))
        hidden = ("wrong_weight_rows", "wrong_settings", "hidden_error")
        findings.skip(*hidden, because="a server shows only its outputs")
        scored, steps = np.flatnonzero(evidence.scored).tolist(), observed.steps
        return Observation(
            ran_on=server.kind,
            url=self._transport.root,
            precision=bounds.dtype,
            bounds=bounds.whole,
            covered=evidence.covered,
            decoded=evidence.decoded,
            logit_errors={row: evidence.errors[row] for row in scored},
            choices={row: (int(evidence.best[row]), steps[row].text) for row in evidence.differing},
            answers=_answers(evidence),
        )

    def check_tokenizer(self, comparison: Comparison, findings: Findings) -> None:
        with task("server: tokenizer, chat template and stop ids", 1):
            check_texts(comparison.golden, self._server, findings)
            check_stops(comparison.golden, self._server, self._observed, self._near_tie, findings)
            check_defaults(
                comparison.golden, self._server, self._observed, self._near_tie, findings
            )

    def place(self, observed: Observation) -> str:
        return f"at {observed.url}"

    def caveat(self, observed: Observation, findings: Findings) -> str:
        how = "its log-probabilities" if observed.logit_errors else "its greedy tokens only"
        skipped = (check.name for check in findings.not_run if check.topic == "tokenizer")
        unchecked = listing(TOKENIZER_PARTS[name] for name in skipped)
        return f", by {how}" + (f"; not checked: {unchecked}" if unchecked else "")

    def next_command(self, golden: Golden) -> None:
        return None

    def close(self) -> None:
        self._transport.close()


def _require_noise(golden: Golden) -> None:
    """Refuse a golden file that lacks the 16-bit runs, as one from the cache may."""
    needed = Coverage(sketch_dtypes=(), weight_dtypes=HALF_DTYPES, serving=False)
    if not golden.description.coverage.includes(needed):
        raise InputError(
            "this golden file lacks the runs needed to judge a server", fix=RECORD_AGAIN
        )


def _method(evidence: Evidence, server: Server, bounds: ServerBounds) -> str:
    count = evidence.listed_count
    given = {0: "only its tokens", 1: "each token's own log-probability"}.get(
        count, f"{count} log-probabilities at a position"
    )
    return (
        f"The model {server.transport.shown(server.model)!r} on {server.kind} gave {given}. A "
        f"server does not report its dtype; the bounds for {bounds.dtype} were used."
    )


def _answers(evidence: Evidence) -> dict[int, str]:
    """Return the server's answer to each prompt, up to its first differing token."""
    golden, answers = evidence.golden, {}
    for index, prompt in enumerate(golden.rows.prompts):
        first, found = golden.rows.row(index, len(prompt.ids) - 1), ""
        if not evidence.covered[first : first + len(prompt.continuation)].any():
            continue
        for row, token in enumerate(prompt.continuation, first):
            step = evidence.observed.steps.get(row)
            found += step.text if step else "..."
            if step and step.token != token:
                break
        answers[index] = found
    return answers
