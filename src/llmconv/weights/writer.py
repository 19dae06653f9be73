"""Stream output files. All offsets are known in advance, so threads write in any order."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from llmconv.weights.direct_io import OutputWriter, scratch
from llmconv.weights.dtypes import Array
from llmconv.weights.floats import storage_type, tuned_for_blocks
from llmconv.weights.plan import ComputedTensor, OutputFile, Span
from llmconv.weights.source import TensorSource

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_JOB_BYTES = 7 << 20
_MOST_THREADS = 4  # each holds a job in memory, and more would only wait for the disk


@dataclass(frozen=True)
class _Target:
    """A span of source rows, and the file offset at which its first row is written."""

    span: Span
    writer: OutputWriter
    offset: int
    row_bytes: int

    def within(self, rows: range) -> "_Target":
        kept = range(max(rows.start, self.span.rows.start), min(rows.stop, self.span.rows.stop))
        offset = self.offset + (kept.start - self.span.rows.start) * self.row_bytes
        span = Span(self.span.tensor, kept, self.span.columns)
        return _Target(span, self.writer, offset, self.row_bytes)

    @property
    def nbytes(self) -> int:
        return len(self.span.rows) * self.row_bytes


@dataclass(frozen=True)
class _Job:
    """Some rows of one source tensor, read once for all the files that take them."""

    tensor: str
    rows: range
    targets: list[_Target]


def default_threads(per_core: int = 2) -> int:
    """With two threads for each core, one computes while the other waits for the disk."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(per_core * (cores or 1), _MOST_THREADS)


def in_threads(
    work: Callable[[_Task], _Result], tasks: Iterable[_Task], threads: int | None
) -> Generator[_Result, None, None]:
    """Yield the results in order. Only a few are held at once, unlike in Executor.map."""
    threads = threads or default_threads()
    pool, pending = ThreadPoolExecutor(threads), deque[Future[_Result]]()
    try:
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def write_files(
    folder: Path,
    files: Sequence[OutputFile],
    source: TensorSource,
    advance: Callable[[float], None],
    threads: int | None = None,
) -> None:
    """Write and sync the files. `advance` is called with byte counts, in the calling thread."""
    with ExitStack() as stack:
        stack.enter_context(tuned_for_blocks())
        targets: dict[str, list[_Target]] = defaultdict(list)
        writers = []
        for file in files:
            writers.append(writer := stack.enter_context(closing(OutputWriter(folder / file.name))))
            writer.allocate(file.nbytes)
            writer.write(memoryview(file.encoded[0]), 0)
            for target in _targets(file, writer):
                targets[target.span.tensor].append(target)

        sizes = in_threads(partial(_run, source=source), _jobs(targets, source), threads)
        for written in stack.enter_context(closing(sizes)):
            advance(written)
        for writer in writers:
            writer.sync()


def fill_in(folder: Path, files: Sequence[OutputFile], tensors: Iterable[ComputedTensor]) -> None:
    """Write computed tensors into the places that `write_files` left for them."""
    with ExitStack() as stack:
        writers = [
            stack.enter_context(closing(OutputWriter(folder / file.name, is_new=False)))
            for file in files
        ]
        for tensor in tensors:
            header = files[tensor.file].encoded[1]
            info = header.tensors[tensor.name]
            start = tensor.first_row * info.row_bytes
            assert start + tensor.values.nbytes <= info.nbytes
            data = tensor.values.ravel().data.cast("B")
            writers[tensor.file].write(data, header.offsets[tensor.name] + start)


def _targets(file: OutputFile, writer: OutputWriter) -> Iterator[_Target]:
    for name, tensor in file.tensors.items():
        offset = file.encoded[1].offsets[name]
        for span in tensor.spans:
            target = _Target(span, writer, offset, tensor.info.row_bytes)
            offset += target.nbytes
            yield target


def _jobs(targets: dict[str, list[_Target]], source: TensorSource) -> Iterator[_Job]:
    for name, wanted in targets.items():
        info = source.tensors[name]
        for rows in info.blocks(joined=1 + _JOB_BYTES // (1 + info.block_rows * info.row_bytes)):
            if parts := [part for target in wanted if (part := target.within(rows)).nbytes]:
                yield _Job(name, rows, parts)


def _run(job: _Job, source: TensorSource) -> int:
    block = _gather(job, source)
    for target in job.targets:
        rows, columns = target.span.rows, target.span.columns
        part = block[rows.start - job.rows.start : rows.stop - job.rows.start]
        if columns is not None:
            part = part[:, columns.start : columns.stop].copy()
        target.writer.write(part.data.cast("B"), target.offset)
    return sum(target.nbytes for target in job.targets)


def _gather(job: _Job, source: TensorSource) -> Array:
    if source.is_stored(job.tensor):
        return source.read(job.tensor, job.rows)
    info = source.tensors[job.tensor]
    raw = scratch("gathered", len(job.rows) * info.row_bytes, job.targets[0].offset)
    gathered = raw.view(storage_type(info.dtype)).reshape(len(job.rows), info.columns)
    for rows in info.blocks(job.rows):  # arithmetic is fastest a cache-sized block at a time
        start = rows.start - job.rows.start
        gathered[start : start + len(rows)] = source.read(job.tensor, rows)
    return gathered
