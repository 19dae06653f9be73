"""Run an outside tool with its output in a log file, and leave none of its processes behind."""

import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llmconv.errors import RunError
from llmconv.text import command
from llmconv.trtllm.environment import child_environment

_GRACE_SECONDS = 5
_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


def run_logged(
    arguments: Sequence[str],
    log: Path,
    timeout: float | None,
    on_line: Callable[[str], None] = lambda line: None,
    log_level: str = "info",
    folder: Path | None = None,
) -> int | None:
    """Run a program, passing each output line to `on_line`. Return its status; None on timeout."""
    log.write_text(f"$ {command(*arguments)}\n", errors="replace")
    deadline = None if timeout is None else time.monotonic() + timeout
    # A file, not a pipe: a worker that outlives its parent would hold a pipe open.
    with log.open("ab") as sink, log.open(errors="replace") as reader, ExitStack() as running:
        # An interrupt inside Popen would orphan a child that has started, and its workers.
        with _signals_held():
            try:
                child = subprocess.Popen(
                    arguments,
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=subprocess.STDOUT,
                    env=child_environment(log_level),
                    cwd=folder,
                    start_new_session=True,
                    preexec_fn=_ending_with_us(),
                )
            except OSError as error:
                raise RunError(
                    f"{arguments[0]} cannot be started", found=str(error), fix="reinstall it"
                ) from error
            running.callback(_end, child)
        unfinished = ""
        while True:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            status = child.poll()
            *lines, unfinished = (unfinished + reader.read()).split("\n")
            for line in lines:
                on_line(line)
            if status is not None or (deadline and time.monotonic() > deadline):
                return status


def last_lines(log: Path, count: int = 6) -> str:
    lines = [line for line in log.read_text(errors="replace").splitlines()[1:] if line.strip()]
    return "\n".join(line[:300] for line in lines[-count:])


@contextmanager
def _signals_held() -> Iterator[None]:
    """Delay the signal handlers that end llmconv. A mask is not enough: it covers one thread."""
    arrived: list[int] = []
    try:
        with ExitStack() as handlers:
            # Handlers run only in the main thread, so other threads need no protection.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    if callable(handler := signal.getsignal(number)):
                        handlers.callback(signal.signal, number, handler)
                        signal.signal(number, lambda number, _: arrived.append(number))
            yield
    finally:
        for delayed in arrived:
            signal.raise_signal(delayed)


def _ending_with_us() -> Callable[[], object] | None:
    """Return a pre-exec hook with which Linux stops the child if llmconv is killed."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    return None if prctl is None else lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _end(child: subprocess.Popen[bytes]) -> None:
    """Stop the child's process group. SIGTERM comes first, so that mpirun can stop its ranks."""
    try:
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGTERM)
            child.wait(_GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
