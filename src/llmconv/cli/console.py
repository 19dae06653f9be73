"""Print to the terminal. Results go to stdout, and everything else goes to stderr.

Text is never read as markup, and piped output is never wrapped or coloured.
rich is imported on first use, to keep start-up short.
"""

import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from llmconv.events import Advance, Listener
from llmconv.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_COMMAND = re.compile(r"\s*(llmconv|pip|trtllm-\w+|vllm|curl) ")
_MARGIN = re.compile(r" *((found|cause|fix) +)?")
_WIDEST_PROSE, _NARROWEST_PROSE = 100, 20  # columns
_PLAIN_PROGRESS_SECONDS = 10


def write(text: str, stream: TextIO | None = None, label: str = "", colour: str = "") -> None:
    """Print `label: text`. On a terminal, wrap the prose and colour the label, or else the text."""
    stream = stream or sys.stdout
    text = printable(f"{label}: {text}" if label else text)
    if stream.isatty():
        from rich.text import Text

        if label not in ("next", "serve"):
            text = "\n".join(map(_wrapped_in_its_margin, text.split("\n")))
        styled = Text(text)
        styled.stylize(colour, end=len(label) + 1 if label else None)
        text = _rendered(styled, force_terminal=True, soft_wrap=True).removesuffix("\n")
    print(text, file=stream, flush=True)


def table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns. No cell is wrapped or cut, however narrow the terminal is."""
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 0, 0, 2), collapse_padding=False, pad_edge=True)
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    for line in _rendered(grid, force_terminal=False, width=sys.maxsize).split("\n")[:-1]:
        print(line.rstrip(), flush=True)


def field(label: str, value: str) -> None:
    """Print a value beside its label. Further lines of the value line up under the first."""
    margin, lines = len(label) + 1, printable(value).split("\n")
    if sys.stdout.isatty():
        lines = [part for line in lines for part in _wrapped(line, margin)]
    print((f"{printable(label)} " + f"\n{' ' * margin}".join(lines)).rstrip(), flush=True)


def next_command(command: str | None, stream: TextIO | None = None) -> None:
    if command:
        write(command, stream, "next", "cyan")


class Console(Listener):
    """Shows a command's warnings, notes and progress on stderr. Each warning is shown once."""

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
    """Show a progress bar that disappears when the task ends."""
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
    # One step may take many minutes, and rich needs two steps within the period to estimate.
    with progress.Progress(
        *columns, console=terminal, transient=True, speed_estimate_period=24 * 3600
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _plain_lines(label: str, total: float) -> Iterator[Advance]:
    """Report progress as occasional lines, for a log."""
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


def _rendered(content: "RenderableType", **settings: Any) -> str:
    """Return what rich would print. Printing it directly would overwrite a progress bar."""
    from rich import console

    terminal = console.Console(**settings)
    with terminal.capture() as captured:
        terminal.print(content)
    return captured.get()


def _wrapped_in_its_margin(line: str) -> str:
    """Wrap a line with a hanging indent, which clears a leading `found`, `cause` or `fix`."""
    body = _MARGIN.sub("", line, count=1)
    start = line.removesuffix(body)
    margin = max(2, len(start))
    return start + f"\n{' ' * margin}".join(_wrapped(body, margin))


def _wrapped(line: str, margin: int) -> list[str]:
    """Split a line to fit the terminal beside a margin. Commands and long paths stay whole."""
    from rich import cells, console, text

    if _COMMAND.match(line):
        return [line]
    terminal = console.Console()
    room = min(terminal.width, _WIDEST_PROSE) - margin
    width = max([room, _NARROWEST_PROSE, *map(cells.cell_len, line.split())])
    return [part.plain.rstrip() for part in text.Text(line).wrap(terminal, width)]
