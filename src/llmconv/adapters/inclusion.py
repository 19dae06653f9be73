"""Refuse an adapter that the base's weights already include, since it would be added twice."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice

from llmconv.adapters.overlay import apply_adapters
from llmconv.adapters.terms import Edit, LowRank, Overlay
from llmconv.errors import InputError
from llmconv.events import Silent, listening
from llmconv.files.folders import Folder
from llmconv.hf.adapter import Adapter
from llmconv.hf.model import Model
from llmconv.store.fingerprints import sampled_digest
from llmconv.store.manifest import InputSnapshot, read_manifest
from llmconv.weights.dtypes import Array

_SIGMAS = 4  # a difference counts once it exceeds this many standard errors
_FEWEST_MATRICES, _MOST_MATRICES = 4, 24
_ORIGINAL = "pass the model that the adapter was trained on as --model-dir"


def refuse_repeats(base: Folder, adapters: Sequence[Adapter]) -> None:
    """Refuse an adapter that is given twice, or that llmconv already merged into the base."""
    held = merged_adapters(base)
    if not held and len(adapters) < 2:
        return  # nothing can repeat, so no file is read for a digest
    given: dict[str, str] = {}
    for adapter in adapters:
        label, digest = adapter.folder.label, weights_digest(adapter)
        if digest in held or InputSnapshot.of("adapter", adapter.folder).record().digest in held:
            raise InputError(
                f"{base.label} already includes the adapter {label}, so it would be applied twice",
                found="the folder's manifest says that this adapter was merged into it",
                fix=f"leave out that --adapter-dir, or {_ORIGINAL}",
            )
        if digest in given:
            raise InputError(
                f"the adapter {label} would be applied twice",
                found=f"{given[digest]} has the same weights",
                fix="give it once",
            )
        given[digest] = label


def merged_adapters(base: Folder) -> list[str]:
    """Return the digests of all adapters that llmconv has ever merged into this folder's model."""
    with listening(Silent()):
        manifest = read_manifest(base)
    if manifest is None:
        return []
    # Earlier releases recorded only a digest of each adapter's whole folder.
    return manifest.adapters or [item.digest for item in manifest.inputs if item.role == "adapter"]


def weights_digest(adapter: Adapter) -> str:
    """Return a digest of the adapter's weights file, ignoring the folder's other files.

    For a Hub adapter whose weights are not downloaded yet, return its commit instead.
    """
    path = adapter.folder.cached(adapter.weights.entry)
    return sampled_digest(path) if path else str(adapter.folder.commit)


def refuse_if_included(base: Model, adapter: Adapter, unless_sure: bool) -> None:
    """Refuse an adapter that lies in the model's own folder, if the weights seem to include it.

    With `unless_sure`, also refuse when the test is inconclusive, as for a very small change.
    """
    share, error = _share(list(_rows_of_matrices(base, adapter)))
    included = share > max(0.5, _SIGMAS * error)
    absent = share < min(0.5, 1 - _SIGMAS * error)
    if included or (unless_sure and not absent):
        raise InputError(
            f"the weights in {base.folder.label} {'seem to' if included else 'may'} already "
            f"include the adapter in {adapter.folder.label}",
            found=f"the weights contain {share:.2f} ± {error:.2f} times the adapter's change"
            if error < math.inf
            else "",
            cause="some trainers save the merged model and its adapter together, "
            "so applying the adapter would add it twice",
            fix="if the weights include the adapter, pass the original model as --model-dir; if "
            "they are the bare base, move the adapter's files to a folder outside the model's, "
            "and pass that as --adapter-dir",
        )


def refuse_if_plainly_included(base: Model, adapter: Adapter) -> None:
    """Refuse an adapter that another tool has clearly merged into the base already.

    A trained change can correlate with the base weights even without a merge. But only a merge
    makes every matrix contain the change exactly once.
    """
    matrices = list(islice(_rows_of_matrices(base, adapter), _MOST_MATRICES))
    if len(matrices) < _FEWEST_MATRICES:
        return
    share, error = _share(matrices)
    each = [_share([matrix]) for matrix in matrices]
    agree = all(abs(own - 1) < _SIGMAS * own_error for own, own_error in each)
    is_sharp = statistics.median(own_error for _, own_error in each) < 0.5
    if agree and is_sharp and abs(share - 1) < _SIGMAS * error < 0.7 * share:
        raise InputError(
            f"the weights in {base.folder.label} already include the adapter in "
            f"{adapter.folder.label}, so it would be applied twice",
            found=f"the weights contain {share:.2f} ± {error:.2f} times the adapter's change",
            fix=f"leave out that --adapter-dir, or {_ORIGINAL}",
        )


def _rows_of_matrices(base: Model, adapter: Adapter) -> Iterator[tuple[Array, Array]]:
    """Yield two dot products for each changed matrix: weights . change and change . change.

    Each is an array with one value for each row of the matrix's first block.
    """
    import numpy as np

    overlay = apply_adapters(base, [adapter]).weights
    assert isinstance(overlay, Overlay)
    for term in overlay.terms.values():
        while isinstance(term, Edit) and not isinstance(term, LowRank):
            term = term.inner
        if isinstance(term, LowRank):
            rows = next(term.info.blocks())
            weights = term.inner.block(rows)
            if (change := term.block(rows) - weights).any():
                yield (
                    (weights * change).sum(axis=1, dtype=np.float64),
                    (change * change).sum(axis=1, dtype=np.float64),
                )


def _share(matrices: Sequence[tuple[Array, Array]]) -> tuple[float, float]:
    """Return the least-squares s in `weights = s * change + rest`, and its standard error.

    s is near 1 after a merge, and near 0 for a bare base. Each row counts as one observation.
    """
    import numpy as np

    if not (total := float(sum(squares.sum() for _, squares in matrices))):
        return 0, math.inf
    products, squares = map(np.concatenate, zip(*matrices, strict=True))
    share = float(products.sum()) / total
    return share, float(np.linalg.norm(products - share * squares)) / total
