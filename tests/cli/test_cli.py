import inspect
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import LLMCONV, run

import llmconv
from llmconv.cli import console

COMMANDS = ["merge", "convert", "build", "golden", "validate", "inspect", "doctor", "run"]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_and_a_function(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    shown = cli(name, "--help").out
    assert f"Example:\n    llmconv {name}" in shown
    assert "--json" in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert inspect.isfunction(getattr(llmconv, name))  # and not the subpackage of that name


def test_the_version(cli):
    assert cli("--version").out == f"llmconv {llmconv.__version__}\n"


def test_shell_completion():
    asked = {
        "_LLMCONV_COMPLETE": "complete_bash",
        "COMP_WORDS": "llmconv convert --tp",
        "COMP_CWORD": "2",
    }
    assert run(*LLMCONV, env=os.environ | asked).stdout.split() == ["--tp-size"]


@pytest.mark.parametrize(
    "words", [["convert", "--model-dir", "./nowhere"], ["convert", "--nonsense"], ["convert"]]
)
def test_an_error_is_one_json_object_too(cli, words):
    ran = cli(*words, "--json", code=2)
    assert ran.json["exit_code"] == 2
    assert ran.json["error"]["message"] in ran.err


def test_a_bug_exits_4_and_debug_shows_where(base, capsys, cli, monkeypatch):
    monkeypatch.setattr("llmconv.commands.convert.announce", lambda plan: 1 / 0)
    assert "ZeroDivisionError" in cli("convert", "--model-dir", base, code=4).err
    ran = run(*LLMCONV, "convert", "--model-dir", "./nowhere", "--debug")
    assert (ran.returncode, "Traceback" in ran.stderr) == (2, True)


def test_odd_names_print_as_they_are_and_commands_can_be_pasted(cli, base):
    model = base.rename('[red]it\'s "a" $model[/red]'.replace("/", ""))
    printed = cli("convert", "--model-dir", model, "--output-dir", "[bold] out").out
    assert "wrote [bold] out" in printed
    cli(*shlex.split(printed.rpartition("next: llmconv")[2]))
    assert "\x1b" not in cli("inspect", "./\x1b[2J", code=2).err


@pytest.mark.parametrize(("settings", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_it_declines(base, settings, coloured):
    reader, terminal = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {
        "TERM": "xterm",
        "COLUMNS": "80",
    }
    subprocess.run(
        [*LLMCONV, "inspect", "base"], stdout=terminal, env=environment | settings, check=True
    )
    shown = os.read(reader, 1 << 16).decode()
    os.close(reader)
    os.close(terminal)
    assert ("\x1b[" in shown) is coloured
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_prose_on_a_terminal_is_wrapped(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    prose, path, command = "a word " * 20 + "ends", "/[red]:smile:" * 9, "llmconv run" + " x" * 40
    console.write(f"{prose}\n  found  in {path}\n  fix    {command}")
    console.field("label", prose)
    console.table([("a", "b"), (path, "one two")])
    shown = capsys.readouterr().out
    assert shown.count(prose) == (0 if is_terminal else 2)
    assert shown.count(path) == 2
    assert f"  fix    {command}\n" in shown
    assert shown.endswith(f"  {'a':{len(path)}}  b\n  {path}  one two\n")


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["--help"], {"torch", "numpy", "huggingface_hub", "rich", "pydantic"}),
        (["inspect", "base"], {"torch", "numpy", "huggingface_hub"}),
        (["convert", "--model-dir", "base", "--dry-run"], {"torch", "numpy", "huggingface_hub"}),
        (["merge", "--model-dir", "base", "--adapter-dir", "lora"], {"torch", "transformers"}),
        (
            ["convert", "--model-dir", "base", "--adapter-dir", "lora", "--tp-size", "2"],
            {"torch", "transformers"},
        ),
    ],
)
def test_light_commands_import_nothing_heavy(base, adapter, words, unwanted):
    ran = run(sys.executable, "-X", "importtime", "-m", "llmconv", *words)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert ran.returncode == 0
    assert "typer" in imported
    assert not imported & unwanted


def test_the_library_raises_and_logs_instead_of_printing(base, capsys, caplog):
    with pytest.raises(llmconv.InputError, match="--tp-size among") as raised:
        llmconv.convert(model_dir=base, tp_size=3)
    assert raised.value.exit_code == 2
    assert llmconv.convert(model_dir=base, revision="v1").output_dir == Path("trt_ckpt")
    assert "revision v1 is ignored" in caplog.text
    assert capsys.readouterr().out == ""
