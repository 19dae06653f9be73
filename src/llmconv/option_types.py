"""How an option is declared, and the types of value that one can take.

Every type reads both text, as flags and recipes give it, and the Python value.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

from llmconv.errors import InputError
from llmconv.text import command, listing

REQUIRED = MISSING
_LONGEST_NAME, _LONGEST_PATH = 255, 4095  # in bytes, on Linux


class Scope(Enum):
    MANIFEST = auto()  # it decides the output: a flag, a recipe key, and part of the manifest
    RECIPE = auto()  # a flag and a recipe key
    COMMAND = auto()  # only a flag; a recipe sets it for the stage, or has no use for it


@dataclass(frozen=True)
class ValueType:
    metavar: str | None  # None for a switch
    parse: Callable[[Any], Any]  # raises ValueError or TypeError on a bad value
    fix: str
    repeats: bool = False


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    type: ValueType
    help: str
    scope: Scope
    spelling: str  # where the command line does not follow the name; "" otherwise

    @property
    def flag(self) -> str:
        return self.spelling or f"--{self.name.replace('_', '-')}"

    def parse(self, given: object, label: str = "") -> Any:
        """The checked value, where None means the default. An error calls the option `label`."""
        value: Any = self.default if given is None else given
        if value is REQUIRED:
            raise InputError(f"{self.flag} is missing", fix=f"pass {self.flag}")
        try:
            if not self.type.repeats:
                return None if value is None else self.type.parse(value)
            return tuple(map(self.type.parse, _items(value)))
        except (TypeError, ValueError, OverflowError):
            message = f"{label or self.flag} cannot be {given!r:.80}"
            raise InputError(message, fix=self.type.fix) from None


def _items(value: Any) -> Iterable[Any]:
    """Of an option that repeats: it may be given none, one, several, or a mapping of pairs."""
    if value is None:
        return ()
    if isinstance(value, Mapping):
        return value.items()
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def option(
    default: Any, kind: ValueType, help: str, scope: Scope = Scope.MANIFEST, spelling: str = ""
) -> Any:
    """Declare a field of an `Options` class."""
    return field(default=default, metadata={"declaration": (kind, help, scope, spelling)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of one command. Creating them checks and normalises each value."""

    command_name: ClassVar[str]

    def __post_init__(self) -> None:
        for declared in self.declared():
            object.__setattr__(self, declared.name, declared.parse(getattr(self, declared.name)))

    @classmethod
    def declared(cls, *scopes: Scope) -> list[Option]:
        found = (Option(f.name, f.default, *f.metadata["declaration"]) for f in fields(cls))
        return [declared for declared in found if not scopes or declared.scope in scopes]

    def values(self, *scopes: Scope) -> dict[str, Any]:
        return {declared.name: getattr(self, declared.name) for declared in self.declared(*scopes)}

    @classmethod
    def command_line(cls, **values: Any) -> str:
        """The command to paste. Inputs and outputs are always shown; other defaults are not."""
        words: list[object] = ["llmconv", cls.command_name]
        declarations = {declared.name: declared for declared in cls.declared()}
        for name, value in values.items():
            declared = declarations[name]
            if not value and value != 0:
                continue
            if value == declared.default and declared.type is not FOLDER:
                continue
            for item in value if isinstance(value, tuple | list) else [value]:
                words += [declared.flag] if declared.flag.startswith("-") else []
                words += [item] if declared.type.metavar else []
        return command(*words)


def repeated(kind: ValueType) -> ValueType:
    return ValueType(kind.metavar, kind.parse, kind.fix, repeats=True)


def one_of(*choices: object, aliases: Mapping[str, str] | None = None) -> ValueType:
    by_text = {str(choice): choice for choice in choices} | dict(aliases or {})

    def parse(value: object) -> object:
        if str(value) not in by_text:
            raise ValueError
        return by_text[str(value)]

    metavar = "|".join(map(str, choices))
    return ValueType(metavar, parse, f"use one of {listing(choices)}")


def number(metavar: str, allowed: Callable[[float], bool], fix: str) -> ValueType:
    def parse(value: Any) -> float:
        if isinstance(value, bool) or not allowed(float(value)):
            raise ValueError
        return float(value)

    return ValueType(metavar, parse, fix)


def _count(value: Any) -> int:
    if isinstance(value, bool) or not (0 < float(value) < 2**31 and float(value).is_integer()):
        raise ValueError
    return int(float(value))


def _switch(value: object) -> bool:
    yes, no = ("true", "yes", "on", "1", "t", "y"), ("false", "no", "off", "0", "f", "n")
    if (text := str(value).lower()) not in yes + no:
        raise ValueError
    return text in yes


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise TypeError
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in text:
        raise ValueError
    return text


def _path(value: object) -> Path:
    path = Path(os.path.expanduser(_text(value)))
    name = os.fsencode(path)
    if len(name) > _LONGEST_PATH or max(map(len, name.split(b"/"))) > _LONGEST_NAME:
        raise ValueError
    return path


def _location(value: object) -> str | Path:
    """Text stays text, because only text may be a Hub id."""
    return _path(value) if isinstance(value, os.PathLike) else os.path.expanduser(_text(value))


def _gibibytes(value: Any) -> float:
    """A GPU that is sold as "80 GB" has 80 GiB, so both spellings mean the same."""
    match = re.fullmatch(r"\s*(.*?)\s*(g|gb|gib|mb|mib)?\s*", _text(value).lower())
    size = float(match[1]) / (1024 if match[2] in ("mb", "mib") else 1) if match else 0
    if not 0 < size < math.inf:
        raise ValueError
    return size


def _assignment(value: Any) -> tuple[str, object]:
    """`KEY=VALUE` from a flag, or a pair from a mapping."""
    if isinstance(value, str):
        value = value.split("=", 1)
    key, setting = value
    if not key or not isinstance(key, str):
        raise ValueError
    return key, setting


SWITCH = ValueType(None, _switch, "use true or false")
COUNT = ValueType("N", _count, "give a whole number above zero")
SECONDS = number("SECONDS", lambda value: value > 0, "give a number above zero")
BOUND = number("X", lambda value: 0 <= value <= 1e30, "give 0 or more")
FRACTION = number("X", lambda value: 0 <= value <= 1, "give a fraction from 0 to 1")
GIBIBYTES = ValueType("GB", _gibibytes, "give a size above zero, such as 80, 80GB or 24GiB")
TEXT = ValueType("TEXT", _text, "give it as text")
URL = ValueType("URL", _text, "give it as text, such as http://localhost:8000")
FILE = ValueType("FILE", _path, "give the path of a file, with no name over 255 bytes")
FOLDER = ValueType("DIR", _path, "give the path of a folder, with no name over 255 bytes")
FOLDER_OR_ID = ValueType("DIR|ID", _location, "give the path of a folder, or a Hub id")
ASSIGNMENT = ValueType("KEY=VALUE", _assignment, "it has no value; write convert.tp_size=2")
