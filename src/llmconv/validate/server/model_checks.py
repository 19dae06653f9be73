"""The checks on what a server computes, and on whether they could have told a wrong model apart."""

import math
from dataclasses import dataclass, replace

import numpy as np

from llmconv.options import ValidateOptions
from llmconv.validate.golden.file import BASE, EXACT, computed_in
from llmconv.validate.golden.measures import finite, log_probabilities
from llmconv.validate.judge import adapter
from llmconv.validate.judge.adapter import AdapterShare
from llmconv.validate.judge.bounds import NOISE_FACTOR, TOO_NOISY_KL, Bounds
from llmconv.validate.judge.checks import check_greedy_margin, given_or, margin_of, near_tie
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.quantization import EngineBounds
from llmconv.validate.server import probabilities
from llmconv.validate.server.evidence import Evidence, largest_errors
from llmconv.weights.dtypes import Array

_FEWEST_SCORED = 16  # positions with log-probabilities
_FEWEST_CLEAR = 32  # or else, positions that are not near-ties
_FEWEST_TELLING = 4  # positions where the base without the adapter would clearly fail
_TOO_UNSURE = 0.5  # as a tolerance on the adapter's share
_NO_ADAPTER = 0.2  # the server is nearer to the base than this share of the adapter's effect
_FEWEST_AGREEING = 0.5  # whatever --max-kl is; a lower share would check nothing
_SCORE_CHECKS = ("nonfinite_positions", "kl", "kl_decode", "max_logit_error")
_ADAPTER_CHECK = "adapter_missing_in_logits"
_NO_LOGPROBS = "the server gave no log-probabilities"
_DEPLOY = "serve the folder or engine that was validated, and check --served-model or --lora-dir"
_MORE_PROMPTS = "pass longer --prompts, or have the server return log-probabilities"


@dataclass(frozen=True)
class ServerBounds:
    """An engine's bounds in this dtype, measured through the few tokens that the server lists."""

    dtype: str
    whole: Bounds
    as_listed: Bounds
    logprob_noise: float

    def logprob_error(self) -> float:
        return max(self.whole.float32_error, NOISE_FACTOR * self.whole.slack * self.logprob_noise)


def check_model(
    evidence: Evidence, options: ValidateOptions, if_quantized: str, findings: Findings
) -> ServerBounds:
    """Check the server's outputs and its adapter, and return the bounds that were applied.

    `if_quantized` is the fix to add where quantization could explain a failure.
    """
    bounds = _tightest_bounds(evidence, options)
    _check_outputs(evidence, bounds, options, findings)
    share = _check_adapter(evidence, bounds, options, findings)
    if findings.failed:
        _explain(evidence, bounds, share, options, findings)
        is_bare_base = share is not None and share.size < _NO_ADAPTER
        if not (options.served_dir or is_bare_base or evidence.broken.any()):
            findings.fixes.append(if_quantized)
    _doubt_thin_evidence(evidence, bounds, options, findings)
    return bounds


def closest_model_told_apart(
    evidence: Evidence, bounds: ServerBounds, options: ValidateOptions
) -> str:
    """Say how close to the reference another model must be to pass as well."""
    if evidence.scored.any():
        kl = given_or(options.max_kl, bounds.whole.kl(evidence.scored))
        return f"a model within a KL of {kl:.1g} would pass too"
    share = _fewest_agreeing(evidence, bounds, options) if evidence.covered.any() else 0
    return f"a model that picks {share:.0%} of the same tokens could pass too"


def _fewest_agreeing(evidence: Evidence, bounds: ServerBounds, options: ValidateOptions) -> float:
    """Return the bound on top-1 agreement. With --max-kl, it allows for noise of that KL."""
    golden, rows = evidence.golden, evidence.covered
    fewest = replace(bounds.whole, slack=1).top1_agreement(rows)
    if evidence.simulated:
        fewest = max(_FEWEST_AGREEING, fewest)
    if options.max_kl is not None and bounds.whole.slack > 1:
        # Noise of variance v in each logit costs a KL of about v * (1 - sum of p squared) / 2.
        logprobs = log_probabilities(golden.traces[EXACT], golden.top)[rows, : golden.top]
        variance = 2 * options.max_kl / (1 - np.exp(2 * logprobs).sum(axis=1)).mean()
        leads = (logprobs[:, :1] - logprobs[:, 1:4]) / (2 * np.sqrt(variance))
        flips = (1 - np.prod(1 - np.vectorize(math.erfc)(leads) / 2, axis=1)).sum()
        allowed = (flips + 3 * np.sqrt(flips) + 1) / rows.sum()
        fewest = min(fewest, max(_FEWEST_AGREEING, float(1 - allowed)))
    return given_or(options.min_top1, fewest)


