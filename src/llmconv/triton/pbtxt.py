"""Write protobuf's text format, in which Triton reads each model's config.pbtxt."""

from collections.abc import Iterator, Mapping
from typing import Any


class Name(str):
    """The name of an enum's value, such as TYPE_INT32. Unlike a string, it has no quotes."""


def to_pbtxt(message: Mapping[str, object]) -> str:
    """Return a message as text. A dict is a nested message, and a list is a repeated field."""
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Mapping[str, object]) -> Iterator[str]:
    for key, value in message.items():
        items: list[Any] = value if isinstance(value, list) else [value]
        if items and all(isinstance(item, Mapping) for item in items):
            for item in items:
                yield f"{key} {{"
                yield from (f"  {line}" for line in _lines(item))
                yield "}"
        else:
            text = ", ".join(map(_scalar, items))
            yield f"{key}: [{text}]" if isinstance(value, list) else f"{key}: {text}"


def _scalar(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Name) or not isinstance(value, str):
        return str(value)
    return '"' + "".join(map(_escaped, value.encode())) + '"'


def _escaped(byte: int) -> str:
    is_plain = 32 <= byte < 127 and chr(byte) not in '"\\'
    return chr(byte) if is_plain else f"\\{byte:03o}"
