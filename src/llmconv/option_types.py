"""How an option is declared, and the types of value that one can take.

Each type accepts a Python value, or the text that a flag or a recipe gives.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar

from llmconv.errors import InputError
from llmconv.text import command, listing

REQUIRED = MISSING
_LONGEST_NAME, _LONGEST_PATH = 255, 4095  # in bytes, on Linux


class Scope(Enum):
    """Where an option can be set, and whether the manifest records it."""

    MANIFEST = auto()  # a flag and a recipe key; it changes the output, so the manifest has it
    RECIPE = auto()  # a flag and a recipe key
    COMMAND = auto()  # only a flag; a recipe either sets the option itself or has no use for it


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
    spelling: str  # the flag, if it does not follow from the name; otherwise ""

    @property
    def flag(self) -> str:
        return self.spelling or f"--{self.name.replace('_', '-')}"

    def parse(self, given: object, label: str = "") -> Any:
        """Return the checked value, or the default for None. Errors call the option `label`."""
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
    """Return the values of a repeating option: none, one, several, or a mapping's pairs."""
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
        """Return a command to paste. Options at their defaults are left out, except folders."""
        words: list[object] = ["llmconv", cls.command_name]
        declarations = {declared.name: declared for declared in cls.declared()}
        for name, value in values.items():
            declared = declarations[name]
            if not value and value != 0:
                continue
            if value == declared.default and declared.type is not FOLDER:
                continue
            if declared.type is NAMES:
                value = ",".join(value)
            for item in value if isinstance(value, tuple | list) else [value]:
                words += [declared.flag] if declared.flag.startswith("-") else []
                words += [item] if declared.type.metavar else []
        return command(*words)


def repeated(kind: ValueType) -> ValueType:
    return ValueType(kind.metavar, kind.parse, kind.fix, repeats=True)


def one_of(*choices: object, aliases: Mapping[str, str] | None = None) -> ValueType:
    """Return a type that accepts one of `choices`, or an alias of one."""
    by_text = {str(choice): choice for choice in choices} | dict(aliases or {})

    def parse(value: object) -> object:
        if str(value) not in by_text:
            raise ValueError
        return by_text[str(value)]

    metavar = "|".join(map(str, choices))
    return ValueType(metavar, parse, f"use one of {listing(choices)}")


def number(metavar: str, fix: str, **bounds: float) -> ValueType:
    """Return a type that accepts a float within pydantic's `gt`, `ge`, `lt` and `le` bounds."""
    return ValueType(metavar, _parser(float, **bounds), fix)


def _parser(kind: type, **bounds: Any) -> Callable[[Any], Any]:
    """Return a function that parses a value as `kind`. pydantic is imported on its first call."""

    @cache
    def adapter() -> Any:
        from pydantic import Field, TypeAdapter

        bounded: Any = Annotated[kind, Field(**bounds)]
        return TypeAdapter(bounded)

    # Parsing the value's text keeps True from passing as the number 1.
    return lambda value: adapter().validate_python(str(value))


_size = _parser(float, gt=0, allow_inf_nan=False)


def _text(value: object) -> str:
    """Return text, a number or a path as text. pydantic would refuse a name that is not UTF-8."""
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


def _names(value: Any) -> tuple[str, ...]:
    """Parse a list of names, or one text with commas between them."""
    parts = value.split(",") if isinstance(value, str) else value
    if not (names := tuple(_text(name).strip() for name in parts)) or not all(names):
        raise ValueError
    return names


def _location(value: object) -> str | Path:
    """Return a path as a Path and text as text, because only text may be a Hub id."""
    return _path(value) if isinstance(value, os.PathLike) else os.path.expanduser(_text(value))


def _gibibytes(value: Any) -> float:
    """Return a GPU's memory in GiB. GB means GiB too, since an "80 GB" GPU has 80 GiB."""
    amount, *unit = re.split(r"(g|gb|gib|mb|mib)$", _text(value).lower().strip())
    return float(_size(amount.strip())) / (1024 if {"mb", "mib"} & set(unit) else 1)


def _assignment(value: Any) -> tuple[str, object]:
    """Return the key and value of a flag's `KEY=VALUE`, or of a mapping's pair."""
    if isinstance(value, str):
        value = value.split("=", 1)
    key, setting = value
    if not key or not isinstance(key, str):
        raise ValueError
    return key, setting


SWITCH = ValueType(None, _parser(bool), "use true or false")
COUNT = ValueType("N", _parser(int, gt=0, lt=2**31), "give a whole number above zero")
SECONDS = number("SECONDS", "give a number above zero", gt=0)
BOUND = number("X", "give 0 or more", ge=0, le=1e30)
FRACTION = number("X", "give a fraction from 0 to 1", ge=0, le=1)
GIBIBYTES = ValueType("GB", _gibibytes, "give a size above zero, such as 80, 80GB or 24GiB")
TEXT = ValueType("TEXT", _text, "give it as text")
NAMES = ValueType("NAME,...", _names, "give names with commas between them")
URL = ValueType("URL", _text, "give it as text, such as http://localhost:8000")
FILE = ValueType("FILE", _path, "give the path of a file, with no name over 255 bytes")
FOLDER = ValueType("DIR", _path, "give the path of a folder, with no name over 255 bytes")
FOLDER_OR_ID = ValueType("DIR|ID", _location, "give the path of a folder, or a Hub id")
ASSIGNMENT = ValueType("KEY=VALUE", _assignment, "the key has no value; write convert.tp_size=2")
