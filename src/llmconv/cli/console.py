"""The terminal. Results go to stdout and all else to stderr; no text is ever read as markup."""

import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from llmconv.events import Advance, Listener
from llmconv.text import printable

_COLOURS = {"red": 31, "green": 32, "yellow": 33, "cyan": 36}
_PASTEABLE = re.compile(r"\s*(fix\s+)?(llmconv|pip|trtllm-\w+) ")
_HANGING = re.compile(r" *((found|cause|fix) +)?")
_PLAIN_PROGRESS_SECONDS = 10


def write(text: str, stream: TextIO | None = None, label: str = "", colour: str = "") -> None:
    """Print `label: text`. On a terminal prose is wrapped; commands and logs never are."""
    stream = stream or sys.stdout
    lines = printable(f"{label}: {text}" if label else text).split("\n")
    if stream.isatty() and label not in ("next", "serve"):
        lines = [part for line in lines for part in _wrapped(line, _width(), _indent_after(line))]
    output = "\n".join(lines)
    if colour and _has_colour(stream):
        end = len(label) + 1 if label else len(output)
        output = f"\x1b[1;{_COLOURS[colour]}m{output[:end]}\x1b[0m{output[end:]}"
    print(output, file=stream, flush=True)


def table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(printable("  " + "  ".join(padded)).rstrip(), flush=True)


def field(label: str, value: str) -> None:
    """A value beside its label, wrapped under itself."""
    room = max(20, _width() - len(label) - 1)
    lines = [part for line in value.split("\n") for part in _wrapped(line, room, "")]
    print(printable(f"{label} " + f"\n{' ' * len(label)} ".join(lines)).rstrip(), flush=True)


def next_command(command: str | None, stream: TextIO | None = None) -> None:
    if command:
        write(command, stream, "next", "cyan")


class Console(Listener):
    def __init__(self) -> None:
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            write(message, sys.stderr, "warning", "yellow")

    def note(self, message: str) -> None:
        write(message, sys.stderr, "note")

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        interactive = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        with (_bar if interactive else _plain_lines)(label, total or 1) as advance:
            yield advance


@contextmanager
def _bar(label: str, total: float) -> Iterator[Advance]:
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("left:"),
        progress.TimeRemainingColumn(),
    )
    terminal = console.Console(stderr=True)
    # One step may take many minutes, and the estimate needs two within its period.
    with progress.Progress(
        *columns, console=terminal, transient=True, speed_estimate_period=24 * 3600
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _plain_lines(label: str, total: float) -> Iterator[Advance]:
    write(f"{label} ...", sys.stderr)
    started = time.monotonic()
    done, shown_at = 0.0, started

    def advance(amount: float) -> None:
        nonlocal done, shown_at
        done += amount
        if done and time.monotonic() - shown_at > _PLAIN_PROGRESS_SECONDS:
            shown_at = time.monotonic()
            left = max(0, (shown_at - started) * (total - done) / done)
            estimate = f"{left / 60:.0f} min" if left > 90 else f"{left:.0f} s"
            write(f"{label}: {done / total:.0%}, about {estimate} left", sys.stderr)

    yield advance


def _has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _width() -> int:
    return max(40, min(shutil.get_terminal_size().columns, 100))


def _indent_after(line: str) -> str:
    hanging = _HANGING.match(line)
    return " " * max(2, hanging.end() if hanging else 0)


def _wrapped(line: str, width: int, indent: str) -> list[str]:
    if _PASTEABLE.match(line):
        return [line]
    return textwrap.wrap(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    ) or [""]
