"""An output file that threads write at any offset, bypassing the page cache where possible.

Caching gigabytes that nobody reads back takes longer than writing them, and evicts the source
model. O_DIRECT writes must be page-aligned, so the unaligned ends of a range use ordinary writes.
"""

import errno
import mmap
import os
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_PAGE = mmap.PAGESIZE
_BUFFER_BYTES = 1 << 22
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)
_own = threading.local()


class OutputWriter:
    def __init__(self, path: Path, is_new: bool = True) -> None:
        creating = os.O_CREAT | os.O_EXCL if is_new else 0
        self._descriptor = os.open(path, os.O_WRONLY | creating, 0o666)
        self._direct: int | None = None
        with suppress(AttributeError, OSError):  # not on every system, nor every file system
            self._direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
        self._direct_works = True

    def allocate(self, size: int) -> None:
        """Extend the file with zeros, and reserve its blocks so threads can write in parallel."""
        os.ftruncate(self._descriptor, size)
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._descriptor, 0, size)
            except OSError as error:
                # Without fallocate, glibc tries to read this write-only file, which gives EBADF.
                if error.errno not in (*_UNSUPPORTED, errno.EBADF):
                    raise

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            if head := -offset % _PAGE:
                count = os.pwrite(self._descriptor, data[:head], offset)
            else:
                count = self._write_pages(data, offset) or os.pwrite(self._descriptor, data, offset)
            data, offset = data[count:], offset + count

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        for descriptor in (self._direct, self._descriptor):
            if descriptor is not None:
                os.close(descriptor)

    def _write_pages(self, data: memoryview, offset: int) -> int:
        """Write the whole pages of `data` with O_DIRECT. Returns the bytes written, or 0."""
        pages = np.frombuffer(data, np.uint8)[: len(data) - len(data) % _PAGE]
        if self._direct is None or not self._direct_works or not len(pages):
            return 0
        if pages.ctypes.data % _PAGE:
            aligned = scratch("aligned", min(len(pages), _BUFFER_BYTES), offset)
            aligned[:] = pages[: len(aligned)]
            pages = aligned
        try:
            return os.pwrite(self._direct, pages.data, offset)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self._direct_works = False
            return 0


def scratch(purpose: str, size: int, offset: int) -> NDArray[np.uint8]:
    """Return this thread's reusable buffer, aligned like the file `offset` for O_DIRECT."""
    buffer: NDArray[np.uint8] | None = getattr(_own, purpose, None)
    if buffer is None or len(buffer) < size + _PAGE:
        buffer = np.frombuffer(mmap.mmap(-1, size + _PAGE, mmap.MAP_PRIVATE), np.uint8)
        setattr(_own, purpose, buffer)
    start = (offset - buffer.ctypes.data) % _PAGE
    return buffer[start : start + size]