def _tightest_bounds(evidence: Evidence, options: ValidateOptions) -> ServerBounds:
    """Return float16's bounds if the server meets them, and otherwise bfloat16's.

    A server does not report its dtype. Tokens alone can meet float16's bounds by luck, so without
    log-probabilities, or under quantization, those are tried only if bfloat16 is too noisy.
    """
    coarse, fine = (_bounds(evidence, dtype, None) for dtype in ("bfloat16", "float16"))
    shows_dtype = evidence.scored.any() and not evidence.simulated
    may_be_fine = shows_dtype or not _dtype_kl(coarse) <= TOO_NOISY_KL
    if options.max_kl is None and may_be_fine and np.isfinite(_dtype_kl(fine)):
        trial = Findings()
        _check_outputs(evidence, fine, replace(options, max_logit_error=None, min_top1=None), trial)
        if not trial.failed:
            return fine
    return _bounds(evidence, "bfloat16", options.max_kl)


def _bounds(evidence: Evidence, dtype: str, max_kl: float | None) -> ServerBounds:
    golden, exact = evidence.golden, evidence.golden.traces[EXACT]
    runs = [golden.with_weights(dtype), *golden.runs_in(dtype)]
    noisy = [run for run in runs if np.isfinite(run.rest).all()]
    kind = Bounds
    if evidence.simulated:
        kind, noisy = EngineBounds, [*noisy, evidence.simulated]
    count = evidence.listed_count or golden.top
    lists = [probabilities.listed_like_a_server(golden, run, count) for run in noisy]
    seen = [probabilities.closest_trace(golden, listed, exact.best) for listed in lists]
    whole, as_listed = (kind(golden, exact, traces, on_gpu=True) for traces in (noisy, seen))
    if max_kl is not None and evidence.covered.any():
        # Errors in logits grow as the root of the KL, so one flag widens every bound alike.
        slack = max(1.0, float(np.sqrt(max_kl / as_listed.kl(evidence.covered))))
        whole, as_listed = replace(whole, slack=slack), replace(as_listed, slack=slack)
    noise = max((float(largest_errors(golden, listed).max()) for listed in lists), default=0.0)
    return ServerBounds(dtype, whole, as_listed, noise)


def _dtype_kl(bounds: ServerBounds) -> float:
    golden = bounds.whole.golden
    return golden.kl_from_exact(golden.traces[computed_in(bounds.dtype)])


def _check_outputs(
    evidence: Evidence, bounds: ServerBounds, options: ValidateOptions, findings: Findings
) -> None:
    scored, covered = evidence.scored, evidence.covered
    if scored.any() or evidence.broken.any():
        findings.at_most("nonfinite_positions", int(evidence.broken.sum()), 0)
        for name, rows in {"kl": scored, "kl_decode": scored & evidence.decoded}.items():
            if rows.any():
                bound = given_or(options.max_kl, bounds.as_listed.kl(rows))
                findings.at_most(name, finite(evidence.kl[rows].mean()), bound, "--max-kl")
            else:
                findings.skip(name, because="none of these positions had log-probabilities")
    else:
        findings.skip(*_SCORE_CHECKS, because=_NO_LOGPROBS)
    if scored.any():
        limit = given_or(options.max_logit_error, bounds.logprob_error())
        error = finite(evidence.errors.max())
        findings.at_most("max_logit_error", error, limit, "--max-logit-error")
    if not covered.any():
        findings.skip("top1_agreement", "greedy_margin", because="no token could be read")
        return
    agreement = 1 - len(evidence.differing) / int(covered.sum())
    fewest = _fewest_agreeing(evidence, bounds, options)
    findings.at_least("top1_agreement", agreement, fewest, "--min-top1")
    choices = {row: evidence.best[row] for row in evidence.differing}
    check_greedy_margin(bounds.whole, choices, options, findings)


def _check_adapter(
    evidence: Evidence, bounds: ServerBounds, options: ValidateOptions, findings: Findings
) -> AdapterShare | None:
    """Check that the adapter is applied. Return its share, if that can be measured."""
    if not evidence.golden.has_adapter:
        return None
    if not adapter.has_effect(bounds.whole):
        findings.skip(_ADAPTER_CHECK, because="the adapter changes nothing")
        return None
    if share := _share_in_logprobs(evidence, bounds):
        findings.at_most(_ADAPTER_CHECK, finite(share.missing), share.tolerance)
        return share
    is_scored = evidence.scored.any()
    reason = "the adapter's effect is within the noise" if is_scored else _NO_LOGPROBS
    findings.skip(_ADAPTER_CHECK, because=reason)
    telling = evidence.covered & _where_the_base_fails(bounds, near_tie(bounds.whole, options))
    if telling.sum() < _FEWEST_TELLING:
        cause = "The bare base could have passed too, so the adapter is not proven to be present."
        fix = "pass --prompts that the adapter was trained for"
        findings.doubts.append((cause, f"{fix}, or a lower --max-kl" if options.max_kl else fix))
        return None
    golden, theirs = evidence.golden, evidence.golden.traces[BASE].best
    # Text is matched only against the reference's top tokens, which may not include the base's.
    is_unlikely = (golden.columns[:, : golden.top] != theirs[:, None]).all(axis=1)
    as_base = (evidence.best == theirs) | (is_unlikely & (evidence.best == golden.facts.vocab_size))
    return AdapterShare(0.0, 0.0) if as_base[telling].mean() > 0.8 else None


