"""A validation's result as JSON, JUnit XML, Markdown or one HTML page."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from llmconv.errors import InputError, LlmconvError, RunError, as_llmconv_error
from llmconv.events import warnings_so_far
from llmconv.files.documents import Json
from llmconv.options import ValidateOptions
from llmconv.results import ValidationResult, as_json
from llmconv.store.manifest import timestamp
from llmconv.store.output import check_file_destination, write_whole_file
from llmconv.text import listing
from llmconv.validate.reports import html, junit, markdown
from llmconv.version import __version__

_RENDERERS: dict[str, Callable[[ValidationResult], str]] = {
    ".json": lambda result: json.dumps(as_json(result), indent=2) + "\n",
    ".xml": junit.render,
    ".md": markdown.render,
    ".html": html.render,
}

_VERDICT = rb"(verified|mismatch|inconclusive|error)"
_REPORT_OPENING = re.compile(
    rb'\{\s*"verdict": "%b",\s*"summary"|## llmconv: %b\s|<\?xml.*name="llmconv validate|'
    rb"<!doctype html>.*<title>llmconv: %b<" % (_VERDICT, _VERDICT, _VERDICT),
    re.DOTALL,
)


def is_report(path: Path) -> bool:
    """Return whether llmconv wrote this report. No other file is ever overwritten."""
    with suppress(OSError):
        if path.suffix.lower() in _RENDERERS and path.is_file():
            with path.open("rb") as file:
                return bool(_REPORT_OPENING.match(file.read(1024)))
    return False


def check_reports(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in _RENDERERS:
            raise InputError(
                f"the extension of the report {path} names no format that llmconv writes",
                fix=f"use {listing(_RENDERERS)}",
            )
        check_file_destination(path, "a report of llmconv's", is_report)


def write_reports(paths: Sequence[Path], result: ValidationResult) -> None:
    check_reports(paths)  # a file may have arrived there in the meantime
    for path in paths:
        write_whole_file(path, _RENDERERS[path.suffix.lower()](result).encode())


def report_paths(given: object) -> tuple[Path, ...]:
    """Parse the report option alone, before the other options are known to be valid."""
    (declared,) = (option for option in ValidateOptions.declared() if option.name == "report")
    return tuple(declared.parse(given))


@contextmanager
def red_on_failure(paths: Iterable[Path]) -> Iterator[None]:
    """If the block raises, replace old reports so that they no longer say "verified"."""
    try:
        yield
    except Exception as error:
        replace_with_error(paths, as_llmconv_error(error))
        raise
    except BaseException:
        mark_unfinished(paths)
        raise


def mark_unfinished(paths: Iterable[Path]) -> None:
    """Mark old reports as unfinished. Call it before the work too, in case of a kill."""
    replace_with_error(paths, RunError("the validation did not finish", fix="run it again"))


def replace_with_error(paths: Iterable[Path], error: LlmconvError) -> None:
    """Overwrite llmconv's existing reports with this error. No file is created."""
    nothing: Json = dict.fromkeys(("subject", "ran_on", "reference", "precision"), "")
    nothing |= dict.fromkeys(("checks", "notes", "prompts", "layers", "positions"), ())
    result = ValidationResult(
        verdict="error",
        disagreements=(),
        summary=f"not verified: {error.message} (exit {error.exit_code})",
        subject_dir=Path(),
        prompt_positions=0,
        decode_positions=0,
        first_divergence=None,
        causes=tuple(filter(None, (error.found, error.cause))),
        fixes=(error.fix,),
        created=timestamp(),
        version=__version__,
        warnings=warnings_so_far(),
        **nothing,
    )
    for path in filter(is_report, paths):
        try:
            write_reports([path], result)
        except LlmconvError:
            with suppress(OSError):  # the original error is the one to report
                os.truncate(path, 0)  # this works on a full disk, and in a read-only folder
