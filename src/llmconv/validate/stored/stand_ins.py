"""Stand-ins for quantized weights, which separate quantization noise from other faults."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from llmconv.validate.stored.decoded import Decoded
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorSource

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows


class _StandIn(TensorSource):
    def __init__(self, decoded: Decoded) -> None:
        self._decoded, self.tensors = decoded, decoded.tensors

    def read(self, name: str, rows: range) -> Array:
        if self._decoded.holds_codes(name):
            return self._matrix(name, rows).numpy()
        return self._decoded.stored.read(name, rows)

    def _matrix(self, name: str, rows: range) -> Tensor:
        raise NotImplementedError


class Restored(_StandIn):
    """The subject's tensors, with the reference's floats in place of the quantized matrices."""

    def __init__(
        self, decoded: Decoded, pairings: Sequence[Pairing], reference: "ReferenceRows", dtype: str
    ) -> None:
        super().__init__(decoded)
        self._reference, self._dtype = reference, dtype
        self._pairings: dict[str, list[Pairing]] = defaultdict(list)
        for pairing in pairings:
            if decoded in pairing.stored.coded_in:
                self._pairings[pairing.stored.name].append(pairing)

    def _matrix(self, name: str, rows: range) -> Tensor:
        block = torch.zeros(len(rows), self.tensors[name].columns)
        for pairing in self._pairings[name]:
            held = (pairing.rows >= rows.start) & (pairing.rows < rows.stop)
            if pairing.reference and pairing.reference_rows is not None and held.any():
                entry, shards = pairing.reference.entry, pairing.stored.coded_in
                whole = self._reference.merged(entry, pairing.reference_rows[held], self._dtype)
                own = whole.chunk(len(shards), 1)[shards.index(self._decoded)]
                block[torch.from_numpy(pairing.rows[held] - rows.start)] = own * pairing.factor
        return block


class Dequantized(_StandIn):
    """The decoded weights as plain floats, so that no activation is rounded."""

    def _matrix(self, name: str, rows: range) -> Tensor:
        return self._decoded.decode(name.removesuffix(".weight"), rows)


class Dithered(_StandIn):
    """The decoded weights, with seeded noise that is as large as rounding's."""

    def _matrix(self, name: str, rows: range) -> Tensor:
        module = name.removesuffix(".weight")
        weights = self._decoded.decode(module, rows)
        seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()) + rows.start)
        noise = torch.rand(weights.shape, generator=seeded) - 0.5
        return weights + noise * self._decoded.steps(module, weights, rows)
