"""The `llmconv` program."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from llmconv.cli import render
from llmconv.cli.commands import COMMANDS, register
from llmconv.cli.streams import outlive_readers
from llmconv.errors import InputError
from llmconv.version import __version__

_INTERRUPTED = 130

app = typer.Typer(
    name="llmconv",
    rich_markup_mode=None,  # plain help starts faster, and keeps [brackets]
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        # NVIDIA's scripts spell their flags with underscores.
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
for _command in COMMANDS:
    register(app, _command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"llmconv {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Take a fine-tuned LLM to a TensorRT-LLM engine, and prove that it is still the same model.

    \b
    Example:
      llmconv merge --adapter-dir lora
      llmconv convert --model-dir merged-bf16
      llmconv validate --model-dir merged-bf16 --checkpoint-dir trt_ckpt
      llmconv build
    """


def invoke(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    try:
        return int(app(list(arguments) or ["--help"], "llmconv", standalone_mode=False) or 0)
    except (typer.Abort, KeyboardInterrupt):
        return _INTERRUPTED
    except InputError as error:
        usage = error
    except Exception as error:
        # Usage errors are click's, or typer's own copy of them, depending on the release.
        if not hasattr(error, "format_message"):
            raise
        path = getattr(getattr(error, "ctx", None), "command_path", "llmconv")
        usage = InputError(error.format_message(), fix=f"{path} --help")
    render.error(usage, "--json" in arguments)
    return usage.exit_code


def main() -> None:
    gc.set_threshold(50_000)  # imports make little garbage, and collecting it slows every start
    outlive_readers()
    # Clean up after a scheduler's or a closed terminal's signal, as after Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # torch then asks for huge pages, which makes streaming a large reference much faster.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    code = invoke(sys.argv[1:])
    if code == _INTERRUPTED:
        print("interrupted", file=sys.stderr)
    gc.freeze()  # otherwise the last collection walks torch and transformers for seconds
    sys.exit(code)
