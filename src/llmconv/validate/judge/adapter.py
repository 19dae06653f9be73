"""Proof that the adapter is in the subject.

An adapter's change can be smaller than rounding noise, so being close to the reference is not
enough. With change = reference - base and seen = subject - base, the share of the adapter that is
there is (seen . change) / (change . change): 1 for all of it, and 0 for the bare base.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from llmconv.hf.names import layer_of
from llmconv.text import listing
from llmconv.validate.golden.file import BASE, EXACT, Golden
from llmconv.validate.golden.measures import finite
from llmconv.validate.golden.trace import Trace
from llmconv.validate.judge.bounds import NOISE_FACTOR, Bounds
from llmconv.validate.subjects.stored_rows import Pairing
from llmconv.weights.floats import narrow, widen
from llmconv.weights.source import FLOAT_CODES, Array

TOLERANCE = 0.25  # of the adapter's change; another tool's merge may round differently
_TOO_UNSURE = 0.75
_FEWEST_CHANGED = 8
_SIGMAS = 7
_QUERIES_AND_KEYS = ("q_proj.weight", "k_proj.weight")
_WHOLE = "the model as a whole"


@dataclass(frozen=True)
class Sample:
    """Some of one tensor's values, each less the bare base's."""

    tensor: str
    change: Array  # in the reference
    seen: Array  # in the subject


@dataclass(frozen=True)
class AdapterShare:
    value: float
    size: float  # |seen| / |change|, less any noise: 0 for the bare base, whatever `value` is
    tolerance: float = TOLERANCE
    tensor: str = _WHOLE

    @property
    def missing(self) -> float:
        return abs(1 - self.value)

    @property
    def is_of_tensor(self) -> bool:
        return self.tensor != _WHOLE

    @property
    def is_lost(self) -> bool:
        return not self.missing <= self.tolerance


def sketched_samples(pairings: Sequence[Pairing], precision: str, merged: bool) -> list[Sample]:
    """For each rank's part of each tensor, the rows that the adapters change most."""
    samples = []
    for pairing in pairings:
        reference, theirs = pairing.reference, pairing.reference_rows
        if reference is None or theirs is None or not reference.entry.sampled:
            continue
        _, ours, kept = np.intersect1d(theirs, reference.sampled_rows, return_indices=True)
        before = pairing.factor * reference.base_samples[precision][kept].astype(np.float64)
        change = pairing.expected(precision)[ours] - before
        if not merged:  # only the base was rounded
            exact = pairing.factor * reference.base_samples["float32"][kept].astype(np.float64)
            change = pairing.expected("float32")[ours] - exact
        seen = pairing.stored.sketch.rows[pairing.rows[ours]] - before
        changed = np.abs(change) > 4e-5 * pairing.stored.norms[pairing.rows[ours]]
        samples.append(Sample(reference.entry.name, change[changed], seen[changed]))
    return samples


def probed_samples(golden: Golden, probed: list[Array], precision: str) -> list[Sample]:
    """The same from a golden file of format 1, which kept a few values themselves."""
    code, samples = FLOAT_CODES[precision], []
    for probe, values, found in zip(
        golden.description.probes, golden.probe_values, probed, strict=True
    ):
        if not (golden.predates_qk_folding and probe.tensor.endswith(_QUERIES_AND_KEYS)):
            stored = np.ascontiguousarray(values[:, : found.shape[0], : found.shape[1]])
            before, after = widen(narrow(stored, code, probe.tensor), code).astype(np.float64)
            samples.append(Sample(probe.tensor, (after - before).ravel(), (found - before).ravel()))
    return samples


def shares_in_weights(samples: list[Sample]) -> list[AdapterShare]:
    """One for each sample. Those with too few changed values are pooled by layer."""
    shares, faint = [], defaultdict(list)
    for sample in samples:
        if np.count_nonzero(sample.change) >= _FEWEST_CHANGED:
            shares.append(_share(sample.tensor, [sample]))
        elif sample.change.any():
            faint[layer_of(sample.tensor)].append(sample)
    shares += [_share(pool[0].tensor, pool) for pool in faint.values()]
    if not shares:  # rounding leaves nothing of the change, so the subject is the bare base
        return [AdapterShare(0.0, 0.0, tensor=sample.tensor) for sample in samples[:1]]
    return shares if any(share.is_lost for share in shares) else [*shares, _overall(samples)]


def _joined(samples: list[Sample]) -> tuple[Array, Array]:
    return np.concatenate([s.change for s in samples]), np.concatenate([s.seen for s in samples])


def _share(tensor: str, samples: list[Sample], tolerance: float = TOLERANCE) -> AdapterShare:
    change, seen = _joined(samples)
    size = float(np.linalg.norm(seen) / np.linalg.norm(change))
    return AdapterShare(float(seen @ change / (change @ change)), size, tolerance, tensor)


