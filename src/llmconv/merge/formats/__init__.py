"""How a Hugging Face folder stores each scheme, for the runtime that is to read it."""

from llmconv.merge.formats import compressed_tensors, modelopt
from llmconv.merge.formats.base import FolderFormat
from llmconv.merge.formats.fp8_blocks import Fp8Blocks
from llmconv.schemes import Scheme

_FORMATS: dict[str | None, type[FolderFormat]] = {
    "fp8": compressed_tensors.Fp8WithBothHeaders,
    "fp8-dynamic": compressed_tensors.Fp8Rows,
    "fp8-block": Fp8Blocks,
    "int4": compressed_tensors.Int4,
    "nvfp4": modelopt.Nvfp4,
}
_FOR_TRTLLM: dict[str | None, type[FolderFormat]] = _FORMATS | {"int4": modelopt.Int4}


def folder_format(scheme: Scheme, runtime: str, dtype: str) -> FolderFormat:
    return (_FOR_TRTLLM if runtime == "trtllm" else _FORMATS)[scheme.name](scheme, dtype)
