"""One PyTorch `.bin` file, opened without running any code that it may hold."""

import threading
import zipfile
from pathlib import Path

import torch

from llmconv.errors import InputError
from llmconv.files.documents import refuse_lfs_pointer, unreadable
from llmconv.weights.dtypes import Array
from llmconv.weights.floats import storage_type
from llmconv.weights.source import TensorInfo, TensorSource

_DTYPES = {
    torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F64",
    torch.bool: "BOOL", torch.uint8: "U8", torch.int8: "I8", torch.int16: "I16",
    torch.int32: "I32", torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip
# Mapped pages count as resident memory, so the map is renewed after this many bytes.
_REMAP_BYTES = 1 << 27


class PickleFile(TensorSource):
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                refuse_lfs_pointer(file.read(64), path)
        except OSError as error:
            raise unreadable(path, error) from error
        self._can_map = zipfile.is_zipfile(path)  # files from before torch 1.6 load whole
        self._lock = threading.Lock()
        self._bytes_read = 0
        self._state = self._load()
        self.tensors = {
            name: TensorInfo(_DTYPES[tensor.dtype], tuple(tensor.shape))
            for name, tensor in self._state.items()
        }

    def read(self, name: str, rows: range) -> Array:
        info = self.tensors[name]
        with self._lock:
            if self._can_map and self._bytes_read > _REMAP_BYTES:
                self._state, self._bytes_read = self._load(), 0
            self._bytes_read += len(rows) * info.row_bytes
            tensor = self._state[name].detach()
        part = tensor.reshape(info.rows, info.columns)[rows.start : rows.stop]
        raw = part.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        return raw.numpy().view(storage_type(info.dtype)).reshape(len(rows), info.columns)

    def _load(self) -> dict[str, torch.Tensor]:
        try:
            state = torch.load(self._path, "cpu", weights_only=True, mmap=self._can_map)
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(
                f"{self._path} cannot be loaded as plain tensors",
                found=type(error).__name__,
                cause="the file is truncated, damaged, or holds code, which llmconv never runs",
                fix="fetch it again, or save it as safetensors",
            ) from error
        if not isinstance(state, dict) or not all(
            isinstance(name, str) and isinstance(value, torch.Tensor) and value.dtype in _DTYPES
            for name, value in state.items()
        ):
            raise InputError(
                f"{self._path} is not a mapping of names to tensors",
                fix="save the model with save_pretrained()",
            )
        return state
