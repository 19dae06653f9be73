"""Measures how much of the adapter's change the subject contains.

An adapter's change can be smaller than rounding noise, so being close to the reference is not
enough. With change = reference - base and seen = subject - base, the share of the adapter that is
there is (seen . change) / (change . change): 1 for all of it, and 0 for the bare base.
The change is the unrounded one, so a merge whose rounding erased it does not pass.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from llmconv.hf.names import layer_of
from llmconv.text import listing
from llmconv.validate.golden.file import BASE, EXACT, Golden
from llmconv.validate.golden.measures import finite, root_mean_square
from llmconv.validate.golden.trace import Trace
from llmconv.validate.golden.weights import SPACING, ReferenceTensor
from llmconv.validate.judge.bounds import NOISE_FACTOR, Bounds
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import FLOAT_CODES, Array
from llmconv.weights.floats import narrow, widen

TOLERANCE = 0.25  # a share of the adapter's change; another tool's merge may round differently
_TOO_UNSURE = 0.75
_OVERALL_TOLERANCE = 0.03
_FLOAT32_ERROR = 1e-6  # of a row's length
_SIGMAS, _SIGMAS_IN_FLOATS = 7, 6
_WHOLE = "the model as a whole"


@dataclass(frozen=True)
class Sample:
    """Some of one tensor's values, each minus its value in the base without the adapter."""

    tensor: str
    change: Array  # in the reference
    seen: Array  # in the subject
    variance: Array  # of `seen`, after an unbiased rounding
    # Squared lengths of `change` and `seen` along the sketch's vector, where any change shows.
    sizes: tuple[float, float]
    before: Array  # the bare base's own values


@dataclass(frozen=True)
class AdapterShare:
    value: float
    size: float  # |seen| / |change|, less any noise: 0 for the bare base, whatever `value` is
    tolerance: float = TOLERANCE
    tensor: str = _WHOLE
    adapter: str | None = None  # set if this is the share of one among several adapters

    @property
    def missing(self) -> float:
        return abs(1 - self.value)

    @property
    def is_of_tensor(self) -> bool:
        return self.tensor != _WHOLE

    @property
    def is_lost(self) -> bool:
        return not self.missing <= self.tolerance


def sample_of(pairing: Pairing, plain: ReferenceTensor, precision: str) -> Sample | None:
    """Return a Sample of the recorded rows in this pairing. `plain` is the unfolded tensor."""
    if pairing.reference_rows is None or not plain.entry.sampled:
        return None
    _, ours, kept = np.intersect1d(pairing.reference_rows, plain.sampled_rows, return_indices=True)
    if not len(ours):
        return None
    stored, factor, rows = pairing.stored, pairing.factor, pairing.rows[ours]
    rounded_to = precision if precision in plain.base_samples else "float32"
    bases = {d: factor * plain.base_samples[d][kept].astype(float) for d in ("float32", rounded_to)}
    before = bases[rounded_to]
    change = factor * plain.sketch("float32").rows[plain.sampled_rows[kept]] - bases["float32"]
    seen = stored.sketch.rows[rows] - before
    sizes, lengths = (change @ change, seen @ seen), root_mean_square(change)
    if (along := plain.change) and not stored.is_only_a_sketch:
        before = factor * along.before[rounded_to][kept].astype(float)
        seen = stored.read(rows).double().numpy() @ along.direction.astype(float) - before
        change, lengths = (factor * a[kept].astype(float) for a in (along.values, along.lengths))
    # An adapter that is applied at run time is never rounded into the weights.
    dtype = "float32" if stored.terms else precision
    variance = _rounding_variance(lengths, stored.norms[rows], dtype)
    return Sample(plain.entry.name, change, seen, variance, sizes, before)


def _rounding_variance(changes: Array, weights: Array, dtype: str) -> Array:
    """Return each row's rounding variance, from the lengths of the row and of its change.

    A faint change has less variance, since it moves only a few values by a step.
    """
    lengths = np.nan_to_num(weights.astype(float), posinf=0)
    steps = SPACING.get(dtype, 0) * lengths
    return np.asarray(steps * np.minimum(changes / 2, steps / 8) + (_FLOAT32_ERROR * lengths) ** 2)


def sketched_samples(
    tensors: Mapping[str, ReferenceTensor], pairings: Sequence[Pairing], precision: str
) -> list[Sample]:
    """Return a Sample for each rank's part of each of these unfolded tensors."""
    samples = []
    for pairing in pairings:
        entry = pairing.reference and pairing.reference.entry
        # Of the folds, only a plain factor can be undone.
        if entry and entry.name in tensors and (entry.origin != "folded" or entry.kind == "linear"):
            samples.append(sample_of(pairing, tensors[entry.name], precision))
    return list(filter(None, samples))


