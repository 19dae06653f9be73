"""Runs an outside tool with its output in a log file, and leaves none of its processes behind."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from llmconv.errors import RunError
from llmconv.text import command

_GRACE_SECONDS = 5
_PR_SET_PDEATHSIG = 1


def run_logged(
    arguments: Sequence[str],
    log: Path,
    timeout: float | None,
    on_line: Callable[[str], None] = lambda line: None,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> int | None:
    """Run a program, passing each line of its output to `on_line`. Gives None after a timeout."""
    log.write_text(f"$ {command(*arguments)}\n", errors="replace")
    deadline = None if timeout is None else time.monotonic() + timeout
    # A file, not a pipe: a worker that outlives its parent would hold a pipe open.
    with log.open("ab") as sink, log.open(errors="replace") as reader:
        try:
            child = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
                cwd=folder,
                start_new_session=True,
                preexec_fn=_ending_with_us(),
            )
        except OSError as error:
            raise RunError(
                f"{arguments[0]} cannot be started", found=str(error), fix="reinstall it"
            ) from error
        try:
            unfinished = ""
            while True:
                status = child.poll()
                *lines, unfinished = (unfinished + reader.read()).split("\n")
                for line in lines:
                    on_line(line)
                if status is not None or (deadline and time.monotonic() > deadline):
                    return status
                time.sleep(0.1)
        finally:
            _end(child)


def last_lines(log: Path, count: int = 6) -> str:
    lines = [line for line in log.read_text(errors="replace").splitlines()[1:] if line.strip()]
    return "\n".join(line[:300] for line in lines[-count:])


def _ending_with_us() -> Callable[[], object] | None:
    """A pre-exec hook that has Linux stop the child if we are killed, so it writes no more."""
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
