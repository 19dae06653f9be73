"""The table of commands. Each row links options, a function in api.py, help and a renderer."""

import inspect
import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from llmconv import api, options
from llmconv.cli import console, render
from llmconv.cli.nvidia_flags import in_our_spelling
from llmconv.errors import InputError, RunError, as_llmconv_error
from llmconv.events import listening
from llmconv.option_types import REQUIRED, Option, Options
from llmconv.results import RunResult, ValidationResult, as_json


class _ConvertParser(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, in_our_spelling(args))


class _ReportingParser(TyperCommand):
    """Overwrites the reports on a usage error, so that an earlier "verified" does not remain."""

    def reports_in(self, args: list[str]) -> Iterable[Path]:
        raise NotImplementedError

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except Exception as error:
            if hasattr(error, "format_message"):  # wrong usage, and not --help
                from llmconv.validate.reports import replace_with_error

                usage = InputError(error.format_message(), fix=f"llmconv {self.name} --help")
                replace_with_error(self.reports_in(args), usage)
            raise


class _ValidateParser(_ReportingParser):
    def reports_in(self, args: list[str]) -> Iterable[Path]:
        from llmconv.validate.reports import report_paths

        return report_paths(_values_of("--report", args))


class _RunParser(_ReportingParser):
    def reports_in(self, args: list[str]) -> Iterable[Path]:
        from llmconv.recipe.runner import reports_of_refused

        if {"--dry-run", "--dry_run"}.isdisjoint(args):
            for word in filter(os.path.isfile, args):
                yield from reports_of_refused(word, _values_of("--set", args))


def _values_of(flag: str, args: list[str]) -> list[str]:
    joined = [word.removeprefix(f"{flag}=") for word in args if word.startswith(f"{flag}=")]
    return joined + [value for word, value in pairwise(args) if word == flag]


class _BuildParser(TyperCommand):
    """Passes on any flag after --. Before it, a flag unknown to trtllm-build counts as a typo."""

    allow_extra_args = ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = _one_flag_for_each_lora_dir(args)
        split = args.index("--") if "--" in args else len(args)
        ours = [word for parameter in self.params for word in parameter.opts]
        if super().parse_args(ctx, args[:split]) and not ctx.resilient_parsing:
            from llmconv.build.flags import refuse_unrecognised

            refuse_unrecognised(ctx.args, ours)
        ctx.args += args[split + 1 :]
        return list(ctx.args)


def _one_flag_for_each_lora_dir(arguments: list[str]) -> list[str]:
    """Rewrite `--lora-dir a b`, as from a shell's `trt_lora/*`, as `--lora-dir a --lora-dir b`."""
    words: list[str] = []
    for word in arguments:
        follows_one = len(words) > 1 and words[-2].replace("_", "-") == "--lora-dir"
        is_another = follows_one and not word.startswith("-") and "--" not in words
        words += ["--lora-dir", word] if is_another else [word]
    return words


@dataclass(frozen=True)
class Command:
    options: type[Options]
    render: Callable[..., None]
    help: str
    example: str
    parser: type[TyperCommand] = TyperCommand
    ignored: tuple[tuple[str, object], ...] = ()  # hidden flags with no effect, and their defaults
    has_verbose: bool = False


COMMANDS = (
    Command(
        options.MergeOptions,
        render.merge,
        "Merge a PEFT adapter into its float base model.",
        "--model-dir tiiuae/falcon-7b-instruct --adapter-dir lora",
    ),
    Command(
        options.ConvertOptions,
        render.convert,
        "Convert a Hugging Face model to a TensorRT-LLM checkpoint.",
        "--model-dir merged-bf16 --tp-size 2",
        _ConvertParser,
        # These only tune how NVIDIA's script loads a model, so a pasted command may keep them.
        ignored=(("workers", 1), ("load_by_shard", False), ("load_model_on_cpu", False)),
    ),
    Command(
        options.CompareOptions,
        render.compare,
        "Measure what each quantization scheme would cost a model.\n\n"
        "The schemes are simulated on the CPU, and no checkpoint is written.",
        "--adapter-dir lora --calibration samples.jsonl",
    ),
    Command(
        options.ExportLoraOptions,
        render.export_lora,
        "Export LoRA adapters for one engine to apply at run time.",
        "--checkpoint-dir trt_ckpt --adapter-dir alice --adapter-dir bob",
    ),
    Command(
        options.BuildOptions,
        render.build,
        "Build a TensorRT-LLM engine from a checkpoint, on a GPU.\n\n"
        "Flags after -- go to trtllm-build. --dry-run prints its command, and needs no GPU.",
        "--max-batch-size 16 --max-seq-len 2048 -- --workers 2",
        _BuildParser,
    ),
    Command(
        options.ExportTritonOptions,
        render.export_triton,
        "Write a Triton model repository that serves an engine.",
        "--engine-dir trt_engine --engine-path /models/trt_engine",
    ),
    Command(
        options.GoldenOptions,
        render.golden,
        "Record the reference's outputs, to validate without the model.",
        "--model-dir base --adapter-dir lora --output g.safetensors",
    ),
    Command(
        options.ValidateOptions,
        render.validate,
        "Prove that a merge, checkpoint, engine or server is still the model.\n\n"
        "The reference is transformers, with the adapter unmerged. Exits 0 if verified, and 1 on "
        "a mismatch or an inconclusive result.",
        "--adapter-dir lora --checkpoint-dir trt_ckpt",
        _ValidateParser,
        has_verbose=True,
    ),
    Command(
        options.InspectOptions,
        render.inspect,
        "Describe a model, adapter, checkpoint, engine or golden file.",
        "tiiuae/falcon-40b --gpu-memory 80",
    ),
    Command(
        options.DoctorOptions,
        render.doctor,
        "Say which stages this machine can run, and what the others need.",
        "",
    ),
    Command(
        options.RunOptions,
        render.run,
        "Run every stage from a recipe, skipping those that are up to date.",
        "recipe.yaml --set convert.tp_size=2 --until validate",
        _RunParser,
        has_verbose=True,
    ),
)