def share_of_each(
    golden: Golden, pairings: Sequence[Pairing], precision: str
) -> tuple[list[AdapterShare], list[str]]:
    """Return the share of each of several adapters, and those adapters that noise hides."""
    shares, hidden = [], []
    for record, tensors in zip(golden.description.inputs[1:], golden.by_adapter, strict=False):
        samples = sketched_samples({t.entry.name: t for t in tensors}, pairings, precision)
        if samples and (share := _share(_WHOLE, samples, TOLERANCE)):
            shares.append(replace(share, adapter=record.location))
        elif samples:
            hidden.append(record.location)
    return shares, hidden


def probed_samples(golden: Golden, probed: list[Array], precision: str) -> list[Sample]:
    """Return a sample for each probe. `probed` has the subject's values in the probes' places."""
    code, samples = FLOAT_CODES[precision], []
    for probe, found in zip(golden.probes, probed, strict=True):
        before, after = probe.before.ravel(), probe.after.ravel()
        change = after.astype(float) - before
        seen = found.ravel().astype(float) - widen(narrow(before, code, probe.tensor), code)
        variance = _rounding_variance(np.abs(change), np.abs(after), precision)
        sizes = change @ change, seen @ seen
        samples.append(Sample(probe.tensor, change, seen, variance, sizes, before))
    return samples


def shares_in_weights(samples: list[Sample]) -> list[AdapterShare]:
    """Return the shares of the adapter that can be measured despite rounding noise.

    Each sample gets one. Samples that are too faint alone are pooled by layer. The last share
    covers all samples, and reveals a scale that is only a few percent off.
    """
    shares, faint = [], defaultdict(list)
    for sample in samples:
        shares.append(share := _share(sample.tensor, [sample], TOLERANCE))
        if share is None:
            faint[layer_of(sample.tensor)].append(sample)
    shares += [_share(pool[0].tensor, pool, TOLERANCE) for pool in faint.values()]
    shares += [_share(_WHOLE, samples, _OVERALL_TOLERANCE)] if samples else []
    return list(filter(None, shares))


def _share(tensor: str, samples: list[Sample], least: float) -> AdapterShare | None:
    """Return these samples' share, or None if noise hides it. `least` is the lowest tolerance."""
    change, seen, variance = (
        np.concatenate([getattr(sample, part) for sample in samples])
        for part in ("change", "seen", "variance")
    )
    if not (total := change @ change):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        value = float(seen @ change / total)
        noise = max(variance @ change**2, scatter(change, seen))
        expected, found = np.sum([sample.sizes for sample in samples], axis=0)
        size = math.sqrt(np.fmax(found - 2 * variance.sum(), 0) / (expected + 1e-300))
    doubt = _SIGMAS_IN_FLOATS * math.sqrt(noise) / float(total)
    tolerance = least + doubt if tensor == _WHOLE else max(least, doubt)
    return AdapterShare(value, size, tolerance, tensor) if tolerance < _TOO_UNSURE else None


def scatter(change: Array, seen: Array) -> float:
    """Estimate the variance of seen . change from how much the rows disagree with each other."""
    residuals = seen - change * (seen @ change / (change @ change))
    return float(np.square(residuals * change).sum())


@dataclass(frozen=True)
class Evidence:
    """Dot products, over some quantized weights, of the adapter's change with each field."""

    tensor: str
    change: float
    error: float  # the subject's weight, less the reference's
    variance: float  # the change, times the error's variance
    weight: float


def shares_under_noise(evidence: Sequence[Evidence], bias: float) -> list[AdapterShare]:
    """Return the shares that can be measured despite quantization noise: by tensor and overall.

    Quantization may scale a matrix by `bias`, which mimics a change proportional to the weights.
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
    """Return whether the adapters change any weight or, without sketches, any logit."""
    golden = bounds.golden
    if golden.weights:
        return any(tensor.entry.sampled for tensor in golden.weights)
    change = np.abs(golden.traces[EXACT].logits - golden.traces[BASE].logits)
    return bool(golden.probes or change.max() > bounds.float32_error)


def effect_left(golden: Golden, found: Trace) -> float | None:
    """Return the share of the adapter's effect in these logits, however noisy they are."""
    if BASE not in golden.traces:
        return None
    effect = _moved(golden, golden.traces[EXACT], golden.traces[BASE], found.present)
    seen = _moved(golden, found, golden.traces[BASE], found.present)
    return finite(seen @ effect / (effect @ effect)) if effect.any() else None


