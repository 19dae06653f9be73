"""The reference's weights: as they are stored, and the variants of them that it runs."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from llmconv.errors import InputError
from llmconv.hf.live.loaded import LoadedTensors
from llmconv.hf.live.structure import ends_of, stored_shapes
from llmconv.hf.live.weights import TORCH_DTYPES, Weights
from llmconv.hf.stored import StoredModel
from llmconv.validate.golden.weights import SPACING
from llmconv.weights.dtypes import FLOAT_NAMES
from llmconv.weights.source import TensorInfo, main_dtype
from llmconv.weights.torch_io import read_tensor

_RANKING_BIASES = (".e_score_correction_bias", ".expert_bias")


class StoredWeights(Weights):
    """A model's files. Rows for tokens that an adapter added read as zeros."""

    def __init__(self, stored: StoredModel, model: Any, ties: Mapping[str, str]) -> None:
        self.loaded = LoadedTensors(stored.files, model, ties, stored.is_quantized)
        for name, shape in stored_shapes(model).items():
            if (info := self.loaded.tensors.get(name)) is None or info.shape != shape:
                raise InputError(
                    f"{stored.folder.label} lacks the tensors that its config describes",
                    found=f"{name} is {info or 'missing'}, expected {list(shape)}",
                    cause="a tensor is missing, the config is another model's, or this "
                    "transformers expects the weights in another form",
                    fix="save or fetch the model again, or use the transformers that saved it",
                )
        self.embedding, self.head = ends = ends_of(model)
        says_tied = self.head in ties or self.embedding in ties
        # A stored head that differs from the embedding is used, whatever the config says.
        is_one = self.loaded.origins[self.embedding] is self.loaded.origins[self.head]
        self.tied = says_tied and (is_one or self.loaded.equal(*ends))
        self.is_tied_only_in_config = says_tied and not self.tied

    @cached_property
    def in_float32(self) -> set[str]:
        """The tensors that no merge may round: integers, those that a 16-bit model's publisher
        kept in float32, and a float32 bias by which a router ranks its experts."""
        tensors = self.loaded.tensors
        is_16_bit = main_dtype(tensors) in ("BF16", "F16")
        kept = {
            name
            for name, info in tensors.items()
            if info.dtype == "F32" and (is_16_bit or name.endswith(_RANKING_BIASES))
        }
        return kept | {name for name, info in tensors.items() if info.dtype not in FLOAT_NAMES}

    def info(self, name: str) -> TensorInfo:
        return self.loaded.tensors[name]

    def read(self, name: str, rows: range) -> torch.Tensor:
        info = self.loaded.tensors[name]
        if not (held := range(info.rows)[rows.start : rows.stop]):
            return torch.zeros(len(rows), info.columns)
        block = read_tensor(self.loaded, name, held).float()
        added = len(rows) - len(held)
        return functional.pad(block, (0, 0, 0, added)) if added else block


class Resized(Weights):
    """The bare base, with the merged model's rows for the tokens that the base lacks."""

    def __init__(self, base: StoredWeights, merged: Weights) -> None:
        self._base, self._merged = base, merged

    def read(self, name: str, rows: range) -> torch.Tensor:
        block = self._base.read(name, rows)
        if added := rows[max(0, self._base.info(name).rows - rows.start) :]:
            block[-len(added) :] = self._merged.read(name, added)
        return block


class Rounded(Weights):
    def __init__(self, inner: Weights, dtype: str) -> None:
        self._inner, self._dtype = inner, dtype

    def read(self, name: str, rows: range) -> torch.Tensor:
        return rounded(self._inner.read(name, rows), self._dtype)


class RoundedAtRandom(Weights):
    """Weights after stochastic rounding, to measure how much noise a correct subject has.

    The same row always gets the same noise.
    """

    def __init__(self, inner: Weights, dtype: str) -> None:
        self._inner, self._dtype = inner, dtype

    def read(self, name: str, rows: range) -> torch.Tensor:
        block = self._inner.read(name, rows).contiguous()
        seed, step = zlib.adler32(name.encode()), int(2**23 * SPACING[self._dtype])
        by_row = np.random.Generator(np.random.PCG64([seed, 0]).advance(rows.start)).random(
            len(rows)
        )
        by_column = np.random.default_rng([seed, 1]).random(block.shape[1])
        # Exaggerate for a vector: by chance it may have no far rounding, while the subject has.
        if block.shape[1] == 1:
            by_row, by_column = (1.25 * by_row - 0.125).clip(0, 1 - 1 / step), 0 * by_column
        first, second = (torch.from_numpy(part * step).int() for part in (by_row, by_column))
        bits = block.view(torch.int32).add_((first[:, None] + second).bitwise_and_(step - 1))
        return rounded(bits.bitwise_and_(-step).view(torch.float32), self._dtype)


class Spared(Weights):
    """The weights of `inner`, except that the named tensors come from `exact`."""

    def __init__(self, inner: Weights, exact: Weights, names: set[str]) -> None:
        self._inner, self._exact, self._names = inner, exact, names

    def read(self, name: str, rows: range) -> torch.Tensor:
        return (self._exact if name in self._names else self._inner).read(name, rows)


class Perturbed(Weights):
    """Every weight moved in its last bits, so that each float32 operation rounds differently."""

    def __init__(self, inner: Weights) -> None:
        self._inner = inner

    def read(self, name: str, rows: range) -> torch.Tensor:
        return self._inner.read(name, rows).mul_(1 + 2**-22)


def rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    return values.to(TORCH_DTYPES[dtype]).float()
