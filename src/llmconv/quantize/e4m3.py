"""Convert between float32 and e4m3, the FP8 format of weights, without importing torch."""

import numpy as np

from llmconv.weights.dtypes import Array

LARGEST = 448
_SMALLEST_NORMAL_EXPONENT = 127 - 6  # of 2**-6, as float32 stores it
_DROPPED_BITS = 20  # float32 has 23 bits of mantissa, and e4m3 has 3


def encode(values: Array) -> Array:
    """Return the nearest codes, with ties to even. No value may be beyond the largest.

    Adding 2**20 times a value's own power of two makes the processor round it to three bits of
    mantissa, which end up in the sum's lowest byte. The addend brings the code's exponent there.
    """
    sizes = np.abs(values)
    addend = sizes.view(np.int32) >> 23
    addend.clip(_SMALLEST_NORMAL_EXPONENT, 255, out=addend)  # much faster than np.maximum
    addend *= (1 << 23) + 8
    addend += (_DROPPED_BITS << 23) - 8 * _SMALLEST_NORMAL_EXPONENT
    sizes += addend.view(np.float32)
    codes: Array = sizes.view(np.int32).astype(np.uint8)
    codes |= np.signbit(values).view(np.uint8) * np.uint8(128)
    return codes


def decode(codes: Array) -> Array:
    bits = codes.view(np.int8).astype(np.int32)  # this repeats the sign in the upper bits
    bits <<= _DROPPED_BITS
    bits &= ~0x78000000
    values = bits.view(np.float32)
    values *= np.float32(2.0**120)  # the two formats' exponents differ in their bias by 120
    return values
