"""`make test-gpu`, run against the doubles. No real engine is built here."""

import multiprocessing
import os
import re
import sys
from pathlib import Path

import pytest
from support.processes import TESTS

FILE = TESTS / "end_to_end/test_gpu.py"


def run_gpu_tests(*cases):
    """Runs them in a fork, which has torch loaded. Returns pytest's exit code and its output."""

    def child():
        log = os.open("pytest.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
        tests = [f"{FILE}::test_{case}" for case in cases]
        sys.exit(pytest.main(["-m", "gpu", "-p", "no:cacheprovider", "--basetemp", "runs", *tests]))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode, Path("pytest.log").read_text()


def test_it_goes_on_after_a_failure_and_ends_with_the_table(doubles, forked):
    doubles.set(gpus=1, name="Pipe | GPU")
    expected = {
        "engine[gptj]": ("**failed**", "runtime failed"),  # the double cannot run that family
        "engine[llama --tp-size 2]": ("skipped", "needs 2 GPUs"),
        "engine[llama --quantize nvfp4]": ("skipped", "cannot run FP4 weights"),
        "engine[llama]": ("passed", "engine verified on the Pipe \\| GPU; kl "),
    }
    code, output = run_gpu_tests(*expected)
    assert code == 1, output
    summary, table = output.rstrip().rsplit("\n\n", 1)
    assert "1 failed, 1 passed, 2 skipped" in summary.splitlines()[-1], output
    header, _, *lines = (re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines())
    assert [cell.strip() for cell in header] == ["Check", "Outcome", "Seconds", "Details"]
    rows = {
        name.strip().replace("\\", ""): (outcome.strip(), detail.strip())
        for name, outcome, _, detail in lines
    }
    assert rows["tensorrt_llm"] == ("", "1.2.1")
    assert rows["GPU 0"][1].endswith("compute capability 9.0")
    assert {"llmconv", "driver", "torch", "transformers"} < rows.keys()
    assert list(rows)[-len(expected) :] == list(expected)
    for name, (outcome, detail) in expected.items():
        assert rows[name][0] == outcome
        assert detail in rows[name][1]