def _moved(golden: Golden, trace: Trace, base: Trace, rows: Array) -> Array:
    moved = (trace.logits - base.logits)[rows, : golden.top]
    return np.ravel(moved - moved.mean(axis=1, keepdims=True, dtype=np.float64))


def share_in_logits(bounds: Bounds, found: Trace, precision: str) -> AdapterShare | None:
    """Return the share of the adapter's effect in these logits. None if noise would drown it."""
    golden, rows = bounds.golden, found.present
    if not rows.any():
        return None
    unrounded = _moved(golden, golden.traces[EXACT], golden.traces[BASE], rows)
    share = _share_of_effect(unrounded, bounds, found, precision)
    # If rounding to the nearest keeps the adapter, a correct subject has exactly the rounded
    # reference's weights. The roundings that the adapter flips then count as part of its effect.
    measured_rounding = any(tensor.change for tensor in golden.weights)
    if share is None and measured_rounding and precision not in golden.description.stochastic_in:
        rounded = _moved(golden, golden.with_weights(precision), golden.bare(precision), rows)
        return _share_of_effect(rounded, bounds, found, precision)
    return share


def _share_of_effect(
    effect: Array, bounds: Bounds, found: Trace, precision: str
) -> AdapterShare | None:
    golden, rows = bounds.golden, found.present

    def from_base(trace: Trace) -> Array:
        # Subtract the rounded base, or the rounding that both share would count as the adapter.
        return _moved(golden, trace, golden.bare(precision), rows)

    seen, size = from_base(found), effect @ effect
    if not size > 0:
        return AdapterShare(0.0, 0.0)
    doubt, blur = bounds.float32_error * np.sqrt(len(effect) / size / rows.sum()), 0.0
    for trace in (golden.with_weights(precision), *bounds.noisy):
        noise = max(1, bounds.slack) * (from_base(trace) - effect)
        blur = max(blur, np.sqrt(noise @ noise / size))
        doubt = max(doubt, abs(noise @ effect) / size, blur / np.sqrt(rows.sum()))
    tolerance = max(TOLERANCE, NOISE_FACTOR * float(doubt))
    beyond_noise = max(0.0, float(np.sqrt(seen @ seen / size) - 2 * blur))
    share = AdapterShare(float(seen @ effect / size), beyond_noise, tolerance)
    return share if tolerance < _TOO_UNSURE else None


def explain_loss(
    shares: list[AdapterShare], rounded_to: str | None = None
) -> tuple[list[str], str]:
    """Return the cause and the fix, if the shares blame the adapter and not some other damage.

    `rounded_to` is the dtype, if the weights are the reference's after rounding to the nearest.
    """
    of_each = [share for share in shares if share.adapter]
    if 0 < len(gone := [share for share in of_each if share.is_lost]) < len(of_each):
        cause = f"Only {max(0, gone[0].value):.0%} of the adapter {gone[0].adapter} is present."
        return [cause], "merge or convert again, with an --adapter-dir for each adapter"
    shares = [share for share in shares if not share.adapter]
    lost = [share for share in shares if share.is_lost and np.isfinite(share.value)]
    if not lost:
        return [], ""
    value = float(np.median([share.value for share in lost]))
    size = float(np.median([share.size for share in lost]))
    overall = [share.value for share in lost if not share.is_of_tensor]
    everywhere = len(lost) > 0.9 * len(shares) or any(abs(v - value) < 0.15 for v in overall)
    tensors = dict.fromkeys(share.tensor for share in lost if share.is_of_tensor)
    where = "" if everywhere else f" in {listing(tensors, 3)}"
    if rounded_to and 0.02 < value < 1:
        left = max(0, overall[0] if everywhere and overall else value)
        cause = (
            f"Rounding to {rounded_to} lost the adapter: {left:.0%} of its change is left{where}."
        )
        return [cause], "merge with `llmconv merge`, whose rounding keeps a faint adapter"
    noise = max(0.1, float(np.median([share.tolerance for share in lost])) - TOLERANCE)
    if abs(value) < noise and size < 0.2:
        tail = where or ": this is the bare base, or rounding erased the change"
        return [f"The adapter is missing{tail}."], "merge or convert again, with --adapter-dir"
    if value > 0.5 * size or not size:
        fix = "merge again, and check lora_alpha and use_rslora in the adapter's config"
        return [f"The adapter is at {value:.0%} of its scale{where}."], fix
    if not everywhere:
        return [], ""
    cause = (
        "The subject is neither this fine-tune nor the bare base: it has another adapter or base."
    )
    return [
        cause
    ], "pass the model and adapter that the subject was made from, or remake it from these"