def _share_in_logprobs(evidence: Evidence, bounds: ServerBounds) -> AdapterShare | None:
    """Return the adapter's share as judge/adapter.py does, over the listed tokens only."""
    golden, known = evidence.golden, evidence.listed.known

    def at_listed(values: Array) -> Array:
        return np.asarray(values[:, : golden.top][known])

    exact, base = (
        at_listed(log_probabilities(golden.traces[n], golden.top)) for n in (EXACT, BASE)
    )
    effect, seen = exact - base, at_listed(evidence.listed.values) - base
    size, rows = effect @ effect, known.any(axis=1).sum()
    if not size > 0:
        return None
    blur = bounds.whole.float32_error * np.sqrt(len(effect) / size)
    doubt = blur / np.sqrt(rows)
    for trace in bounds.whole.noisy:
        noise = bounds.whole.slack * (at_listed(log_probabilities(trace, golden.top)) - exact)
        blur = max(blur, np.sqrt(noise @ noise / size))
        doubt = max(doubt, abs(noise @ effect) / size, blur / np.sqrt(rows))
    tolerance = max(adapter.TOLERANCE, NOISE_FACTOR * float(doubt))
    beyond_noise = max(0.0, float(np.sqrt(seen @ seen / size) - 2 * blur))
    share = AdapterShare(float(seen @ effect / size), beyond_noise, tolerance)
    return share if tolerance < _TOO_UNSURE else None


def _where_the_base_fails(bounds: ServerBounds, tie: float) -> Array:
    """Return a mask of the rows where the base clearly prefers a token that would be a mismatch."""
    golden = bounds.whole.golden
    exact, base = golden.traces[EXACT].logits, golden.traces[BASE].logits
    accepted = exact >= exact.max(axis=1, keepdims=True) - tie
    lead = base.max(axis=1) - np.where(accepted, base, -np.inf).max(axis=1)
    return np.asarray(lead > tie / NOISE_FACTOR)


def _doubt_thin_evidence(
    evidence: Evidence, bounds: ServerBounds, options: ValidateOptions, findings: Findings
) -> None:
    golden = evidence.golden
    best_two = np.sort(golden.traces[EXACT].logits[:, : golden.top], axis=1)[:, -2:]
    is_clear = np.ptp(best_two, axis=1) > near_tie(bounds.whole, options)
    clear = int((evidence.covered & is_clear).sum())
    if not evidence.covered.any() and not golden.description.token_texts:
        cause = "The server gives text and no ids, and the reference has no tokenizer to read it."
        findings.doubts.append(
            (cause, "put the tokenizer beside the model, and record the reference again")
        )
    elif evidence.scored.sum() < _FEWEST_SCORED and clear < _FEWEST_CLEAR:
        cause = (
            f"Too little evidence: only {evidence.scored.sum()} positions had log-probabilities, "
            f"and only {clear} had a clear best token with no near-tie."
        )
        findings.doubts.append((cause, _MORE_PROMPTS))
    elif not evidence.decoded.any():
        cause = "No answer got past its first token, so decoding was not tested."
        findings.doubts.append((cause, "pass other --prompts"))
    if not (kl := _dtype_kl(bounds)) <= max(TOO_NOISY_KL, options.max_kl or 0):
        cause = f"In {bounds.dtype}, transformers itself differs from float32 by a KL of {kl:.2g}"
        fix = "serve the model in a finer dtype, or set the bound with --max-kl"
        findings.doubts.append((f"{cause}, which is too noisy to judge.", fix))


def _explain(
    evidence: Evidence,
    bounds: ServerBounds,
    share: AdapterShare | None,
    options: ValidateOptions,
    findings: Findings,
) -> None:
    """Add the causes of a mismatch, the most specific first."""
    if evidence.broken.any():
        fix = "if the server runs in float16, switch to bfloat16"
        findings.explain(["The server's log-probabilities are NaN, infinite or above zero."], fix)
    if miscounts := evidence.observed.miscounts:
        cause = "The server alters prompts: it was sent {} token ids, but counted {}."
        findings.explain(
            [cause.format(*min(miscounts))], "turn off whatever extends or truncates prompts"
        )
    wrong = evidence.errors > bounds.logprob_error()
    for row in evidence.differing:
        margin = margin_of(bounds.whole, row, evidence.best[row])
        wrong[row] |= margin is None or margin > near_tie(bounds.whole, options)
    if wrong.any() and all(evidence.observed.steps[int(row)].ends for row in np.flatnonzero(wrong)):
        cause = "Answers are cut short: the server stops where the reference goes on."
        findings.explain([cause], "remove the server's own stop strings and stop ids")
    elif wrong.sum() > 1 and not (wrong & ~evidence.decoded).any():
        cause = "The prompts are right, and only decoding is wrong. Check the KV cache."
        findings.explain([cause], "to find out, turn off KV cache quantization and reuse")
    elif not findings.causes:
        findings.explain(adapter.explain_loss([share] if share else [])[0], _DEPLOY)
    if not findings.causes:
        noise = "its quantization" if evidence.simulated else "16-bit arithmetic"
        cause = f"The server's outputs differ from the reference's by more than {noise} explains."
        findings.explain([cause], _DEPLOY)
