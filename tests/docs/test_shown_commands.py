"""Each command line in the manual parses, and each flag that it names exists."""

import re
import shlex
from dataclasses import replace

import pytest
import typer
from doubles.build_options import OPTIONS
from support.manual import INLINE, blocks, matches
from support.processes import TESTS

from llmconv import InputError, api
from llmconv.build.flags import parse_flags, refuse_unrecognised
from llmconv.cli.commands import COMMANDS
from llmconv.cli.main import app, invoke
from llmconv.cli.nvidia_flags import in_our_spelling

pytestmark = pytest.mark.any_libraries

PROGRAM = typer.main.get_command(app)
DECLARED = {command.options.command_name: command.options for command in COMMANDS}
BUILD_FLAGS = {f"--{name}" for names in OPTIONS.values() for name in names.split()}
SERVE_FLAGS = re.findall(r'"(--\w+)"', (TESTS / "doubles/trtllm_serve.py").read_text())
OTHER_PROGRAMS_FLAGS = {*SERVE_FLAGS, "--gpus"}  # the last is Docker's


def command_lines():
    """Return the llmconv command of each line that has one, after any prompt or launcher."""
    shown = blocks("sh", "bash", "console", "text", "yaml")
    joined = [replace(code, text=code.text.replace("\\\n", " ")) for code in shown]
    start = r"(?m)^\s*(?:\$ |next: |(?:- )?run: )?(?:\w+=\S+ |mpirun .*? )*"
    lines = matches(start + r"(llmconv [\w-]+(?: .*)?)$", joined)
    return {" ".join(re.split(r" [#|>&]", line[1])[0].split()): page for page, line in lines}


class Parsed(BaseException):
    """Stops a command once its options are checked. It is no Exception, which llmconv reports."""


LINES = command_lines()


@pytest.mark.parametrize("line", [line for line in LINES if not re.search(r"\.\.\.|--help", line)])
def test_a_command_line_parses(line, monkeypatch, capsys):
    name = line.split()[1]

    def check_and_stop(**values):
        raise Parsed(DECLARED[name](**values))

    monkeypatch.setattr(api, name.replace("-", "_"), check_and_stop)
    with pytest.raises(Parsed) as parsed:
        pytest.fail(f"{LINES[line]}: exit {invoke(shlex.split(line)[1:])}: {capsys.readouterr()}")
    passed_on = getattr(parsed.value.args[0], "extra_args", ())
    assert all(exists(flag, "build") for flag in parse_flags(passed_on))


def exists(flag, command):
    """Whether the command takes the flag, or knows it as NVIDIA's and says what to use instead."""
    parser = PROGRAM.commands.get(command, PROGRAM)
    if flag.replace("_", "-") in {"--help", *(word for p in parser.params for word in p.opts)}:
        return True
    try:
        if command == "build":
            refuse_unrecognised([flag], [])
        return command == "build" or (command == "convert" and in_our_spelling([flag]) != [flag])
    except InputError:
        return command == "convert"


def flags_in(text):
    return re.findall(r"(?<![\w-])--[a-z][\w-]*[a-z0-9](?![\w*-])", text)


def test_a_flag_beside_a_commands_name_is_that_commands():
    names = "|".join(DECLARED)
    texts = [(page, found[0]) for page, found in matches(rf"^(llmconv |({names}) --).*", INLINE)]
    unknown = []
    for page, text in texts + [(page, line) for line, page in LINES.items()]:
        name = text.removeprefix("llmconv ").split()[0]
        commands = list(DECLARED) if name.isupper() else [name]  # a placeholder stands for any
        if name not in DECLARED and not name.isupper() and not name.startswith("--"):
            unknown.append((page, name))
        unknown += [(page, f) for f in flags_in(text) if not any(exists(f, c) for c in commands)]
    assert not unknown


def test_a_flag_by_itself_is_some_commands():
    unknown = [
        (page, flag)
        for page, found in matches(r"^--.*", INLINE)
        for flag in flags_in(found[0])
        if flag not in BUILD_FLAGS | OTHER_PROGRAMS_FLAGS
        and not any(exists(flag, command) for command in (*DECLARED, "llmconv"))
    ]
    assert not unknown


def test_a_choice_that_is_shown_with_its_flag_is_offered():
    choices = {}
    for option in (option for options in DECLARED.values() for option in options.declared()):
        if re.fullmatch(r"[a-z0-9|-]+", option.type.metavar or ""):
            choices.setdefault(option.flag, set()).update(option.type.metavar.split("|"))
    shown = matches(rf"({'|'.join(choices)}) ([a-z0-9][\w|-]*)", INLINE)
    assert not [(page, m[0]) for page, m in shown if not set(m[2].split("|")) <= choices[m[1]]]


def test_an_invented_flag_is_noticed():
    assert flags_in("merge --dtype x --no_such -- --calib-*") == ["--dtype", "--no_such"]
    assert [command for command in DECLARED if exists("--no_such", command)] == []
    assert [command for command in DECLARED if exists("--qformat", command)] == ["convert"]
