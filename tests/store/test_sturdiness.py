"""Odd file systems, limits, interruptions and absurd values."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch
from support.models import contents, edit_json, edited_tensors, lora, make_adapter, make_model
from support.processes import LLMCONV, run

import llmconv
from llmconv.files import hub
from llmconv.inputs.reference import LiveReference


def test_a_file_system_without_fallocate(base, monkeypatch):
    usual = llmconv.convert(model_dir=base, output_dir="usual").output_dir

    def emulated_by_glibc(descriptor, offset, size):
        raise OSError(errno.EBADF, "Bad file descriptor")

    monkeypatch.setattr(os, "posix_fallocate", emulated_by_glibc)
    assert contents(llmconv.convert(model_dir=base).output_dir) == contents(usual)


def test_a_read_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(hub, "DEADLINE_SECONDS", 0.01)
    stalled = threading.Event()
    with pytest.raises(llmconv.RunError, match="no answer"):
        hub.ask_hub(lambda: hub.within_deadline(stalled.wait), "org/model")
    stalled.set()


def converts_again():
    Path("r.yaml").write_text("model_dir: base\noutput_dir: out\n")
    return not llmconv.run("r.yaml", until="convert").stages[0].reused


def test_a_recipe_notices_shards_in_a_subfolder(base):
    (base / "parts").mkdir()
    with edited_tensors(base / "model.safetensors") as tensors:
        homes = dict.fromkeys(tensors, "parts/1.safetensors")
    shard = (base / "model.safetensors").rename(base / "parts/1.safetensors")
    (base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert (converts_again(), converts_again()) == (True, False)
    with edited_tensors(shard) as tensors:
        tensors["model.norm.weight"] += 1
    assert converts_again()


def test_a_recipe_notices_a_change_that_kept_size_and_time():
    weights = make_model(Path("base"), vocab_size=20_000) / "model.safetensors"
    assert (converts_again(), converts_again()) == (True, False)
    before = weights.stat()
    with weights.open("r+b") as file:  # between two of the digest's samples
        file.seek(before.st_size // 128 * 3)
        file.write(b"\0" * 64)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert converts_again()


def test_a_recipe_clears_what_a_killed_run_left(base):
    converts_again()
    for purpose in ("old", "partial"):
        shutil.copytree("out/trt_ckpt", f"out/.trt_ckpt.llmconv-{purpose}")
    assert not converts_again()
    assert sorted(os.listdir("out")) == ["llmconv-convert.json", "trt_ckpt"]


@pytest.mark.parametrize("module", ["llmconv.options", "typer"])
def test_ctrl_c_during_start_up(module):
    program = f"""
import runpy, signal, sys
sys.addaudithook(lambda e, a: e == "import" and a[0] == {module!r} and signal.raise_signal(2))
signal.signal(2, signal.default_int_handler)
runpy.run_module("llmconv", run_name="__main__")
"""
    ran = run(sys.executable, "-c", program, "doctor")
    assert (ran.returncode, ran.stderr) == (130, "interrupted\n")


@pytest.mark.parametrize(("hard", "code"), [(256, 0), (16, 3)])
def test_a_low_limit_on_open_files(base, hard, code):
    words = ["convert", "--model-dir", base, "--tp-size", 4, "--pp-size", 2]
    ran = run(
        *LLMCONV, *words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (16, hard))
    )
    assert ran.returncode == code, ran.stderr
    assert ("ulimit -n" in ran.stderr) is bool(code)
    assert not list(Path().glob(".trt_ckpt*"))


@pytest.mark.parametrize("level", ["[{0}]", "{{<<: [{0}]}}"])
def test_nested_yaml_aliases_are_not_expanded(refused, level):
    lines = ["a0: &a0 {x: 1}"]
    lines += [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 30)]
    Path("r.yaml").write_text("\n".join([*lines, "model_dir: *a29", "convert: *a29"]))
    assert "unknown key a0" in refused("run", "r.yaml")


@pytest.mark.parametrize("value", ["two", [2], {}, True, 0, 10**400])
def test_a_bad_rotary_scaling_in_a_checkpoint(refused, base, value):
    llmconv.convert(model_dir=base)
    edit_json(Path("trt_ckpt/config.json"), rotary_scaling={"type": "yarn", "factor": value})
    assert "rotary_scaling" in refused(
        "validate", "--model-dir", base, "--checkpoint-dir", "trt_ckpt"
    )


def test_huge_numbers_and_long_names(refused, base, adapter):
    long = "x" * 300
    for words in (
        ["--output-dir", long],
        ["--output-dir", "y" * 250],
        ["--adapter-dir", f"./{long}"],
    ):
        refused("convert", "--model-dir", base, *words)
    refused("golden", "--model-dir", base, "--output", long)
    refused("run", long)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=f"/{long}")
    refused("merge", "--adapter-dir", adapter)
    edit_json(adapter / "adapter_config.json", r=10**400)
    assert "too large" in refused("merge", "--model-dir", base, "--adapter-dir", adapter)
    edit_json(base / "config.json", num_attention_heads=2**62)
    assert "head counts" in llmconv.inspect(base).facts["cannot_convert"]
    edit_json(base / "config.json", max_position_embeddings=10**400)
    assert "too large" in refused("convert", "--model-dir", base)
    edit_json(base / "config.json", num_hidden_layers=1e18)
    assert "limit of 4096" in refused("convert", "--model-dir", base)


def test_a_high_rank_adapter_is_not_held_in_memory(monkeypatch):
    monkeypatch.setattr("llmconv.files.documents.MAX_TEXT_BYTES", 10_000)  # reserved, never used
    base = make_model(Path("base"), num_hidden_layers=6, hidden_size=256, dtype=torch.float32)
    make_adapter(Path("lora"), base, lora(r=4096, target_modules=["q_proj"]), strength=0.001)
    llmconv.merge(adapter_dir="lora", dry_run=True)  # so that no import is counted
    tracemalloc.start()
    llmconv.merge(adapter_dir="lora", threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    factor = 4096 * 256 * 4
    assert peak < 3 * factor + (1 << 24)  # tuned_for_blocks reserves that much, and never uses it


def test_two_golden_runs_on_one_file(base, cli, monkeypatch):
    record, second = LiveReference.golden, []

    def while_another_starts(*arguments):
        monkeypatch.setattr(LiveReference, "golden", record)
        second.append(cli("golden", "--model-dir", base, "--output", "g", "--force", code=2).err)
        return record(*arguments)

    monkeypatch.setattr(LiveReference, "golden", while_another_starts)
    llmconv.golden(model_dir=base, output="g")
    assert "another llmconv is writing g" in second[0]
    assert sorted(os.listdir()) == ["base", "g"]
    described = cli("inspect", "g", "--json").json
    assert (described["kind"], described["facts"]["covers_every_weight"]) == ("golden", True)


@pytest.mark.parametrize(("redirection", "code"), [("", 0), (">&- 2>&-", 0), (">/dev/full", 4)])
def test_a_stdout_that_nobody_reads(base, redirection, code):
    reader, writer = os.pipe()
    os.close(reader)
    words = ["sh", "-c", f'"$@" {redirection}', "sh", *LLMCONV, "convert", "--model-dir", base]
    ran = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert ran.returncode == code, ran.stderr
    assert "Traceback" not in ran.stderr
    assert Path("trt_ckpt/llmconv.json").exists()
