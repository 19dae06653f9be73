"""One safetensors file, read with pread: a memory map would count as resident memory."""

import os
import weakref
from pathlib import Path

from llmconv.errors import RunError
from llmconv.files.documents import unreadable
from llmconv.weights.dtypes import Array
from llmconv.weights.header import read_header
from llmconv.weights.source import TensorSource


class SafetensorsFile(TensorSource):
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._header = read_header(self._descriptor, path)
        except OSError as error:
            raise unreadable(path, error) from error
        self.tensors = self._header.tensors

    def read(self, name: str, rows: range) -> Array:
        import numpy as np

        from llmconv.weights.floats import storage_type

        info = self.tensors[name]
        block = np.empty((len(rows), info.columns), storage_type(info.dtype))
        unread = block.reshape(-1).view(np.uint8).data
        offset = self._header.offsets[name] + rows.start * info.row_bytes
        while unread:
            count = os.preadv(self._descriptor, [unread], offset)
            if count == 0:
                raise changed_midway(self._path)
            unread, offset = unread[count:], offset + count
        return block


def changed_midway(path: object) -> RunError:
    return RunError(
        f"{path} changed while it was being read, so nothing was written",
        cause="a training run, download or copy is still writing to it",
        fix="wait for that to finish, then run this again",
    )
