"""Compares the float weights that llmconv quantized with the reference's, by their sketches.

An output with quantized weights records three numbers for each row, as golden/sketch.py defines
them: of the float source, of that source in the output's dtype, and of the quantized result. The
last ties the record to the stored values. The first two are judged as float weights would be, so
quantization noise plays no part.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from llmconv.files.folders import Folder
from llmconv.files.kinds import SKETCH_FILE
from llmconv.results import WeightFault
from llmconv.store.manifest import Manifest
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.weights import Sketch
from llmconv.validate.judge.faults import fault_in
from llmconv.validate.judge.weights import compare_weights
from llmconv.validate.stored.rows import Pairing, StoredMatrix, sketch_stored
from llmconv.weights.dtypes import Array
from llmconv.weights.safetensors_file import SafetensorsFile
from llmconv.weights.source import TensorSource

_SOURCE, _ROUNDED, _RESULT = range(3)
_FLOAT32_ERROR = 2e-5  # of a row's length: two programs add up a sketch in different orders
_UNDERFLOW = 1e-20  # a row of smaller weights, as dead experts have, gets a length of 0 in float32


@dataclass(frozen=True)
class SourceComparison:
    faults: list[WeightFault]
    pairings: list[Pairing]  # of the source's sketches with the reference
    precision: str  # of the source


@dataclass(frozen=True)
class _Recorded:
    sketches: Array  # [rows, 3]
    is_changed: Array  # by row: the stored values are not those that were written
    terms: Array  # by row: what an adapter adds to the sketch at run time


def open_sketches(folder: Folder, manifest: Manifest | None) -> TensorSource | None:
    """Return the recorded sketches. Without a manifest, the folder counts as another tool's."""
    if manifest and SKETCH_FILE in manifest.files and folder.has(SKETCH_FILE):
        return SafetensorsFile(folder.path(SKETCH_FILE))
    return None


def compare_source(
    golden: Golden,
    pairings: Sequence[Pairing],
    file: TensorSource,
    own_dtype: str,
    precision: str,
    same_base: bool,
) -> SourceComparison:
    """Judge the sketches of the quantized matrices among these pairings.

    `own_dtype` and `precision` describe the subject's floats. `same_base` says that the manifest
    names the reference's own base, so that no rounding lies between the two.
    """
    coded = [pairing for pairing in pairings if pairing.stored.coded_in]
    matrices = {id(pairing.stored): pairing.stored for pairing in coded}
    records = {key: _recorded(stored, file, golden.facts.heads) for key, stored in matrices.items()}
    readings = [(_SOURCE, "float32")]
    if all(np.array_equal(*r.sketches[:, [_SOURCE, _ROUNDED]].T) for r in records.values()):
        readings.append((_SOURCE, precision))  # it may be a rounded merge of the reference
    elif not (same_base and golden.has_adapter):
        readings.append((_ROUNDED, "float32"))  # the reference may be a rounded merge of it
    results = []
    for column, dtype in readings:
        sources = {
            key: _as_matrix(matrices[key], record.sketches[:, column] + record.terms, dtype)
            for key, record in records.items()
        }
        if own_dtype == "float16":  # the source was cast to it first, which rounds tiny values
            sources = {key: replace(each, was_float16=True) for key, each in sources.items()}
        paired = [replace(pairing, stored=sources[id(pairing.stored)]) for pairing in coded]
        faults = [
            replace(fault, kind="source", problem="was quantized from other weights")
            for fault in compare_weights(golden, paired, dtype, dtype, None).faults
            if fault.kind != "missing"
        ]
        results.append(SourceComparison(faults, paired, dtype))
        if not faults:
            break
    best = min(results, key=lambda result: sum(fault.count for fault in result.faults))
    changed = [
        replace(fault_in(parts), kind="changed", problem="has changed since it was written")
        for key, record in records.items()
        if record.is_changed.any()
        for parts in [[(p, record.is_changed[p.rows]) for p in coded if id(p.stored) == key]]
    ]
    return replace(best, faults=changed + best.faults)


def _recorded(stored: StoredMatrix, file: TensorSource, heads: int) -> _Recorded:
    key = f"{stored.ranks[0]}.{stored.name}" if stored.ranks else stored.name
    info, rows = file.tensors.get(key), len(stored.norms)
    is_there = info is not None and info.shape == (rows, 3)
    sketches = file.read_float32(key) if is_there else np.full((rows, 3), np.nan)
    bare = sketch_stored(stored.coded_in, stored.name, (), heads) if stored.terms else stored
    tolerance = _FLOAT32_ERROR * bare.norms + _UNDERFLOW
    is_same = np.abs(bare.sketch.rows - sketches[:, _RESULT]) <= tolerance
    return _Recorded(sketches, ~is_same, stored.sketch.rows - bare.sketch.rows)


def _as_matrix(stored: StoredMatrix, sketch: Array, dtype: str) -> StoredMatrix:
    """Return the source as a float matrix. Its rows are about as long as the quantized ones."""
    # A row of tiny weights may have been rounded to zeros.
    norms = np.fmax(stored.norms, np.abs(sketch))
    own = Sketch(sketch, stored.sketch.column_groups)
    return replace(stored, dtype=dtype, sketch=own, norms=norms, coded_in=(), is_only_a_sketch=True)
