"""The tensors of one quantized module in a Hugging Face folder, and the floats they stand for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from llmconv.schemes import NVFP4
from llmconv.validate.stored.headers import COMPRESSED_TENSORS, MODELOPT, PLAIN_FP8, Form
from llmconv.validate.stored.scales import fp4_values, fp8_steps, largest_in_groups, nvfp4_steps
from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.source import TensorInfo, TensorSource
from llmconv.weights.torch_io import read_tensor

PACKED, PREQUANT = "weight_packed", "pre_quant_scale"
# Loaders join these into one matrix. Mixtral calls an expert's gate and up projections w1 and w3.
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
_ANY_FLOAT = "a float"
_SMALLEST_FLOAT16 = 2**-24


@dataclass(frozen=True)
class CodedMatrix:
    """One module's codes and scales."""

    files: TensorSource
    module: str
    form: Form
    dtype: str  # the model's

    @property
    def _is_nvfp4(self) -> bool:
        return self.form.weights == NVFP4

    @property
    def _pairs_rows(self) -> bool:
        return self.form.container == MODELOPT and self.form.weights.name == "int4"

    @property
    def _codes_name(self) -> str:
        is_packed = self.form.is_packed or (self._is_nvfp4 and self.form.container != MODELOPT)
        return PACKED if is_packed else "weight"

    @property
    def _scales_name(self) -> str:
        is_deepseeks = self.form.container == PLAIN_FP8 and self.form.weights.scale_per == "block"
        return "weight_scale_inv" if is_deepseeks else "weight_scale"  # a multiplier all the same

    @property
    def global_scale_name(self) -> str | None:
        """The name of NVFP4's one scale for the whole matrix."""
        if not self._is_nvfp4:
            return None
        return "weight_scale_2" if self.form.container == MODELOPT else "weight_global_scale"

    @property
    def input_scale_name(self) -> str | None:
        if not self.form.has_input_scale:
            return None
        is_global = self.form.inputs == NVFP4 and self.form.container == COMPRESSED_TENSORS
        return "input_global_scale" if is_global else "input_scale"

    @property
    def shape(self) -> tuple[int, int]:
        codes = self.files.tensors[f"{self.module}.{self._codes_name}"]
        in_one = 32 // self.form.weights.bits if self.form.is_packed else 1 + self._is_nvfp4
        return codes.rows * (1 + self._pairs_rows), codes.columns * in_one

    def misfit(self, stored: Mapping[str, TensorInfo]) -> str | None:
        """Describe how the module's tensors, given by their last names, differ from its form."""
        if self._codes_name not in stored:
            return f"{self.module} has no {self._codes_name}"
        expected = self._expected()
        for part, (dtype, shape) in expected.items():
            if (info := stored.get(part)) is None:
                return f"{self.module} has no {part}"
            has_type = info.dtype in FLOAT_NAMES if dtype == _ANY_FLOAT else info.dtype == dtype
            has_shape = info.shape == shape or info.elements == math.prod(shape) == 1
            if not (has_type and has_shape):
                return f"{self.module}.{part} is {info}, expected {dtype} {list(shape)}"
        extras = sorted(stored.keys() - expected.keys() - {"bias", "k_scale", "v_scale"})
        return f"{self.module} has an extra {extras[0]}" if extras else None

    def _expected(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        form, weights, (rows, columns) = self.form, self.form.weights, self.shape
        size = weights.group_size or 1
        scales: tuple[int, ...] = {
            "tensor": (1,),
            "row": (rows, 1),
            "group": (rows, -(-columns // size)),
            "block": (-(-rows // size), -(-columns // size)),
        }[weights.scale_per]
        if form.container == MODELOPT:
            by_block = (scales[0], 1, scales[-1], 1)
            scales = {"row": (rows,), "block": by_block}.get(weights.scale_per, scales)
        codes = "U8" if self._is_nvfp4 or self._pairs_rows else "I8"
        codes = "I32" if form.is_packed else "F8_E4M3" if weights.name == "fp8" else codes
        stored = self.files.tensors[f"{self.module}.{self._codes_name}"]
        tensors: dict[str, tuple[str, tuple[int, ...]]] = {
            self._codes_name: (codes, (stored.rows, stored.columns)),
            self._scales_name: ("F8_E4M3" if self._is_nvfp4 else _ANY_FLOAT, scales),
        }
        for name in filter(None, (self.global_scale_name, self.input_scale_name)):
            tensors[name] = _ANY_FLOAT, (1,)
        if form.is_packed:
            tensors["weight_shape"] = "I64", (2,)
        if form.has_zero_points:
            words = "I32", (-(-scales[0] * weights.bits // 32), *scales[1:])
            tensors["weight_zero_point"] = words if self._packs_zero_points else ("I8", scales)
        if self._pairs_rows and f"{self.module}.{PREQUANT}" in self.files.tensors:
            tensors[PREQUANT] = _ANY_FLOAT, (columns,)
        return tensors

    @property
    def _packs_zero_points(self) -> bool:
        return self.form.is_packed and self.form.weights.scale_per in ("row", "group")

    @property
    def stated_shape(self) -> tuple[int, ...]:
        """The shape into which transformers unpacks the codes."""
        return tuple(self._read("weight_shape").tolist()) if self.form.is_packed else self.shape

    def scalar(self, part: str) -> Tensor:
        """Return a scale for the whole module, as a multiplier."""
        value = self._read(part).float().reshape(())
        return value.reciprocal() if part.endswith("_global_scale") else value

    def decode(self, rows: range) -> Tensor:
        codes, every = self._codes(rows), torch.arange(rows.start, rows.stop)
        if self.form.has_zero_points:
            zeros = self._read("weight_zero_point")
            zeros = _from_words(zeros.T, self._bits).T if self._packs_zero_points else zeros
            codes -= self._spread(zeros, every)
        codes *= self._scales(every)
        return codes if (factors := self._prequant()) is None else codes.mul_(factors)

    def steps(self, weights: Tensor, rows: Array | range) -> Tensor:
        """Return the distance between neighbouring codes, at these weights of these rows."""
        own = self.form.weights
        if own.name == "fp8":
            return fp8_steps(weights, self._scales(torch.as_tensor(rows)))
        if self.global_scale_name:
            scales = self._scales(torch.as_tensor(rows))
            return nvfp4_steps(weights, scales, self.scalar(self.global_scale_name))
        if own.scale_per in ("tensor", "block"):  # the largest weight may be in another row
            return self._scales(torch.as_tensor(rows)).abs().expand_as(weights)
        factors = torch.ones(()) if (prequant := self._prequant()) is None else prequant.abs()
        largest = largest_in_groups(weights / factors, own.group_size)
        coarseness = torch.tensor(_SMALLEST_FLOAT16 if self.dtype == "float16" else 0)
        return torch.mul(largest / (2 ** (own.bits - 1) - 1) + coarseness, factors)

    @property
    def _bits(self) -> int:
        return self.form.weights.bits

    def _codes(self, rows: range) -> Tensor:
        if self._pairs_rows:  # row 2i is in the low four bits, in two's complement
            both = self._read("weight", range(rows.start // 2, (rows.stop + 1) // 2))
            both = both.view(torch.int8)
            codes = torch.stack([(both << 4) >> 4, both >> 4], 1).flatten(0, 1)
            return codes[rows.start % 2 :][: len(rows)].float()
        stored = self._read(self._codes_name, rows)
        if self._is_nvfp4:
            return fp4_values(stored)
        return (_from_words(stored, self._bits) if self.form.is_packed else stored).float()

    def _scales(self, rows: Tensor) -> Tensor:
        """Return the scale of each weight in these rows, in a shape that broadcasts."""
        if self.form.weights.scale_per in ("row", "group"):
            first = int(rows.min())
            scales = self._read(self._scales_name, range(first, int(rows.max()) + 1))
            rows = rows - first
        else:
            scales = self._read(self._scales_name)
        if self._pairs_rows:  # TensorRT-LLM casts these scales as it loads them
            scales = scales.to(getattr(torch, self.dtype))
        whole = self.scalar(self.global_scale_name) if self.global_scale_name else 1
        return self._spread(scales.float() * whole, rows)

    def _spread(self, table: Tensor, rows: Tensor) -> Tensor:
        scale_per, size = self.form.weights.scale_per, self.form.weights.group_size
        if table.numel() == 1:
            return table.reshape(1, 1)
        table = table.reshape(len(table), -1)[
            rows // size if size and scale_per == "block" else rows
        ]
        return table.repeat_interleave(size, 1)[:, : self.shape[1]] if size else table

    def _prequant(self) -> Tensor | None:
        """Return the factors on the inputs. TensorRT-LLM ignores those of a fused matrix."""
        is_fused = any(self.module.rpartition(".")[2] in group for group in FUSED)
        is_stored = f"{self.module}.{PREQUANT}" in self.files.tensors
        return self._read(PREQUANT).float() if is_stored and not is_fused else None

    def _read(self, part: str, rows: range | None = None) -> Tensor:
        name = f"{self.module}.{part}"
        values = read_tensor(self.files, name, rows)
        is_fp8 = self.files.tensors[name].dtype == "F8_E4M3"
        return values.view(torch.float8_e4m3fn) if is_fp8 else values


def _from_words(words: Tensor, bits: int) -> Tensor:
    """Unpack each row's 32-bit words, lowest bits first. A code is stored plus half its range."""
    fields = words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)
    return fields.bitwise_and_(2**bits - 1).sub_(2 ** (bits - 1)).flatten(1)
