"""Read text and JSON files, with errors that name the file and the fix."""

import errno
import io
import json
import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from llmconv.errors import InputError, LlmconvError, too_many_files

Json = dict[str, Any]

MAX_JSON_DEPTH = 32
MAX_LAYERS = 4096  # a larger count in a config is a typo, and would take hours to plan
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
        """Refuse a number beyond 64 bits. JSON allows it, but floats and arrays cannot hold it."""
        if isinstance(value, int | float) and abs(value) >= 2**63:
            raise ValueError("the number is too large")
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
    """Return the error to raise for a file that could not be opened or read."""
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


def read_document(path: Path) -> bytes:
    """Return the bytes of a text file. `json` and PyYAML decode UTF-8 and UTF-16 themselves."""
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
    return data


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, without a BOM and with Unix line endings."""
    return _decoded(read_document(path), "utf-8-sig", path)


def document_text(path: Path) -> str:
    """Return the text of a JSON or YAML file, which may be UTF-16, to copy or search it."""
    data = read_document(path)
    return _decoded(data, json.detect_encoding(data), path)


def _decoded(data: bytes, encoding: str, where: object) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        raise not_utf8(where, error) from error


def not_utf8(where: object, error: UnicodeDecodeError) -> InputError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return InputError(
        f"{where} is not UTF-8 text",
        found=f"byte {error.object[error.start]:#04x} on line {line}",
        cause="the file is binary or in another encoding, such as Windows PowerShell's UTF-16",
        fix="save it as UTF-8: in an editor's Save As, or with PowerShell's `-Encoding utf8`",
    )


def parse_json(text: str | bytes, where: object) -> Any:
    """Parse JSON that is nested at most MAX_JSON_DEPTH deep. Errors name `where`."""
    too_deep = InputError(
        f"{where} nests JSON deeper than the limit of {MAX_JSON_DEPTH} levels",
        fix="check that it is the file you meant",
    )
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise not_utf8(where, error) from error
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
    """Return the JSON object in a file."""
    value = parse_json(read_document(path), path)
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
    """Validate parsed JSON as a `kind`. The error names `where` and the first bad key."""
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
