"""A running OpenAI-compatible server as the subject."""

import numpy as np

from llmconv.errors import InputError
from llmconv.events import task
from llmconv.files.folders import Folder
from llmconv.files.kinds import require_kind
from llmconv.options import ValidateOptions
from llmconv.text import counted, listing
from llmconv.trtllm.lora import lora_request
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import HALF_DTYPES, RECORD_AGAIN, Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits, untested
from llmconv.validate.judge.checks import near_tie
from llmconv.validate.judge.findings import DESCRIPTIONS, Findings
from llmconv.validate.judge.topics import TOKENIZER_PARTS
from llmconv.validate.server.address import Address, api_key
from llmconv.validate.server.client import Server, connect
from llmconv.validate.server.default_checks import DEFAULTS, check_defaults
from llmconv.validate.server.evidence import Evidence
from llmconv.validate.server.model_checks import (
    ServerBounds,
    check_model,
    closest_model_told_apart,
)
from llmconv.validate.server.positions import observe
from llmconv.validate.server.served import can_simulate, simulate
from llmconv.validate.server.stop_checks import STOPS, check_stops
from llmconv.validate.server.text_checks import TEMPLATE, TOKENIZER, check_texts
from llmconv.validate.server.transport import OutOfTimeError, Transport
from llmconv.validate.subjects.base import Comparison, Observation, Subject

_CONCURRENCY = 4
_DESCRIPTIONS = DESCRIPTIONS | {
    "checkpoint_faults": "checks that fail when --served-dir is validated on the CPU",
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

    def __init__(
        self,
        address: Address,
        model: str | None,
        timeout: float,
        concurrency: int | None = None,
        lora: Folder | None = None,
        served: Subject | None = None,
    ) -> None:
        """Connect at once, so that a server that is down is reported before any long work.

        `lora` is an adapter to ask for in each request. `served` has the server's weights.
        """
        if lora:
            require_kind(lora, "adapter")
        self._transport = Transport(address, api_key(address), timeout, concurrency or _CONCURRENCY)
        self._server = server = connect(self._transport, model)
        self._lora, self._served = lora, None
        if lora:
            server.select_adapter(lora_request(lora))
        if served and can_simulate(served, bool(lora or (server.card and server.card.parent))):
            self._served, self.scheme = served, served.scheme

    @property
    def noun(self) -> str:
        with_lora = f" with the adapter in {self._lora.label}" if self._lora else ""
        return f"{'quantized ' if self.scheme else ''}server{with_lora}"

    @property
    def folders(self) -> list[Folder]:
        return self._served.folders if self._served else []

    def needs(self, facts: ModelFacts, has_adapter: bool) -> tuple[LengthLimits, Coverage]:
        """Ask for the noise of both 16-bit dtypes, since a server does not report its own."""
        if self._lora and not has_adapter:
            raise InputError(
                "--lora-dir needs a reference that has the same adapter",
                fix="pass the original adapter as --adapter-dir, here or to `llmconv golden`",
            )
        if self._served:
            self._served.needs(facts, has_adapter)  # it refuses another model altogether
        longest = min(facts.positions, self._server.context_length or facts.positions)
        return LengthLimits(longest, longest), Coverage()

    def check_model(self, comparison: Comparison, findings: Findings) -> Observation:
        """Ask for next tokens by id, which tests the model without its tokenizer."""
        golden, options, server = comparison.golden, comparison.options, self._server
        _require_noise(golden)
        simulated = simulate(self._served, comparison, findings) if self._served else None
        self._transport.restart_clock()  # only the server's own time counts
        self._observed = observed = observe(golden, server)
        evidence = Evidence(golden, observed, simulated)
        bounds = check_model(evidence, options, _served_dir_hint(server), findings)
        self._near_tie = None if findings.failed else near_tie(bounds.whole, options)
        findings.notes += [_method(evidence, server, bounds), *observed.notes]
        if options.served_dir and not self._served:
            findings.notes.append(
                f"{options.served_dir} has no quantized weights to simulate, so it sets no bounds."
            )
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
            trace=simulated,  # a server lists too few tokens to measure the scheme's cost
        )

    def check_tokenizer(self, comparison: Comparison, findings: Findings) -> None:
        golden, server, observed = comparison.golden, self._server, self._observed
        timeout = observed.timeout
        try:
            if not timeout:
                with task("server: tokenizer, chat template and stop ids", 1):
                    check_texts(golden, server, findings)
                    check_stops(golden, server, observed, self._near_tie, findings)
                    check_defaults(golden, server, observed, self._near_tie, findings)
        except OutOfTimeError as error:
            timeout = error
        if timeout:
            _report_timeout(comparison.options, len(observed.steps), findings)

    def place(self, observed: Observation) -> str:
        return f"at {observed.url}"

    def caveat(self, observed: Observation, findings: Findings) -> str:
        how = "its log-probabilities" if observed.logit_errors else "its greedy tokens only"
        skipped = (check.name for check in findings.not_run if check.topic == "tokenizer")
        unchecked = listing(TOKENIZER_PARTS[name] for name in skipped)
        if self._served:
            how += f" and the bounds from {self._served.folders[0].label}"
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


def _served_dir_hint(server: Server) -> str:
    """The folder that a server names is never opened unasked: the subject would set its bounds."""
    root = server.card and not server.card.parent and server.card.root
    named = f" (the server names it {server.transport.shown(root)!r})" if root else ""
    return f"if the model is quantized on purpose, pass its folder as --served-dir{named}"


def _report_timeout(options: ValidateOptions, positions: int, findings: Findings) -> None:
    """Keep what was compared. A failed check stands, and otherwise the verdict is inconclusive."""
    done = {check.name for check in findings.checks} | {each.name for each in findings.not_run}
    left = [name for name in (TOKENIZER, TEMPLATE, STOPS, DEFAULTS) if name not in done]
    findings.skip(*left, because="the time ran out")
    cause = (
        f"The check did not finish within {options.timeout:g} seconds. It had compared "
        f"{counted(positions, 'position')} by then."
    )
    # This replaces the other doubts, which may come only from the missing evidence.
    findings.doubts = [(cause, "raise --timeout or --concurrency, or pass fewer --prompts")]
    if findings.failed:
        findings.notes.append(cause)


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
