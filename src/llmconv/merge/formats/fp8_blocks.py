"""FP8 in blocks, as DeepSeek publishes it. Its header has `quant_method: fp8`."""

from collections.abc import Sequence

from llmconv.merge.formats.base import FolderFormat, Headers
from llmconv.quantize.types import QuantizedMatrix
from llmconv.weights.dtypes import Array
from llmconv.weights.source import TensorInfo


class Fp8Blocks(FolderFormat):
    def headers(self, ignored: Sequence[str]) -> Headers:
        method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        block = list(self.multiples())
        return Headers(method | {"weight_block_size": block, "modules_to_not_convert": ignored})

    def multiples(self) -> tuple[int, int]:
        assert self.scheme.group_size is not None
        return self.scheme.group_size, self.scheme.group_size

    def tensors(self, outputs: int, inputs: int, is_fused: bool) -> dict[str, TensorInfo]:
        height, width = self.multiples()
        return {
            "weight": TensorInfo("F8_E4M3", (outputs, inputs)),
            # Loaders multiply by it, despite its name.
            "weight_scale_inv": TensorInfo("F32", (outputs // height, inputs // width)),
        }

    def pack(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        return {"weight": matrix.codes, "weight_scale_inv": matrix.scales}
