"""One rank of a quantized checkpoint, as TensorRT-LLM loads and computes it."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from llmconv.kernels import MOST_GPUS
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
from llmconv.validate.stored.scales import (
    LARGEST_FP8,
    StaticScale,
    fp4_values,
    fp8_steps,
    nvfp4_steps,
    to_fp8,
)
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
                self.static_scales[module] = scale = StaticScale(
                    label, layer, rounded_to, partial(self.whole, name), role.startswith("kv")
                )
                if len(shapes.get(f"{module}.weight", ())) == 3:  # one scale for the whole stack
                    scale.of_experts = [scale]

    def in_dtype(self, scales: Tensor) -> Tensor:
        return scales.to(getattr(torch, self.config.dtype)).float()

    def rows_of(self, name: str, rows: range) -> Tensor:
        return read_tensor(self.stored, name, rows).float()

    def fp8_rows(self, name: str, rows: range) -> Tensor:
        return read_tensor(self.stored, name, rows).view(torch.float8_e4m3fn).float()

    def outputs_of(self, module: str) -> int:
        """Return the rows of a matrix, or of one expert in a stack."""
        return self.tensors[f"{module}.weight"].shape[-2]


class _StaticFP8(_Rank):
    def decode(self, module: str, rows: range) -> Tensor:
        return self.fp8_rows(f"{module}.weight", rows) * self._scales(module, rows)

    def steps(self, module: str, weights: Tensor, rows: Array | range) -> Tensor:
        return fp8_steps(weights, self._scales(module, rows))

    def _scales(self, module: str, rows: Array | range) -> Tensor:
        """Return each row's scale. A matrix has one, and a stack has one for each expert."""
        scales = self.whole(f"{module}.weights_scaling_factor").view(-1, 1)
        return scales[torch.as_tensor(rows) // self.outputs_of(module)]


class _NVFP4(_Rank):
    """A weight is its 4-bit value, times its block's FP8 scale, times the matrix's scale."""

    def decode(self, module: str, rows: range) -> Tensor:
        pairs = read_tensor(self.stored, f"{module}.weight", rows)
        return fp4_values(pairs).mul_(self._scales(module, rows))

    def steps(self, module: str, weights: Tensor, rows: Array | range) -> Tensor:
        span = range(int(min(rows)), int(max(rows)) + 1)
        scales = self._scales(module, span)[torch.as_tensor(rows) - span.start]
        return nvfp4_steps(weights, scales, self.whole(f"{module}.weights_scaling_factor_2"))

    def _scales(self, module: str, rows: range) -> Tensor:
        name = f"{module}.weights_scaling_factor"
        return (self.fp8_rows(name, rows) * self.whole(f"{name}_2")).repeat_interleave(16, 1)


class _RowwiseFP8(_Rank):
    def decode(self, module: str, rows: range) -> Tensor:
        codes = self.fp8_rows(f"{module}.weight", rows)
        return codes * self.rows_of(f"{module}.per_channel_scale", rows)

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
            height, scales = self.outputs_of(module), self.whole(f"{module}.per_channel_scale")
            firsts = range(rows.start - rows.start % height, rows.stop, height)
            parts = [
                self._codes(module, first // height)[max(0, rows.start - first) : rows.stop - first]
                for first in firsts
            ]
            return torch.cat(parts) * scales.view(-1, 1)[rows.start : rows.stop]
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

    def _stored_codes(self, module: str, expert: int) -> Tensor:
        """Return a matrix's codes, or one expert's. Stacks have the same layout on every GPU."""
        *stack, inputs, _ = self.stored.tensors[f"{module}.weight"].shape
        own = range(expert * inputs, (expert + 1) * inputs)
        stored = read_tensor(self.stored, f"{module}.weight", own)
        if self.config.other("disable_weight_only_quant_plugin") and self._bits == 8:
            return stored.T
        layout = MOST_GPUS if stack else kernel_layouts.of(self.stored, self._bits)
        return kernel_layouts.read_codes(stored, self._bits, layout)


# By quant_algo. The subject has refused any other.
_DECODERS: dict[str | None, Callable[[Checkpoint, int], Decoded]] = {
    "FP8": _StaticFP8,
    "NVFP4": _NVFP4,
    ROWWISE: _RowwiseFP8,
    GROUPWISE: _Groupwise,
    **dict.fromkeys((None, *WEIGHT_ONLY_BITS), _WeightOnly),
}
