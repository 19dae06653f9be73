"""The fast float16 casts, against numpy's own."""

import numpy as np
import pytest

import llmconv
from llmconv.weights.floats import narrow, recast, widen

EVERY = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)


def test_every_float16_widens_exactly():
    half = EVERY.view(np.float16)
    assert widen(half, "F16").tobytes() == half.astype(np.float32).tobytes()


def test_every_bfloat16_rounds_exactly_or_is_refused():
    values = widen(EVERY, "BF16")
    fits = np.abs(values) < 65520
    ours = recast(EVERY[fits][None], "BF16", "F16", "w")
    assert ours.tobytes() == values[fits].astype(np.float16).tobytes()
    for bits in (0x4780, 0xC780, 0x7F80, 0x7FC0):  # ±65536, infinity and NaN
        with pytest.raises(llmconv.InputError, match=r"overflows|NaN"):
            recast(np.array([[0, bits]], np.uint16), "BF16", "F16", "w")


def test_float32_rounds_exactly_at_and_around_every_tie():
    upper = np.arange(1 << 19, dtype=np.uint32)[:, None] << 13
    values = (upper | np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)).view(np.float32)
    values = values[np.abs(values) < 65520].reshape(2, -1)
    for matrix in (values, values.T):
        assert narrow(matrix, "F16", "w").tobytes() == matrix.astype(np.float16).tobytes()
