"""Compares dequantized weights (codes times scales) with the reference's weights.

A code is a quantized value, and a step is the distance between neighbouring codes. Errors are
measured in steps. Where it can be, the step is computed from the weights and not the stored scale,
so that a scale that is too large cannot excuse its own error.

- A golden file has two numbers for each row: its sketch and its length. Their errors must be as
  small as rounding makes them, row by row and on average.
- A live reference has every value. Rounded to the nearest code, each is within half a step.

GPTQ and similar methods choose other codes on purpose, and clip the largest weights. A subject
that shows this gets wider limits, if it has 4-bit groups or names such a method.
llm-compressor's GPTQ does not bound its corrections, which reach many steps on a trained model. A
folder that names that method is held to the size and the pattern of a whole matrix's errors.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from llmconv.events import task
from llmconv.results import WeightFault
from llmconv.schemes import INT4, Format
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.sketch import direction
from llmconv.validate.golden.weights import ReferenceTensor
from llmconv.validate.judge.adapter import (
    AdapterShare,
    Evidence,
    sample_of,
    scatter,
    shares_under_noise,
)
from llmconv.validate.judge.bias import Bias, are_all_tilted, is_shifted
from llmconv.validate.judge.faults import fault_in
from llmconv.validate.stored.rows import Pairing, StoredMatrix
from llmconv.validate.stored.scales import largest_in_groups
from llmconv.weights.dtypes import Array
from llmconv.weights.torch_io import row_blocks

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows

_SIGMAS = 7
_NEGLIGIBLE = 1e-3  # of a typical row's size. Real mixtures have many such dead rows
_FEWEST_TO_POOL = 4
_16_BITS = 2**-7  # weights and scales may have been rounded to bfloat16 on the way


@dataclass(frozen=True)
class _Limits:
    steps: float  # the largest error of any one value
    clipped: float  # the share of a weight that may also be clipped off
    bias: float  # by which a whole matrix may shrink
    # The size of the errors, as a multiple of nearest rounding's.
    spread: float  # in the typical matrix
    matrix_spread: float  # in the noisiest matrix
    row_spread: float  # in the noisiest row


_NEAREST = _Limits(0.5, clipped=0, bias=0.005, spread=1.1, matrix_spread=1.1, row_spread=1.1)
# A correction of one whole step to every weight makes a spread of 3.6.
_COMPENSATED = _Limits(1.5, clipped=1 / 3, bias=0.025, spread=2, matrix_spread=3.6, row_spread=3.6)
# llm-compressor's GPTQ reaches 2.8 in a matrix of SmolLM2-135M, and 14 in a row.
_UNBOUNDED = _Limits(np.inf, clipped=1 / 3, bias=0.025, spread=3, matrix_spread=4, row_spread=16)


@dataclass(frozen=True)
class CodeComparison:
    faults: list[WeightFault]
    shares: list[AdapterShare]
    hides_adapter: bool  # the adapter changes these matrices, by less than their noise can show
    blind_spot: float  # weights that differ by less than this share of their size could pass


@dataclass(frozen=True)
class _Rows:
    """Measurements of one pairing. The arrays are indexed by row, unless they say otherwise."""

    pairing: Pairing
    noise: Array  # of the sketch, under nearest rounding
    length_noise: Array
    length_errors: Array  # zeros where the golden file has no lengths
    # whether any value is outside these limits; needs a live reference
    beyond: dict[_Limits, Array]
    # The relative amount by which values are too large. 0 without a live reference.
    slopes: Array  # by shard
    is_biased: Array  # whether the errors show a pattern
    tilt: Tensor  # Bias.tilt, or zeros
    evidence: Evidence | None


def compare_codes(
    golden: Golden, pairings: Sequence[Pairing], reference: "ReferenceRows | None"
) -> CodeComparison:
    coded = [pairing for pairing in pairings if pairing.stored.coded_in]
    plain = golden.unfolded_weights()
    measured = []
    with task("comparing the quantized weights", len(coded)) as advance:
        for pairing in coded:
            unfolded = pairing.reference and plain[pairing.reference.entry.name]
            measured.append(_measure(pairing, unfolded, reference))
            advance(1)
    formats: dict[Format, list[_Rows]] = defaultdict(list)
    for rows in measured:
        formats[_format_of(rows.pairing.stored)].append(rows)
    limits = {each: _limits_for(alike) for each, alike in formats.items()}
    wrong: dict[tuple[str, tuple[int, ...]], list[tuple[Pairing, Array]]] = defaultdict(list)
    for each, alike in formats.items():
        masks = [_wrong(rows, limits[each]) for rows in alike]
        right = [rows for rows, mask in zip(alike, masks, strict=True) if not mask.any()]
        all_wrong = _are_all_wrong(right, limits[each])
        for rows, mask in zip(alike, masks, strict=True):
            if mask.any() or all_wrong:
                stored = rows.pairing.stored
                wrong[stored.name, stored.ranks].append((rows.pairing, mask | all_wrong))
    evidence = [rows.evidence for rows in measured if rows.evidence]
    shares = shares_under_noise(evidence, max(each.bias for each in limits.values()))
    faults = list(map(fault_in, wrong.values()))
    blind_spot = max(_blind_spot(alike, limits[each]) for each, alike in formats.items())
    return CodeComparison(faults, shares, bool(evidence) and not shares, blind_spot)


def _limits_for(measured: Sequence[_Rows]) -> _Limits:
    """Return the limits for matrices of one format: the tightest that their method allows."""
    subject = measured[0].pairing.stored.coded_in[0]
    wide = _wide_limits(measured[0].pairing.stored)
    if not measured[0].beyond:
        # Sketches cannot reveal GPTQ. But prequant scales indicate AWQ, which rounds to the
        # nearest.
        nearest = np.mean([not _wrong(rows, _NEAREST).any() for rows in measured])
        return _NEAREST if subject.has_prequant and nearest > 0.75 else wide
    is_nearest = np.median([rows.beyond[_NEAREST].mean() for rows in measured]) <= 0.1
    # A tool that clips or compensates may still leave most rows at their nearest codes.
    is_nearest &= not (subject.method and any(r.beyond[_NEAREST].any() for r in measured))
    return _NEAREST if is_nearest else wide


def _wide_limits(stored: StoredMatrix) -> _Limits:
    own, method = _format_of(stored), stored.coded_in[0].method
    if method == "gptq":
        return _UNBOUNDED
    may_be_compensated = method is None and own.bits == 4 and own.group_size
    return _COMPENSATED if method == "bounded" or may_be_compensated else _NEAREST


def _blind_spot(measured: Sequence[_Rows], limits: _Limits) -> float:
    """Return how far the weights behind these codes can be from the reference's, relatively."""
    pairings = [rows.pairing for rows in measured]
    size = sum(np.square(p.stored.norms[p.rows], dtype=float).sum() for p in pairings) + 1e-30
    noise = float(np.sqrt(sum(np.square(rows.noise).sum() for rows in measured) / size))
    if measured[0].beyond and limits is _NEAREST:  # every value had to be the nearest
        return min(limits.spread * noise, 2 * _16_BITS)
    if limits is _NEAREST:
        return limits.spread * noise
    # Nothing can hide in a matrix's errors that is larger than they are.
    distances = (
        np.linalg.norm(p.errors("float32")) / (np.linalg.norm(p.stored.norms[p.rows]) + 1e-30)
        for p in pairings
    )
    farthest = max((float(each) for each in distances if each < 1), default=1)
    return max(_COMPENSATED.spread * noise, farthest, limits.bias)


