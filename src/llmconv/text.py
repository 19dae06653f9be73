"""Small helpers for the wording of messages."""

import difflib
import re
import shlex
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def command(*words: object) -> str:
    """Return a command line that can be pasted into a shell."""
    return shlex.join(str(word) for word in words)


def printable(text: str) -> str:
    """Escape the characters that would control a terminal or break an XML file."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def byte_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Iterable[object], most: int | None = None) -> str:
    names = [str(item) for item in items]
    if most is not None and len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return ", ".join(names)


def in_words(items: Iterable[object]) -> str:
    """Join a few items as a sentence would: "a, b and c"."""
    *others, last = [str(item) for item in items] or [""]
    return f"{', '.join(others)} and {last}" if others else last


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def natural_order(name: str) -> list[str | int]:
    """Return a sort key that puts layer 2 before layer 10."""
    parts = re.split(r"([0-9]{1,9})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def figure(value: float | None) -> str:
    return "off the scale" if value is None else f"{value:.4g}"