def register(app: typer.Typer, command: Command) -> None:
    """Add a command to the app. Typer reads flags from a signature, so one is built here."""
    name, declared = command.options.command_name, command.options.declared()

    def callback(context: typer.Context, json: bool, debug: bool, **given: Any) -> None:
        values = {o.name: context.args if o.flag == "--" else given[o.name] for o in declared}
        show = partial(command.render, verbose=True) if given.get("verbose") else command.render
        _execute(lambda: getattr(api, name.replace("-", "_"))(**values), show, json, debug)

    parameters = [
        _parameter("context", typer.Context, REQUIRED),
        *(_flag(option) for option in declared if option.flag != "--"),
        *[_switch("verbose", False, help="Print every check's value.")] * command.has_verbose,
        _switch("json", False, help="Print one JSON object on stdout."),
        _switch("debug", False, help="Show the traceback of an error."),
        *(_switch(flag, default, hidden=True) for flag, default in command.ignored),
    ]
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    text = f"{command.help}\n\n\b\nExample:\n  llmconv {name} {command.example}"
    app.command(name, cls=command.parser, help=text)(callback)


def _flag(option: Option) -> inspect.Parameter:
    """Return a typer parameter. Values stay text: the option's type checks them, as in the API."""
    kind = option.type
    if not option.flag.startswith("-"):
        info = typer.Argument(metavar=option.flag, help=option.help)
    else:
        info = typer.Option(option.flag, metavar=kind.metavar, help=option.help)
    as_text = (list[str] | None) if kind.repeats else (str | None)
    value = bool if kind.metavar is None else as_text
    return _parameter(option.name, Annotated[value, info], option.default)


def _switch(name: str, default: object, **settings: Any) -> inspect.Parameter:
    info = typer.Option(f"--{name.replace('_', '-')}", **settings)
    return _parameter(name, Annotated[type(default), info], default)


def _parameter(name: str, annotation: object, default: object) -> inspect.Parameter:
    default = inspect.Parameter.empty if default is REQUIRED else default
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _execute(
    work: Callable[[], Any], show: Callable[[Any], None], as_object: bool, debug: bool
) -> None:
    """Run a command, print its result or its error, and exit with the matching code."""
    listener = console.Console()
    try:
        with listening(listener):
            result = work()
    except Exception as raised:
        error = as_llmconv_error(raised)
        if debug:
            traceback.print_exc()
        if _is_first_mpi_process():
            render.error(error, as_object)
        raise typer.Exit(error.exit_code) from raised
    if _is_first_mpi_process():
        try:
            if as_object:
                print(json.dumps(as_json(result) | {"warnings": listener.warnings}, indent=2))
            else:
                show(result)
        except OSError as error:  # such as a full disk. Exit 1 would read as a mismatch
            sys.stdout = io.StringIO()
            failed = RunError(
                "the result could not be printed", found=str(error), fix="check where stdout goes"
            )
            render.error(failed, as_object=False)
            raise typer.Exit(failed.exit_code) from error
    if isinstance(result, ValidationResult) and not result.verified:
        raise typer.Exit(1)
    if isinstance(result, RunResult) and result.failed:
        raise typer.Exit(1)


def _is_first_mpi_process() -> bool:
    """Return whether this process prints: the only process, or rank 0 of an MPI job."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is None or bool(mpi.COMM_WORLD.rank == 0)