def _are_all_wrong(measured: Sequence[_Rows], limits: _Limits) -> bool:
    """Return whether matrices that pass one by one are too noisy, or scaled, as a whole."""
    if len(measured) < _FEWEST_TO_POOL:
        return False
    noise = [
        _noise_beyond_chance(rows.pairing.errors("float32") / rows.noise, limits.spread)
        for rows in measured
    ]
    return bool(np.mean(noise) > 0.5) or are_all_tilted([rows.tilt for rows in measured])


def _noise_beyond_chance(scores: Array, spread: float) -> bool:
    return bool(np.square(scores / spread).mean() > 1 + 8 * (2 / len(scores)) ** 0.5)


def _wrong(rows: _Rows, limits: _Limits) -> Array:
    pairing, count = rows.pairing, len(rows.pairing.rows)
    with np.errstate(all="ignore"):
        lengths = pairing.stored.norms[pairing.rows] - rows.length_errors + 1e-30  # the reference's
        scores = np.abs(pairing.errors("float32")) / rows.noise
        stretch, chance = rows.length_errors / lengths, limits.spread * rows.length_noise / lengths
        swelling = np.square(rows.noise / lengths) / 2  # noise lengthens a row
        margin = _SIGMAS * chance + _16_BITS
        longest = margin * limits.row_spread / limits.spread + limits.row_spread**2 * swelling
        wrong = ~((-margin - limits.clipped <= stretch) & (stretch <= longest))
        # A row that is negligible in both may have been rounded to zeros.
        wrong &= ~(
            np.fmax(lengths, lengths + rows.length_errors) < _NEGLIGIBLE * np.median(lengths)
        )
        wrong |= ~(scores <= limits.row_spread * (_SIGMAS + 4 * limits.clipped))
        wrong |= rows.is_biased | rows.beyond.get(limits, False)
        if wrong.mean() > 0.25:
            return np.ones(count, bool)
        # Errors too small to prove in one row can still show across all rows.
        typical, usual_chance = np.median(stretch), np.median(chance)
        margin = _SIGMAS * usual_chance / count**0.5 + _NEAREST.bias
        most = margin + limits.matrix_spread**2 * np.median(swelling) / 2
        is_scaled = not -margin - limits.bias <= typical <= most
        is_scaled |= not (np.abs(rows.slopes) <= margin + limits.bias).all()
        is_noisy = _noise_beyond_chance(scores[~wrong], limits.matrix_spread)
        is_uneven = np.median(np.abs(stretch - typical)) > 1.5 * usual_chance + limits.bias / 3
    return np.ones(count, bool) if is_scaled or is_noisy or is_uneven else wrong


