"""Ignore closed stdout and stderr, so that `llmconv validate | head -1` keeps its exit code."""

import io
import os
import sys
from typing import Any


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def outlive_readers() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # closed at start: fill its descriptor, or the next file opened would
            raw = _Forgiving(os.devnull, "w")
        else:
            raw = _Forgiving(stream.fileno(), "w", closefd=False)
        encoding = stream.encoding if stream else None
        text = io.TextIOWrapper(
            io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True
        )
        setattr(sys, name, text)