def _overall(samples: list[Sample]) -> AdapterShare:
    """All samples together show a scale that is a few percent off, which no single one can.

    Rounding that differs between the two lowers the share by up to |error|^2 / |change|^2.
    """
    change, seen = _joined(samples)
    error, size = seen - change, change @ change
    chance = 6 * np.linalg.norm(error * change) / size
    return _share(_WHOLE, samples, min(TOLERANCE, 0.02 + float(error @ error / size + chance)))


@dataclass(frozen=True)
class Evidence:
    """Sums over some quantized weights, of the adapter's change times each of these."""

    tensor: str
    change: float
    error: float  # the subject's weight, less the reference's
    variance: float  # the change, times the error's variance
    weight: float


def shares_under_noise(evidence: Sequence[Evidence], bias: float) -> list[AdapterShare]:
    """The shares that quantization's noise leaves clear: of each tensor, and of all together.

    Rounding may scale a matrix by `bias`, which looks like a change that goes with the weights.
    """
    by_tensor = defaultdict(list, {_WHOLE: list(evidence)} if evidence else {})
    for item in evidence:
        by_tensor[item.tensor].append(item)
    shares = []
    for tensor, items in by_tensor.items():
        change, error, variance, weight = np.sum([astuple(item)[1:] for item in items], axis=0)
        doubt = float((_SIGMAS * np.sqrt(variance) + bias * abs(weight)) / change)
        if doubt < _TOO_UNSURE:
            value = float(1 + error / change)
            shares.append(AdapterShare(value, abs(value), max(TOLERANCE, doubt), tensor))
    return shares


def has_effect(bounds: Bounds) -> bool:
    """Whether the adapters change any weight; or in format 1, any probed weight or any logit."""
    golden = bounds.golden
    if not golden.is_format_1:
        return any(tensor.entry.sampled for tensor in golden.weights)
    change = np.abs(golden.traces[EXACT].logits - golden.traces[BASE].logits)
    return bool(golden.description.probes or change.max() > bounds.float32_error)


def effect_left(golden: Golden, found: Trace) -> float | None:
    """The share of the adapter's effect that these logits have, however noisy they are."""
    if BASE not in golden.traces:
        return None
    effect = _moved(golden, golden.traces[EXACT], golden.traces[BASE], found.present)
    seen = _moved(golden, found, golden.traces[BASE], found.present)
    return finite(seen @ effect / (effect @ effect)) if effect.any() else None


def _moved(golden: Golden, trace: Trace, base: Trace, rows: Array) -> Array:
    moved = (trace.logits - base.logits)[rows, : golden.top]
    return np.ravel(moved - moved.mean(axis=1, keepdims=True, dtype=np.float64))


def share_in_logits(bounds: Bounds, found: Trace, precision: str) -> AdapterShare | None:
    """None where noise would drown the adapter's effect."""
    golden, rows = bounds.golden, found.present
    if not rows.any():
        return None

    def from_base(trace: Trace) -> Array:
        # From the base as rounded, or the rounding that both share would count as the adapter.
        return _moved(golden, trace, golden.bare(precision), rows)

    effect, seen = from_base(golden.with_weights(precision)), from_base(found)
    size = effect @ effect
    if not size > 0:
        return AdapterShare(0.0, 0.0)
    doubt, blur = bounds.float32_error * np.sqrt(len(effect) / size / rows.sum()), 0.0
    for trace in bounds.noisy:
        noise = bounds.slack * (from_base(trace) - effect)
        blur = max(blur, np.sqrt(noise @ noise / size))
        doubt = max(doubt, abs(noise @ effect) / size, blur / np.sqrt(rows.sum()))
    tolerance = max(TOLERANCE, NOISE_FACTOR * float(doubt))
    beyond_noise = max(0.0, float(np.sqrt(seen @ seen / size) - 2 * blur))
    share = AdapterShare(float(seen @ effect / size), beyond_noise, tolerance)
    return share if tolerance < _TOO_UNSURE else None


def explain_loss(shares: list[AdapterShare]) -> tuple[list[str], str]:
    """The cause, if the shares point to the adapter and not to some other damage; and its fix."""
    lost = [share for share in shares if share.is_lost and np.isfinite(share.value)]
    if not lost:
        return [], ""
    value = float(np.median([share.value for share in lost]))
    size = float(np.median([share.size for share in lost]))
    everywhere = len(lost) > 0.9 * len(shares) or not lost[0].is_of_tensor
    where = "" if everywhere else f" in {listing(dict.fromkeys(s.tensor for s in lost), 3)}"
    if abs(value) < 0.1 and size < 0.2:
        tail = where or ": this is the bare base, or rounding erased the change"
        return [f"The adapter is missing{tail}."], "merge or convert again, with --adapter-dir"
    if value > 0.5 * size or not size:
        fix = "merge again, and check lora_alpha and use_rslora in the adapter's config"
        return [f"The adapter is at {value:.0%} of its scale{where}."], fix
    if not everywhere:
        return [], ""
    cause = "It is neither this adapter nor the bare base: it has another adapter, or another base."
    return [cause], "pass the model and adapter that it was made from, or make it again from these"
