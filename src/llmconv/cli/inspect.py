import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from llmconv import api
from llmconv.cli import console, shared
from llmconv.cli.shared import option
from llmconv.errors import InputError
from llmconv.results import InspectResult
from llmconv.text import byte_size, listing

# An "80 GB" GPU has 80 GiB.
_UNITS = {"": 1, "g": 1, "gb": 1, "gib": 1, "mb": 1 / 1024, "mib": 1 / 1024}
_LABEL_WIDTH = 26


def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder or a Hub id.")],
    gpu_memory: Annotated[
        str | None,
        option(
            "--gpu-memory",
            "GB",
            "Find the smallest layout for GPUs of this size: 80, 80GB or 24GiB.",
        ),
    ] = None,
    revision: shared.Revision = None,
    json: shared.Json = False,
    debug: shared.Debug = False,
) -> None:
    """Describe a model, adapter, checkpoint or engine from headers.

    \b
    Example:
      llmconv inspect tiiuae/falcon-40b --gpu-memory 80
    """
    shared.execute(
        lambda: api.inspect(path, revision=revision, gpu_memory=_gigabytes(gpu_memory)),
        _render,
        json,
        debug,
    )


def _gigabytes(text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise InputError(f"--gpu-memory cannot be {text!r}", fix="write it as 80, 80GB or 24GiB")
    return float(match[1]) * _UNITS[match[2]]


def _render(result: InspectResult) -> None:
    console.write(f"{result.path}: {result.kind}", colour="green")
    for label, value in _rows(result.facts, "  "):
        if label.strip().startswith("cannot"):
            console.write(value, label=label.strip(), colour="yellow")
        else:
            console.field(label.ljust(_LABEL_WIDTH), value)
    console.next_command(result.next_command)


def _rows(facts: dict[str, Any], indent: str) -> Iterator[tuple[str, str]]:
    for key, value in facts.items():
        label = indent + re.sub(
            r"\b(tp|pp|kv|gpu)\b", lambda m: m[0].upper(), key.replace("_", " ")
        )
        if isinstance(value, dict):
            yield label, str(value.get("kind", ""))
            yield from _rows({k: v for k, v in value.items() if k != "kind"}, indent + "  ")
        elif isinstance(value, bool):
            yield label, "yes" if value else "no"
        elif isinstance(value, int):
            is_size = "bytes" in key
            yield (
                label.replace(" bytes", "").replace("bytes ", ""),
                byte_size(value) if is_size else f"{value:,}",
            )
        else:
            yield label, (listing(value) if isinstance(value, list) else str(value or "")) or "none"
