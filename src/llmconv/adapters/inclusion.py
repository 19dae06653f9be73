"""Tells whether a model's weights already include an adapter that was found in its folder."""

import math

from llmconv.adapters.overlay import apply_adapters
from llmconv.adapters.terms import Edit, LowRank, Overlay
from llmconv.errors import InputError
from llmconv.hf.adapter import Adapter
from llmconv.hf.model import Model

_SURE = 4  # standard errors


def refuse_if_included(base: Model, adapter: Adapter, unless_sure: bool) -> None:
    """`unless_sure` also refuses where the weights cannot tell, as with a light adapter."""
    share, error = _share_in_weights(base, adapter)
    included = share > max(0.5, _SURE * error)
    absent = share < min(0.5, 1 - _SURE * error)
    if included or (unless_sure and not absent):
        raise InputError(
            f"the weights in {base.folder.label} {'seem to' if included else 'may'} already "
            f"include the adapter in {adapter.folder.label}",
            found=f"they hold {share:.2f} ± {error:.2f} times its change"
            if error < math.inf
            else "",
            cause="some trainers save the merged model and its adapter together, "
            "so applying the adapter would add it twice",
            fix="if they include it, pass the original model as --model-dir; if they are the bare "
            "base, move the adapter's files to a folder outside it, and pass that as --adapter-dir",
        )


def _share_in_weights(base: Model, adapter: Adapter) -> tuple[float, float]:
    """The least-squares s in `weights = s * change + rest`, and its standard error.

    It is near 1 after a merge. A bare base has little in common with the change, so there it is
    near 0. Each row of the first block of each matrix counts as one observation.
    """
    import numpy as np

    overlay = apply_adapters(base, [adapter]).weights
    assert isinstance(overlay, Overlay)
    products, squares = [], []
    for term in overlay.terms.values():
        while isinstance(term, Edit) and not isinstance(term, LowRank):
            term = term.inner
        if isinstance(term, LowRank):
            rows = next(term.info.blocks())
            weights = term.inner.block(rows)
            change = term.block(rows) - weights
            products.append((weights * change).sum(axis=1, dtype=np.float64))
            squares.append((change * change).sum(axis=1, dtype=np.float64))
    if not (total := float(sum(part.sum() for part in squares))):
        return 0, math.inf
    product, square = np.concatenate(products), np.concatenate(squares)
    share = float(product.sum()) / total
    return share, float(np.linalg.norm(product - share * square)) / total
