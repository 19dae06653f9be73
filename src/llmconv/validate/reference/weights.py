"""The reference's weights: as they are stored, and the variants of them that it runs."""

import zlib
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from llmconv.errors import InputError
from llmconv.hf.live.experts import matrices_in
from llmconv.hf.live.structure import live_namer, name_of, stored_shapes
from llmconv.hf.live.weights import TORCH_DTYPES, Weights
from llmconv.hf.stored import StoredModel
from llmconv.validate.golden.weights import SPACING
from llmconv.weights.source import Parts, TensorInfo, main_dtype
from llmconv.weights.torch_io import read_tensor


class StoredWeights(Weights):
    """A model's files. Rows for tokens that an adapter added read as zeros."""

    def __init__(self, stored: StoredModel, model: Any, says_tied: bool) -> None:
        live_name = live_namer(model)
        parts = {
            name: part
            for key, info in stored.files.tensors.items()
            for name, part in matrices_in(live_name(key), info.shape, key).items()
        }
        modules = (model.get_input_embeddings(), model.get_output_embeddings())
        self.embedding, self.head = ends = [f"{name_of(m, model)}.weight" for m in modules]
        found = [parts[name].tensor for name in ends if name in parts]
        # A stored head that differs from the embedding is used, whatever the config says.
        self.tied = says_tied and bool(found) and (len(found) == 1 or stored.files.equal(*found))
        self.is_tied_only_in_config = says_tied and not self.tied
        if self.tied:
            parts[self.embedding] = parts[self.head] = parts.get(self.embedding) or parts[self.head]
        self.matrices = Parts(stored.files, parts)
        self._within: dict[str, list[str]] = {}  # each parameter's matrices
        for name, shape in stored_shapes(model).items():
            wanted = matrices_in(name, shape)
            self._within[name] = list(wanted)
            for matrix, part in wanted.items():
                info = self.matrices.tensors.get(matrix)
                if info is None or info.shape != part.shape:
                    raise InputError(
                        f"{stored.folder.label} lacks the tensors that its config describes",
                        found=f"{matrix} is {info or 'missing'}, expected {list(part.shape)}",
                        cause="a tensor is missing, the config is another model's, or this "
                        "transformers rearranges the weights as it loads them",
                        fix="save or fetch the model again, or use the transformers that saved it",
                    )

    @cached_property
    def in_float32(self) -> set[str]:
        """The tensors that a 16-bit model's publisher kept in float32."""
        is_16_bit = main_dtype(self.matrices.tensors) in ("BF16", "F16")
        return {name for name in self._within if is_16_bit and self.info(name).dtype == "F32"}

    def info(self, name: str) -> TensorInfo:
        """Return a parameter's dtype and shape. A stack of experts counts as one tall matrix."""
        matrices = self._within[name]
        info = self.matrices.tensors[matrices[0]]
        stacked = TensorInfo(info.dtype, (len(matrices) * info.rows, info.columns))
        return stacked if len(matrices) > 1 else info

    def read(self, name: str, rows: range) -> torch.Tensor:
        matrices, blocks = self._within[name], []
        height = self.matrices.tensors[matrices[0]].rows
        first = min(rows.start // height, len(matrices) - 1)
        for index, matrix in enumerate(matrices[first : -(-rows.stop // height)], first):
            held = range(height)[max(0, rows.start - index * height) : rows.stop - index * height]
            blocks.append(read_tensor(self.matrices, matrix, held).float())
        block = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        added = len(rows) - len(block)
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
