"""One rank of a quantized checkpoint, as TensorRT-LLM loads and computes it."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from llmconv.trtllm import kernel_layouts
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.quantization import (
    GROUPWISE,
    PREQUANT,
    ROWWISE,
    WEIGHT_ONLY_BITS,
    is_quantized_matrix,
    scheme_of,
)
from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.scales import LARGEST_FP8, StaticScale, fp8_steps, to_fp8
from llmconv.weights.dtypes import Array
from llmconv.weights.torch_io import read_tensor

_SMALLEST_FLOAT16 = 2**-24
_SMALLEST_ROWWISE_SCALE = 1 / (LARGEST_FP8 * 512)


def decoded_rank(checkpoint: Checkpoint, rank: int) -> Decoded:
    """Return one rank's tensors, read as the floats that its quantized values stand for."""
    return _DECODERS[checkpoint.config.quantization.quant_algo](checkpoint, rank)


class _Rank(Decoded):
    def __init__(self, checkpoint: Checkpoint, rank: int) -> None:
        self.config, self.settings = checkpoint.config, checkpoint.config.quantization
        floats = checkpoint.float_tensors(rank)
        quantized = filter(is_quantized_matrix, floats if self.settings.quant_algo else ())
        scales = checkpoint.expected_tensors(rank).keys() - floats.keys()
        shapes, scheme = {n: floats[n].shape for n in quantized}, scheme_of(self.settings)
        super().__init__(checkpoint.ranks[rank], scheme, shapes, scales)
        self.has_prequant = any(name.endswith(PREQUANT) for name in scales)
        first = self.config.layers_of_stage(rank // self.config.mapping.tp_size).start
        formats = {
            "activation_scaling_factor": scheme.inputs,
            "kv_cache_scaling_factor": scheme.kv_cache,
        }
        for name in sorted(scales):
            module, _, role = name.rpartition(".")
            if rounded_to := formats.get(role):
                layer, label = first + int(name.split(".")[2]), f"{name} on rank {rank}"
                self.static_scales[module] = StaticScale(
                    label, layer, rounded_to, partial(self.whole, name), role.startswith("kv")
                )

    def in_dtype(self, scales: Tensor) -> Tensor:
        return scales.to(getattr(torch, self.config.dtype)).float()

    def rows_of(self, name: str, rows: range) -> Tensor:
        return read_tensor(self.stored, name, rows).float()

    def fp8_codes(self, module: str, rows: range) -> Tensor:
        return read_tensor(self.stored, f"{module}.weight", rows).view(torch.float8_e4m3fn).float()


class _StaticFP8(_Rank):
    def decode(self, module: str, rows: range) -> Tensor:
        return self.fp8_codes(module, rows) * self.whole(f"{module}.weights_scaling_factor")

    def steps(self, module: str, weights: Tensor, rows: Array | range) -> Tensor:
        return fp8_steps(weights, self.whole(f"{module}.weights_scaling_factor"))


class _RowwiseFP8(_Rank):
    def decode(self, module: str, rows: range) -> Tensor:
        return self.fp8_codes(module, rows) * self.rows_of(f"{module}.per_channel_scale", rows)

    def steps(self, module: str, weights: Tensor, rows: Array | range) -> Tensor:
        # The scale may come from the whole row, and so from another rank's larger weights.
        return fp8_steps(weights, 16 * _rowwise_scales(weights))

    def rounded(self, module: str, x: Tensor) -> Tensor:
        if f"{module}.weight" not in self.matrices:
            return super().rounded(module, x)
        x = x.clamp(*self.settings.clamp_val) if self.settings.clamp_val else x
        return to_fp8(x, _rowwise_scales(x))


def _rowwise_scales(x: Tensor) -> Tensor:
    return (x.abs().amax(1, keepdim=True) / LARGEST_FP8).clamp_min(_SMALLEST_ROWWISE_SCALE)


class _Groupwise(_Rank):
    """Groupwise INT4. The engine scales its input by the prequant scales; here, the columns are."""

    def decode(self, module: str, rows: range) -> Tensor:
        pairs = range(rows.start // 2, (rows.stop + 1) // 2)
        both = read_tensor(self.stored, f"{module}.weight", pairs)
        codes = torch.stack([(both << 4) >> 4, both >> 4], 1).flatten(0, 1)  # shifts keep the sign
        codes = codes[rows.start % 2 :][: len(rows)].unflatten(1, (-1, self.settings.group_size))
        scales = self.in_dtype(self.rows_of(f"{module}.weights_scaling_factor", rows))
        weights: Tensor = codes * scales[..., None]
        if self.settings.has_zero_point:
            weights += self.whole(f"{module}.zero").T[rows.start : rows.stop, :, None]
        return weights.flatten(1).mul_(self._prequant(module))

    def steps(self, module: str, weights: Tensor, rows: Array | range) -> Tensor:
        prequant, size = self._prequant(module).abs(), self.settings.group_size
        largest: Tensor = (weights / prequant).abs().unflatten(1, (-1, size)).amax(-1)
        # The scales of a row of tiny weights are subnormal in float16, and so coarsely spaced.
        coarseness = _SMALLEST_FLOAT16 if self.config.dtype == "float16" else 0
        return (largest / 7 + coarseness).repeat_interleave(size, 1).mul_(prequant)

    def _prequant(self, module: str) -> Tensor:
        name = f"{module}.{PREQUANT}"
        is_used = self.settings.pre_quant_scale and name in self.stored.tensors
        return self.whole(name) if is_used else torch.ones(1)


class _WeightOnly(_Rank):
    """Weight-only INT8 or INT4. Float weights are rounded as the loader would round them.

    It also serves where only the KV cache is quantized, and then has no matrices to decode.
    """

    def __init__(self, checkpoint: Checkpoint, rank: int) -> None:
        super().__init__(checkpoint, rank)
        self._bits = WEIGHT_ONLY_BITS.get(self.settings.quant_algo or "", 8)
        self._half = 1 << (self._bits - 1)
        self._codes = lru_cache(maxsize=1)(self._stored_codes)

    def decode(self, module: str, rows: range) -> Tensor:
        if self.stored.tensors[f"{module}.weight"].dtype == "I8":
            scales = self.rows_of(f"{module}.per_channel_scale", rows)
            return self._codes(module)[rows.start : rows.stop] * scales
        weights = self.rows_of(f"{module}.weight", rows)
        scales = weights.abs().amax(1, keepdim=True) / self._half
        codes = (weights / scales).nan_to_num_(0)  # a row of zeros stays zero
        # ties round away from 0
        codes = (codes.double().abs() + 0.5).floor().float().copysign(codes)
        return codes.clamp_(-self._half, self._half - 1).mul_(self.in_dtype(scales))

    def steps(self, module: str, weights: Tensor, rows: Array | range) -> Tensor:
        # The largest positive weight lies a whole step beyond the last code.
        step = weights.abs().amax(1, keepdim=True) / self._half
        return step * (1 + (weights > (self._half - 1) * step))

    def _stored_codes(self, module: str) -> Tensor:
        stored = read_tensor(self.stored, f"{module}.weight")
        if self.config.other("disable_weight_only_quant_plugin") and self._bits == 8:
            return stored.T
        layout = kernel_layouts.of(self.stored, self._bits)
        return kernel_layouts.read_codes(stored, self._bits, layout)


# By quant_algo. The subject has refused any other.
_DECODERS: dict[str | None, Callable[[Checkpoint, int], Decoded]] = {
    "FP8": _StaticFP8,
    ROWWISE: _RowwiseFP8,
    GROUPWISE: _Groupwise,
    **dict.fromkeys((None, *WEIGHT_ONLY_BITS), _WeightOnly),
}
