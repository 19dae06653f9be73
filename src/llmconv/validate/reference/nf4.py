"""The reference's base weights for --trained-on, rounded to NF4 by bitsandbytes itself."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from bitsandbytes import functional as bnb
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmconv.hf.stored import StoredModel
from llmconv.validate.reference.weights import StoredWeights
from llmconv.weights.source import TensorInfo

_GROUP, _SCALES_PER_GROUP = 64, 256


class NF4Weights(StoredWeights):
    """Every linear but the head is quantized to NF4 and back, as in a 4-bit transformers load."""

    def __init__(
        self, stored: StoredModel, model: Any, ties: Mapping[str, str], double: bool
    ) -> None:
        super().__init__(stored, model, ties)
        self._double = double
        self._scales: dict[str, Tensor] = {}  # these two hold only the matrix that is being read
        self._whole: dict[str, Tensor] = {}
        self._linears = {
            f"{name}.weight": module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and f"{name}.weight" != self.head
        }

    def info(self, name: str) -> TensorInfo:
        stored = super().info(name)
        return TensorInfo("F32", stored.shape) if name in self._linears else stored

    def read(self, name: str, rows: range) -> Tensor:
        if name not in self._linears:
            return super().read(name, rows)
        info = self.info(name)
        if isinstance(self._linears[name], Conv1D):  # it is quantized as [out, in]
            if name not in self._whole:
                matrix = super().read(name, range(info.rows)).T.contiguous()
                packed, state = _quantized(matrix)
                if self._double:
                    state.absmax = _through_8_bits(state.absmax)
                self._whole = {name: bnb.dequantize_4bit(packed, state).view(matrix.shape).T}
            return self._whole[name][rows.start : rows.stop].clone()
        # A group may span two rows, but every `step`th row starts a new group.
        step = math.lcm(_GROUP, info.columns) // info.columns
        first, stop = rows.start - rows.start % step, min(rows.stop + -rows.stop % step, info.rows)
        packed, state = _quantized(super().read(name, range(first, stop)))
        if self._double:
            start = first * info.columns // _GROUP
            state.absmax = self._scales_of(name)[start : start + len(state.absmax)]
        restored: Tensor = bnb.dequantize_4bit(packed, state).view(-1, info.columns)
        return restored[rows.start - first : rows.stop - first]

    def _scales_of(self, name: str) -> Tensor:
        if name not in self._scales:
            rows, parts = range(self.info(name).rows), []
            for start in rows[::_GROUP]:
                parts.append(_quantized(super().read(name, rows[start : start + _GROUP]))[1].absmax)
            self._scales = {name: _through_8_bits(torch.cat(parts))}
        return self._scales[name]


def _quantized(matrix: Tensor) -> tuple[Tensor, Any]:
    # As one row: with AVX-512, bitsandbytes decodes wrongly where a group spans two rows.
    packed, state = bnb.quantize_4bit(matrix.reshape(1, -1), blocksize=_GROUP, quant_type="nf4")
    return packed, state


def _through_8_bits(scales: Tensor) -> Tensor:
    """Return the scales after double quantization, which centres them on their mean."""
    with _one_thread():  # the mean's last bit depends on how the sum is split
        mean = scales.mean()
    codes, state = bnb.quantize_blockwise(scales - mean, blocksize=_SCALES_PER_GROUP)
    restored: Tensor = bnb.dequantize_blockwise(codes, state) + mean
    return restored


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
