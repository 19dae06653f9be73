"""A validation's result as JSON, JUnit XML, Markdown or one HTML page."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from llmconv.errors import InputError
from llmconv.results import ValidationResult, as_json
from llmconv.store.output import check_file_destination, write_whole_file
from llmconv.text import listing
from llmconv.validate.reports import html, junit, markdown

_RENDERERS: dict[str, Callable[[ValidationResult], str]] = {
    ".json": lambda result: json.dumps(as_json(result), indent=2) + "\n",
    ".xml": junit.render,
    ".md": markdown.render,
    ".html": html.render,
}

_NEVER_REPLACED = re.compile(r"(\w*config|llmconv|tokenizer|vocab|.*\.index)\.json|README\.md")


def check_reports(paths: Sequence[Path], inputs: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in _RENDERERS:
            raise InputError(
                f"the extension of the report {path} names no format",
                fix=f"use {listing(_RENDERERS)}",
            )
        check_file_destination(path, inputs)
        if path.exists() and _NEVER_REPLACED.fullmatch(path.name):
            raise InputError(f"the report would replace {path}", fix="choose another name")


def write_reports(paths: Sequence[Path], result: ValidationResult) -> None:
    for path in paths:
        write_whole_file(path, _RENDERERS[path.suffix.lower()](result).encode())