def _measure(
    pairing: Pairing, plain: ReferenceTensor | None, reference: "ReferenceRows | None"
) -> _Rows:
    """Measure one pairing's errors and expected noise. `plain` is its unfolded reference."""
    stored, count = pairing.stored, len(pairing.rows)
    noise, length_noise, sums = np.zeros(count), np.zeros(count), torch.zeros(4).double()
    shards, own, wide = len(stored.coded_in), _format_of(stored), _wide_limits(stored)
    leaning, step_sketch = torch.zeros(2, shards), np.zeros(count)
    bias, beyond = None, {limits: np.zeros(count, bool) for limits in (_NEAREST, wide) if reference}
    if reference and wide is not _NEAREST:
        bias = Bias(count, stored.width, own.group_size, shards, is_bounded=wide is _COMPENSATED)
    for part, found in _blocks(pairing):
        own_steps = _steps(stored, found, pairing.rows[part])
        step_sketch[part] = (own_steps @ direction(stored.width)).numpy()
        variance = own_steps.square() / 12 + (found * _16_BITS / 2).square()
        noise[part] = variance.sum(1).sqrt().numpy()
        length_noise[part] = (variance * found.square()).sum(1).sqrt().numpy()
        if reference and plain and pairing.reference_rows is not None:
            theirs = pairing.reference_rows[part]
            read = reference.bare if stored.terms else reference.merged
            expected = read(plain.entry, theirs) * pairing.factor
            errors, sizes = found - expected, expected.abs()
            steps = units = _steps(stored, expected, pairing.rows[part])
            excess = errors.abs() - 1.5 * _16_BITS * (sizes + sizes.mean(1, keepdim=True) / 4)
            if bias:
                if own.name != INT4.name:  # Bias measures in INT4's steps, which are even
                    units = largest_in_groups(expected, own.group_size) / 7
                units = units.clamp_min(_NEGLIGIBLE * float(np.median(stored.peaks)) / 7)
                bias.add(part, errors / units, expected / units, steps / units)
            else:
                products = torch.stack([errors * expected, expected.square()]).sum(1)
                leaning += products.view(2, shards, -1).sum(2)
            for limits, mask in beyond.items():
                # A correction that carries over from larger weights is as large as their steps.
                step = torch.maximum(steps, units) if limits.clipped and own.is_float else steps
                allowed = limits.steps * (step + 1e-30) + limits.clipped * sizes + 1e-7
                mask[part] = ~(excess <= allowed).all(1).numpy()
            if plain.entry.sampled and not stored.terms:
                change = expected - reference.bare(plain.entry, theirs) * pairing.factor
                terms = (change, errors, errors.square() * change, expected)
                sums += torch.stack([(term * change).sum() for term in terms])
    lengths = stored.norms[pairing.rows].astype(np.float64)
    expected_lengths = plain.sketch("float32").lengths if plain else None
    length_errors = np.zeros(count)
    if expected_lengths is not None:
        length_errors = lengths - pairing.factor * expected_lengths[pairing.reference_rows]
        length_errors[np.abs(length_errors) < 1e-6 * expected_lengths.max()] = 0
    noise += 1e-6 * np.abs(pairing.expected("float32")).max() + 1e-30
    evidence = None
    if plain and plain.entry.sampled:
        totals = sums.tolist() if reference else _sums_over_samples(pairing, plain, noise)
        evidence = Evidence(plain.entry.name, *totals) if totals[0] else None
    length_noise, slopes = length_noise / (lengths + 1e-30), leaning[0] / (leaning[1] + 1e-30)
    is_biased = bias.wrong_rows() if bias else np.zeros(count, bool)
    if own.scale_per == "group" and not own.is_float and not reference:
        is_biased |= is_shifted(pairing.errors("float32") / noise, step_sketch / noise)
    patterns = slopes.numpy(), is_biased, bias.tilt if bias else torch.zeros(3)
    return _Rows(pairing, noise, length_noise, length_errors, beyond, *patterns, evidence)


