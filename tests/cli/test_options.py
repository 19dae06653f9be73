"""Flags, recipe keys and the Python API all follow from the one declaration in options.py."""

import inspect
import shlex
from pathlib import Path

import pytest
from support.models import contents

import llmconv
from llmconv.cli.commands import COMMANDS
from llmconv.option_types import REQUIRED


@pytest.mark.parametrize("options", [command.options for command in COMMANDS])
def test_a_function_has_its_commands_options_with_their_defaults_and_help(options):
    function = getattr(llmconv, options.command_name.replace("-", "_"))
    arguments = inspect.signature(function).parameters.values()
    defaults = {a.name: REQUIRED if a.default is a.empty else a.default for a in arguments}
    declared = {option.name: option.default for option in options.declared()}
    assert defaults == declared
    assert all(f"{option.name}: {option.help}" in function.__doc__ for option in options.declared())


@pytest.mark.parametrize(
    "given",
    [
        {"tp_size": "two"},
        {"tp_size": 1.5},
        {"tp_size": True},
        {"pp_size": [2]},
        {"threads": 10**400},
        {"dtype": 16},
        {"force": "maybe"},
        {"output_dir": b"bytes"},
        {"output_dir": "a\0b"},
        {"adapter_dir": [["nested"]]},
    ],
    ids=lambda given: next(iter(given)),
)
def test_a_value_of_the_wrong_type_is_an_input_error(given):
    flag = "--" + next(iter(given)).replace("_", "-")
    with pytest.raises(llmconv.InputError, match=f"{flag} cannot be"):
        llmconv.convert(model_dir="./never-opened", **given)


def test_a_number_may_come_as_text(base):
    assert llmconv.convert(model_dir=base, tp_size="2", dry_run=True).tp_size == 2


def test_every_path_may_start_from_home(base, adapter, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("p.jsonl").write_text("[5, 6, 7]")
    Path("recipe.yaml").write_text("adapter_dir: ~/lora\noutput_dir: ~/out\n")
    llmconv.golden(model_dir="~/base", prompts="~/p.jsonl", output="~/g")
    llmconv.convert(model_dir=Path("~/base"), output_dir="~/ckpt")
    assert llmconv.validate(golden="~/g", checkpoint_dir="~/ckpt", report="~/r.md").verified
    assert str(tmp_path / "ckpt") in llmconv.build(checkpoint_dir="~/ckpt", dry_run=True).command
    llmconv.run("~/recipe.yaml", until="merge")
    assert {"g", "ckpt", "r.md", "out"} <= {path.name for path in tmp_path.iterdir()}
    assert not Path("~").exists()


def test_a_dry_run_of_merge_predicts_the_folder(cli, adapter):
    words = ["merge", "--adapter-dir", adapter, "--dtype", "fp16", "--output-dir", "out"]
    plan = cli(*words, "--dry-run", "--json").json
    assert not Path("out").exists()
    done = cli(*shlex.split(plan["next_command"])[1:], "--json").json
    assert (plan["dry_run"], done["dry_run"], done["dtype"]) == (True, False, "float16")
    assert plan["tensors_changed"] == done["tensors_changed"] == 14
    assert plan["total_bytes"] == sum(map(len, contents(Path("out")).values()))


def test_every_command_finds_the_base_in_the_adapters_config(cli, adapter):
    cli("convert", "--adapter-dir", adapter)
    cli("golden", "--adapter-dir", adapter, "--output", "g")
    for reference in (["--golden", "g"], ["--adapter-dir", adapter]):
        cli("validate", *reference, "--checkpoint-dir", "trt_ckpt")
