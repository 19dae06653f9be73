"""Match PEFT's rank_pattern and alpha_pattern. The first regex that fits a name's end wins."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# Words and dots only. Such a pattern can match only a name that ends in its last word.
_PLAIN = re.compile(r"\^?(\w|\\?\.)+\$?")


class Patterns:
    """Regexes with their values. The search is fast, since tools such as EVA write thousands."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._entries = [
            (_last_word(pattern), re.compile(rf"(.*\.)?({pattern})"), value)
            for pattern, value in values.items()
        ]

    def matches(self, names: Sequence[str]) -> Iterator[Any]:
        """Yield each matching pattern's value. `names` all spell one module, and end alike."""
        for ending, pattern, value in self._entries:
            if names[0].endswith(ending) and any(map(pattern.fullmatch, names)):
                yield value


def _last_word(pattern: str) -> str:
    return pattern.rstrip("$").rpartition(".")[2].lstrip("^") if _PLAIN.fullmatch(pattern) else ""
