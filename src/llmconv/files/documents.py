"""Text and JSON files, read as people really save them."""

import codecs
import errno
import json
import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from llmconv.errors import InputError, LlmconvError, too_many_files

Json = dict[str, Any]

MAX_JSON_DEPTH = 32
MAX_LAYERS = 4096  # in a config; a larger count is a typing error, and would take hours to plan
MAX_TEXT_BYTES = 256_000_000
_LFS_POINTER = b"version https://git-lfs"


class Document(BaseModel):
    """A typed view of a JSON object. Schemas are built on first use, to keep start-up short."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, protected_namespaces=(), allow_inf_nan=False
    )

    @field_validator("*")
    @classmethod
    def _fits_a_machine_word(cls, value: object) -> object:
        """JSON's numbers have no limit, but the floats and arrays that they end up in do."""
        if isinstance(value, int | float) and abs(value) >= 2**63:
            raise ValueError("it is too large")
        return value


D = TypeVar("D", bound=Document)


def refuse_lfs_pointer(start: bytes, path: object) -> None:
    if start.startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself",
            cause="the repository was cloned without Git LFS",
            fix="run `git lfs install && git lfs pull` in it, or pass its Hub id",
        )


def unreadable(path: Path, error: OSError) -> LlmconvError:
    if error.errno == errno.EMFILE:
        return too_many_files(error)
    if os.path.islink(path) and not os.path.exists(path):
        return InputError(
            f"{path} is a link to a file that is gone",
            cause="a folder from the Hub cache was copied without the files that it links to",
            fix="copy it with `cp -rL`, or download it again",
        )
    return InputError(
        f"cannot read {path}: {error.strerror}", fix="check the path and its permissions"
    )


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes; with or without a BOM; any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes for a text file",
            fix="check that it is the file you meant",
        )
    refuse_lfs_pointer(data, path)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not UTF-8 text",
            found=f"byte {data[error.start]:#04x} on line {line}",
            fix="save it as UTF-8",
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str | bytes, where: object) -> Any:
    too_deep = InputError(
        f"{where} nests JSON deeper than the limit of {MAX_JSON_DEPTH} levels",
        fix="check that it is the file you meant",
    )
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(
            f"{where} is not valid JSON", found=str(error), fix="correct it, or fetch it again"
        ) from error
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    if level:
        raise too_deep
    return value


def read_json(path: Path) -> Json:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise InputError(
            f"{path} does not hold a JSON object",
            found=f"a {type(value).__name__}",
            fix="correct it, or fetch it again",
        )
    return value


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def parse_as(kind: type[D], value: object, where: object) -> D:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"]) or "its content"
        if problem["type"] == "missing":
            raise InputError(f"{where} lacks {key}", fix="add it, or fetch it again") from error
        raise InputError(
            f"{where} has a bad value for {key}",
            found=f"{problem['input']!r:.80}: {problem['msg']}",
            fix="correct it, or fetch it again",
        ) from error
