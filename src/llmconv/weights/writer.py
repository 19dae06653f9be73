"""Streams output files. Every byte has its offset in advance, so threads write in any order."""

from __future__ import annotations

import errno
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from llmconv.weights.layout import OutputFile, Span
from llmconv.weights.source import Extent, TensorSource

if TYPE_CHECKING:
    from llmconv.weights.source import Array

_BLOCKS_PER_JOB = 32
_MOST_THREADS = 4  # each holds a job in memory, and more would only wait for the disk
_UNSUPPORTED = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM)


@dataclass(frozen=True)
class _Target:
    """A span, and where its first row goes."""

    span: Span
    descriptor: int
    offset: int
    row_bytes: int

    def within(self, rows: range) -> _Target:
        kept = range(max(rows.start, self.span.rows.start), min(rows.stop, self.span.rows.stop))
        offset = self.offset + (kept.start - self.span.rows.start) * self.row_bytes
        span = Span(self.span.tensor, kept, self.span.columns)
        return _Target(span, self.descriptor, offset, self.row_bytes)

    @property
    def nbytes(self) -> int:
        return len(self.span.rows) * self.row_bytes


@dataclass(frozen=True)
class _Job:
    """Some rows of one source tensor, read once for all the files that take them."""

    tensor: str
    rows: range
    targets: list[_Target]


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def write_files(
    folder: Path,
    files: Sequence[OutputFile],
    source: TensorSource,
    advance: Callable[[float], None],
    threads: int | None = None,
) -> None:
    """Write and sync the files. `advance` gets byte counts, in the calling thread."""
    threads = threads or default_threads()
    with ExitStack() as stack:
        targets: dict[str, list[_Target]] = defaultdict(list)
        descriptors = []
        for file in files:
            descriptor = os.open(folder / file.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            stack.callback(os.close, descriptor)
            descriptors.append(descriptor)
            _allocate(descriptor, file.nbytes)
            _write(descriptor, memoryview(file.encoded[0]), 0)
            for target in _targets(file, descriptor):
                targets[target.span.tensor].append(target)

        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        pending: deque[Future[int]] = deque()
        for job in _jobs(targets, source):
            pending.append(pool.submit(_run, job, source))
            if len(pending) > 4 * threads:
                advance(pending.popleft().result())
        for future in pending:
            advance(future.result())
        for descriptor in descriptors:
            os.fsync(descriptor)


def _targets(file: OutputFile, descriptor: int) -> Iterator[_Target]:
    for name, tensor in file.tensors.items():
        offset = file.encoded[1].offsets[name]
        for span in tensor.spans:
            target = _Target(span, descriptor, offset, tensor.info.row_bytes)
            offset += target.nbytes
            yield target


def _jobs(targets: dict[str, list[_Target]], source: TensorSource) -> Iterator[_Job]:
    for name, wanted in targets.items():
        for rows in source.tensors[name].blocks(joined=_BLOCKS_PER_JOB):
            if parts := [part for target in wanted if (part := target.within(rows)).nbytes]:
                yield _Job(name, rows, parts)


def _run(job: _Job, source: TensorSource) -> int:
    extent = source.extent(job.tensor)
    if left := [t for t in job.targets if not (extent and _copied_by_kernel(extent, t))]:
        block = _gather(job, source)
        for target in left:
            rows, columns = target.span.rows, target.span.columns
            part = block[rows.start - job.rows.start : rows.stop - job.rows.start]
            if columns is not None:
                part = part[:, columns.start : columns.stop].copy()
            _write(target.descriptor, part.data.cast("B"), target.offset)
    for target in job.targets:
        _start_writeback(target)
    return sum(target.nbytes for target in job.targets)


def _gather(job: _Job, source: TensorSource) -> Array:
    import numpy as np

    from llmconv.weights.floats import storage_type

    if source.extent(job.tensor):
        return source.read(job.tensor, job.rows)
    info = source.tensors[job.tensor]
    gathered = np.empty((len(job.rows), info.columns), storage_type(info.dtype))
    for rows in info.blocks(job.rows):  # arithmetic is fastest a cache-sized block at a time
        start = rows.start - job.rows.start
        gathered[start : start + len(rows)] = source.read(job.tensor, rows)
    return gathered


def _copied_by_kernel(extent: Extent, target: _Target) -> bool:
    if target.span.columns is not None or not hasattr(os, "copy_file_range"):
        return False
    start = extent.offset + target.span.rows.start * target.row_bytes
    done = 0
    while done < target.nbytes:
        try:
            count = os.copy_file_range(
                extent.descriptor,
                target.descriptor,
                target.nbytes - done,
                start + done,
                target.offset + done,
            )
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                return False
            raise
        if count == 0:  # the source shrank, or its file system only pretends; reading tells which
            return False
        done += count
    return True


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def _allocate(descriptor: int, size: int) -> None:
    """Give the file its size, as zeros. Reserved blocks make the writes faster, too."""
    os.ftruncate(descriptor, size)
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


def _start_writeback(target: _Target) -> None:
    """Have the disk work while we do, so that little is left for the final sync."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(
                target.descriptor, target.offset, target.nbytes, os.POSIX_FADV_DONTNEED
            )
