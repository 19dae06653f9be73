"""Round a model to the dtype of an output, without losing what a fine-tune changed."""

import re
import threading
from collections import defaultdict
from functools import cached_property

from llmconv.hf.experts import by_expert
from llmconv.hf.model import Model
from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.source import Cast, TensorSource, main_dtype

_FROM_THE_LAYER_ON = re.compile(r"(?:^|\.)([0-9]+\..*)")
# Its values are large and close together, so 16 bits would send tokens to other experts.
_ROUTERS_BIAS = re.compile(r"\.(e_score_correction|expert)_bias$")


class Rounded(Cast):
    """A model's tensors as `merge` writes them. `base` is that model before any adapter.

    Where a 16-bit base has a tensor in float32, such as a router's bias, it stays in float32.
    So does a router's bias in a float32 base. A scalar keeps its dtype too: it may be infinite, as
    the bound of a clamp.
    """

    def __init__(self, model: Model, base: Model, dtype: str) -> None:
        super().__init__(model.weights, dtype, _in_float32(base.weights) | _scalars(base.weights))
        self._dtype, self._deciding = dtype, threading.Lock()

    @property
    def method(self) -> str:
        """Either "nearest" or "stochastic". Deciding reads a block of each narrowed tensor."""
        return "stochastic" if self._stochastic_from else "nearest"

    def read(self, name: str, rows: range) -> Array:
        from llmconv.weights.floats import narrow

        if self._unchanged(name) or (noise := self._noise(name, rows)) is None:
            return super().read(name, rows)
        return narrow(self._source.read_float32(name, rows), self._dtype, name, noise)

    def as_written(self, name: str, rows: range, values: Array) -> Array:
        """Return what `read_float32` would, for a caller that has the source's values already."""
        from llmconv.weights.floats import rounded_values

        if self._unchanged(name):
            return values
        return rounded_values(values, self._dtype, name, self._noise(name, rows))

    def _noise(self, name: str, rows: range) -> Array | None:
        """Return the noise for these rows, or None if they are rounded to the nearest."""
        import numpy as np

        from llmconv.weights.stochastic import noise_for

        stored = self._source.tensors[name]
        with self._deciding:
            if stored.dtype not in self._stochastic_from or not rows:
                return None
        parts = [
            noise_for(seed, range(start - own.start, stop - own.start), stored.columns)
            for seed, own in self._seeds[name]
            if (start := max(rows.start, own.start)) < (stop := min(rows.stop, own.stop))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @cached_property
    def _stochastic_from(self) -> set[str]:
        """The source's dtypes whose tensors are rounded stochastically."""
        from llmconv.weights.floats import tuned_for_blocks
        from llmconv.weights.stochastic import nearest_would_lose

        by_dtype = defaultdict(list)
        for name, info in self._source.tensors.items():
            if not self._unchanged(name):
                by_dtype[info.dtype].append(name)
        with tuned_for_blocks():
            return {
                stored
                for stored, names in by_dtype.items()
                if nearest_would_lose(self._source, names, stored, self._dtype)
            }

    @cached_property
    def _seeds(self) -> dict[str, list[tuple[str, range]]]:
        """For each tensor, its row ranges, each with the seed for its rounding noise.

        An expert has the same seed whether or not it is stored in a stack. The embedding and the
        head share a seed, so that they stay equal if they were, and can still be tied.
        """
        seeds = defaultdict(list)
        for name, part in by_expert(self._source.tensors).items():
            in_layer = _FROM_THE_LAYER_ON.search(name)
            seeds[part.tensor].append((in_layer[1] if in_layer else "", part.rows))
        return seeds


def _scalars(base: TensorSource) -> set[str]:
    return {name for name, info in base.tensors.items() if not info.shape}


def _in_float32(base: TensorSource) -> set[str]:
    stored = {name for name, info in base.tensors.items() if info.dtype == "F32"}
    if FLOAT_NAMES.get(main_dtype(base.tensors)) not in ("bfloat16", "float16"):
        stored = set(filter(_ROUTERS_BIAS.search, stored))
    return stored
