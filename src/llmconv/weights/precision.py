"""The precision that a model's weights really have, whatever dtype they are stored in."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.source import TensorSource, main_dtype


def effective_precision(sources: Sequence[TensorSource], ignored: str = "") -> str:
    """Return the coarsest dtype that holds every value exactly. `ignored` matches tensors to skip.

    For example, a float16 checkpoint made from a bfloat16 merge has bfloat16's rounding errors.
    """
    stored = main_dtype(sources[0].tensors)
    if stored == "BF16":
        return "bfloat16"

    def blocks() -> Iterator[Array]:
        for source in sources:
            for name, info in source.tensors.items():
                if info.dtype == stored and not (ignored and re.search(ignored, name)):
                    yield from (source.read(name, rows) for rows in info.blocks(joined=4))

    if all(map(_fits_bfloat16, blocks())):
        return "bfloat16"
    with np.errstate(over="ignore"):
        fits = stored == "F16" or all(
            (block.astype("float16") == block).all() for block in blocks()
        )
    return "float16" if fits else FLOAT_NAMES.get(stored, "float32").replace("64", "32")


def _fits_bfloat16(block: Array) -> bool:
    if block.dtype == np.float16:  # only values that use the last three bits can fail
        block = block[(block.view(np.uint16) & 7).astype(bool)]
    return not (block.astype(np.float32).view(np.uint32) & 0xFFFF).any()
