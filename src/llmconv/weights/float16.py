"""Fast casts to and from float16, bit for bit equal to numpy's own.

numpy casts float16 one value at a time, which takes several times as long as the rest of a
conversion. For normal numbers a cast is just bit operations, which numpy vectorises. The few values
that are too small or too large for that are corrected afterwards, with numpy's slow cast.
"""

import numpy as np

from llmconv.weights.dtypes import Array

_BIAS_GAP = 127 - 15  # between the exponents of float32 or bfloat16, and of float16
_SIGN = 0x8000


def from_bfloat16(bits: Array) -> Array | None:
    """Cast bfloat16, held as uint16. Return None if a value overflows or is not finite."""
    half = bits & 0x7FFF
    if half.max(initial=0) >= (_BIAS_GAP + 31) << 7:
        return None
    small = np.flatnonzero(half < (_BIAS_GAP + 1) << 7)
    half -= _BIAS_GAP << 7
    half *= 8  # a shift by three bits, which numpy 1 does more slowly
    half |= bits & _SIGN
    exact = (bits.take(small).astype(np.uint32) << 16).view(np.float32)
    return _corrected(half.view(np.float16), small, exact)


def from_float32(values: Array) -> Array:
    """Round to nearest, ties to even. Every value must be finite, and fit in float16."""
    bits = values.view(np.uint32)
    rounded = bits >> 13
    rounded &= 1
    rounded += (0xFFF - (_BIAS_GAP << 23)) % 2**32
    rounded += bits
    rounded >>= 13
    half = rounded.astype(np.uint16)  # this drops the sign, which lies above the 16th bit
    top = np.right_shift(bits, 16, out=rounded).astype(np.uint16)
    half |= top & _SIGN
    top &= 0x7FFF
    small = np.flatnonzero(top < (_BIAS_GAP + 1) << 7)
    return _corrected(half.view(np.float16), small, values.take(small))


def to_float32(half: Array) -> Array:
    exponents = half.view(np.uint16) & 0x7C00
    exponents -= 0x0400  # zero wraps round to the top, next to the exponent of infinity
    special = np.flatnonzero(exponents >= 0x7800)
    bits = half.view(np.int16).astype(np.int32).view(np.uint32)  # the sign fills the upper bits
    bits <<= 13
    bits &= 0x8FFFE000
    bits += _BIAS_GAP << 23
    return _corrected(bits.view(np.float32), special, half.take(special))


def _corrected(result: Array, places: Array, values: Array) -> Array:
    result.put(places, values.astype(result.dtype))
    return result
