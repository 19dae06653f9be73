"""Conversions between stored dtypes and float32.

bfloat16 is held as uint16, and converted with integer arithmetic: numpy vectorises that, which
makes it faster than a cast through ml_dtypes, and there is nothing more to import.
"""

from contextlib import AbstractContextManager

import numpy as np
from threadpoolctl import threadpool_limits

from llmconv.errors import InputError
from llmconv.weights import float16
from llmconv.weights.dtypes import FLOAT_NAMES, ITEM_SIZES, Array

# The smallest magnitudes that round to infinity.
_OVERFLOW = {"F16": 65520.0, "BF16": (2 - 2**-8) * 2**127, "F32": float("inf")}


def tuned_for_blocks() -> AbstractContextManager[object]:
    """Tune glibc's allocator and BLAS for arithmetic on many small blocks."""
    # glibc returns each freed block to the kernel and faults it in again, until a large allocation
    # has been freed once. This one is never touched, so it costs nothing.
    np.empty(1 << 24, np.uint8)
    # Blocks are too small for multithreaded BLAS, and llmconv's threads already fill the cores.
    limit: AbstractContextManager[object] = threadpool_limits(1, user_api="blas")
    return limit


def storage_type(dtype: str) -> str:
    kind = "f" if dtype in ("F16", "F32", "F64") else "i" if dtype.startswith("I") else "u"
    return f"<{kind}{ITEM_SIZES[dtype]}"


def widen(stored: Array, dtype: str) -> Array:
    """Return stored values of this dtype as float32."""
    if dtype == "F16":
        return float16.to_float32(stored)
    if dtype != "BF16":
        return stored.astype(np.float32, copy=False)
    bits = stored.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def recast(stored: Array, source: str, dtype: str, name: str) -> Array:
    """Round stored values from the dtype `source` to `dtype`. Errors name the tensor `name`."""
    if (source, dtype) == ("BF16", "F16") and (half := float16.from_bfloat16(stored)) is not None:
        return half
    return narrow(widen(stored, source), dtype, name)


def require_finite(values: Array, name: str) -> None:
    if not np.isfinite(values).all():
        raise InputError(
            f"{name} holds NaN or infinite values",
            cause="the training run diverged, or the file is damaged",
            fix="use an earlier checkpoint, or fetch the file again",
        )


def narrow(values: Array, dtype: str, name: str, noise: Array | None = None) -> Array:
    """Round float32 values to `dtype`, and refuse any that overflows or is not finite.

    With 16 bits of `noise` for each value, the rounding is stochastic. Otherwise it is to the
    nearest value, with ties to even.
    """
    # A NaN makes both min and max NaN, so it fails the comparison too.
    largest = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if not largest < _OVERFLOW[dtype]:
        require_finite(np.array(largest), name)
        raise InputError(
            f"{name} overflows {FLOAT_NAMES[dtype]}",
            found=f"a value of magnitude {largest:g}",
            fix=f"pass --dtype {'bfloat16' if dtype == 'F16' else 'float32'}",
        )
    if dtype not in ("F16", "BF16"):
        return values.astype(storage_type(dtype), copy=False)
    bits = values.view(np.uint32)
    if dtype == "F16":
        if noise is not None:  # this cuts the values to float16's precision, before the cast
            cut = ((bits + (noise >> 3)) & 0xFFFFE000).view(np.float32)
            values = cut.clip(-65504.0, 65504.0)  # with integers, numpy 1 would give float64
        return float16.from_float32(values)
    rounded = _with_carry(bits, noise)
    rounded >>= 16
    return rounded.astype(np.uint16)


def rounded_values(values: Array, dtype: str, name: str, noise: Array | None) -> Array:
    """Return in float32 what `narrow` would store."""
    if dtype != "BF16":
        return widen(narrow(values, dtype, name, noise), dtype)
    rounded = _with_carry(values.view(np.uint32), noise)
    rounded &= 0xFFFF0000
    return rounded.view(np.float32)


def _with_carry(bits: Array, noise: Array | None) -> Array:
    """Return float32 bits whose upper half is the rounded bfloat16."""
    if noise is not None:
        return np.asarray(bits + noise)
    rounded: Array = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    return rounded