def _sums_over_samples(pairing: Pairing, plain: ReferenceTensor, noise: Array) -> list[float]:
    """Return the sums for an Evidence, from the rows that a golden file sampled."""
    if (sample := sample_of(pairing, plain, "float32")) is None or not sample.change.any():
        return [0.0] * 4
    change, seen = sample.change, sample.seen
    variance = max(np.square(noise).mean() * (change @ change), scatter(change, seen))
    sums = change @ change, (seen - change) @ change, variance, (sample.before + change) @ change
    return list(map(float, sums))


def _blocks(pairing: Pairing) -> Iterator[tuple[Array, Tensor]]:
    """Yield blocks of the pairing's rows: their indices within it, and their decoded values."""
    stored = pairing.stored
    for block in row_blocks((len(stored.norms), stored.width)):
        part = np.flatnonzero((pairing.rows >= block.start) & (pairing.rows < block.stop))
        if len(part):
            rows = pairing.rows[part]
            span, module = range(rows.min(), rows.max() + 1), stored.name.removesuffix(".weight")
            values = torch.cat([shard.decode(module, span) for shard in stored.coded_in], 1)
            yield part, values[torch.from_numpy(rows - span.start)]


def _format_of(stored: StoredMatrix) -> Format:
    return stored.coded_in[0].format_of(stored.name.removesuffix(".weight"))


def _steps(stored: StoredMatrix, weights: Tensor, rows: Array) -> Tensor:
    module, parts = stored.name.removesuffix(".weight"), weights.chunk(len(stored.coded_in), 1)
    shards = zip(stored.coded_in, parts, strict=True)
    return torch.cat([shard.steps(module, part, rows) for shard, part in shards], 1)
