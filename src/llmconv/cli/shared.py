"""The options that commands share, and the frame in which every command runs."""

import json
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from llmconv.cli import console
from llmconv.errors import LlmconvError, RunError
from llmconv.events import listening
from llmconv.results import as_json

R = TypeVar("R")


def option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


_MODEL = option("--model-dir", "MODEL", "A Hugging Face model: a folder or a Hub id.")
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
_ADAPTERS = option(
    "--adapter-dir",
    "ADAPTER",
    "A PEFT adapter: a folder or a Hub id. Repeat it to apply several in order.",
)
Adapters = Annotated[list[str], _ADAPTERS]
OptionalAdapters = Annotated[list[str] | None, _ADAPTERS]
Revision = Annotated[
    str | None, option("--revision", "REV", "The model's Hub branch, tag or commit.")
]
AdapterRevision = Annotated[
    str | None, option("--adapter-revision", "REV", "The adapter's Hub branch, tag or commit.")
]
Output = Annotated[str, option("--output-dir", "DIR", "The folder to write.")]
Threads = Annotated[int | None, option("--threads", "N", "By default 4, or 2 on one core.")]
Prompts = Annotated[
    str | None,
    option(
        "--prompts", "FILE", "Lines of text, or JSON Lines of text, chat messages or token ids."
    ),
]
Device = Annotated[str, option("--device", "cpu|cuda", "Where transformers runs.")]
Force = Annotated[bool, option("--force", None, "Replace an output that llmconv wrote.")]
Json = Annotated[bool, option("--json", None, "Print one JSON object on stdout.")]
Debug = Annotated[bool, option("--debug", None, "Show the traceback of an error.")]


def execute(
    work: Callable[[], R],
    render: Callable[[R], None],
    as_object: bool,
    debug: bool,
    speaks: Callable[[], bool] = lambda: True,
) -> R:
    """`speaks` is false in the processes of an MPI job that leave the talking to the first."""
    listener = console.Console()
    try:
        with listening(listener):
            result = work()
    except Exception as raised:
        error = raised if isinstance(raised, LlmconvError) else _unexpected(raised)
        if debug:
            traceback.print_exc()
        if speaks():
            show_error(error, as_object)
        raise typer.Exit(error.exit_code) from raised
    if speaks() and as_object:
        print(json.dumps(as_json(result) | {"warnings": listener.warnings}, indent=2))
    elif speaks():
        render(result)
    return result


def show_error(error: LlmconvError, as_object: bool) -> None:
    console.write(str(error), sys.stderr, "error", "red")
    if as_object:
        details = {
            "message": error.message,
            "found": error.found,
            "cause": error.cause,
            "fix": error.fix,
        }
        print(json.dumps({"error": details, "exit_code": error.exit_code}, indent=2))


def _unexpected(error: Exception) -> RunError:
    outside = isinstance(error, OSError | MemoryError | ImportError)
    return RunError(
        "llmconv could not finish" if outside else "llmconv failed; this is a bug in it",
        found=f"{type(error).__name__}: {error}"[:500],
        fix="check this machine with `llmconv doctor`; --debug shows where it happened"
        if outside
        else "run it again with --debug, and report the traceback",
    )
