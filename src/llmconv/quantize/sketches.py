"""Sketches of each quantized matrix, by which `validate` can tell what it was made from.

Quantization noise is larger than many a fine-tune's whole change, so the quantized values alone
cannot show whether an adapter is in them. docs/formats.md describes the file.
"""

from functools import cache

import numpy as np

from llmconv.quantize.types import QuantizedMatrix
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo


def sketch_of(matrix: Array) -> Array:
    """Return one number for each row: its product with the vector that the format fixes."""
    sketch: Array = matrix @ _direction(matrix.shape[1])
    return sketch


@cache
def _direction(width: int) -> Array:
    uniform = np.random.RandomState(width).uniform(-0.5, 0.5, width)
    direction: Array = (uniform + np.copysign(0.75, uniform)).astype(np.float32)
    return direction


def sketch_of_quantized(matrix: QuantizedMatrix) -> Array:
    blocks = TensorInfo("F32", matrix.codes.shape).blocks()
    return np.concatenate([sketch_of(matrix.dequantized(slice(b.start, b.stop))) for b in blocks])
