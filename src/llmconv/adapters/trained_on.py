"""The base model as QLoRA training saw it: each linear layer's weight rounded to NF4."""

import math
import re
import threading
from dataclasses import replace
from functools import lru_cache

from llmconv.adapters.names import LINEAR_WEIGHT, is_conv1d
from llmconv.errors import InputError
from llmconv.hf.model import Model
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo, TensorSource

# A weights file does not record module classes, so these are recognised by name.
_NOT_QUANTIZED = re.compile(
    r"(.*\.)?(wte|wpe|embed_(in|out|tokens|positions)|\w*embeddings?|lm_head|score|classifier)"
    r"\.weight|.*\.mm_input_projection_weight|.*\.[qk]_norm\.weight"
)


def as_trained(base: Model, trained_on: str) -> Model:
    """Return the base with its linear weights rounded as `trained_on` says: nf4 or nf4-double.

    As in transformers, the embeddings and the head are not quantized.
    """
    transposed = {}  # for each linear's weight, whether it is stored as [in, out]
    for name, info in base.weights.tensors.items():
        if "expert" in name or "_moe." in name:  # transformers 4 quantizes experts, and 5 does not
            raise _unknown(base, name)
        if len(info.shape) != 2 or _NOT_QUANTIZED.fullmatch(name):
            continue
        if not LINEAR_WEIGHT.fullmatch(name):
            raise _unknown(base, name)
        transposed[name] = is_conv1d(name.removesuffix(".weight"), base.model_type)
    return replace(base, weights=_Rounded(base.weights, transposed, trained_on == "nf4-double"))


def _unknown(base: Model, name: str) -> InputError:
    return InputError(
        f"--trained-on cannot tell which matrices of {base.folder.label} were quantized",
        found=name,
        cause="that depends on the module's class, and on the version of transformers",
        fix="load the base in 4 bits as in training, save the result of its dequantize(), "
        "and pass that folder as --model-dir, without --trained-on",
    )


class _Rounded(TensorSource):
    """NF4-rounded weights. They are float32, so that the merge rounds only once more."""

    def __init__(self, source: TensorSource, transposed: dict[str, bool], double: bool) -> None:
        self._source, self._transposed, self._double = source, transposed, double
        self.tensors = {
            name: TensorInfo("F32", info.shape) if name in transposed else info
            for name, info in source.tensors.items()
        }
        self._lock = threading.RLock()  # one thread fills a cache entry, and the others wait
        self._scales = lru_cache(maxsize=2)(self._read_scales)
        self._whole = lru_cache(maxsize=2)(self._round_transposed)

    def is_stored(self, name: str) -> bool:
        return name not in self._transposed and self._source.is_stored(name)

    def read(self, name: str, rows: range) -> Array:
        from llmconv.adapters import nf4

        if name not in self._transposed:
            return self._source.read(name, rows)
        if self._transposed[name]:
            with self._lock:
                whole: Array = self._whole(name)
            return whole[rows.start : rows.stop].copy()
        info = self.tensors[name]
        # Groups cross row boundaries, so widen the range to rows at which a group starts.
        step = nf4.GROUP // math.gcd(nf4.GROUP, info.columns)
        wide = range(rows.start // step * step, min(-(-rows.stop // step) * step, info.rows))
        values, scales = self._source.read_float32(name, wide).reshape(-1), None
        if self._double:
            with self._lock:
                scales = self._scales(name)[wide.start * info.columns // nf4.GROUP :]
            scales = scales[: -(-len(values) // nf4.GROUP)]
        rounded = nf4.round_trip(values, scales).reshape(len(wide), info.columns)
        return rounded[rows.start - wide.start : rows.stop - wide.start]

    def _read_scales(self, name: str) -> Array:
        """Return a matrix's double-quantized scales. Their mean takes a separate pass."""
        import numpy as np

        from llmconv.adapters import nf4

        rows = range(self.tensors[name].rows)
        parts = (rows[start : start + nf4.GROUP] for start in rows[:: nf4.GROUP])
        scales = [nf4.scales_of(self._source.read_float32(name, part)) for part in parts]
        return nf4.double_quantized(np.concatenate(scales))

    def _round_transposed(self, name: str) -> Array:
        """Round a Conv1D weight. It is quantized as [out, in], so groups run down its columns.

        The matrix is held whole: only GPT-2 has these, and its largest is 41 MB in float32.
        """
        from llmconv.adapters import nf4

        matrix = self._source.read_float32(name).T.copy()
        flat = matrix.reshape(-1)
        scales = nf4.double_quantized(nf4.scales_of(flat)) if self._double else None
        for start in range(0, len(flat), step := 4096 * nf4.GROUP):
            groups = slice(start // nf4.GROUP, (start + step) // nf4.GROUP)
            part = flat[start : start + step]
            part[:] = nf4.round_trip(part, None if scales is None else scales[groups])
        return matrix.T
