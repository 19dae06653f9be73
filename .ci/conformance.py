"""Run a conformance checker without importing torch anew for each of its hundreds of commands.

    python .ci/conformance.py CHECKER.py [ITS ARGUMENTS]

The checker runs unchanged. Each `llmconv` command that it starts still gets a process of its own,
but as a fork of one that has already imported the slow libraries.
"""

import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

PRELOADED = [
    "llmconv.cli.main",
    "llmconv.commands.convert",
    "llmconv.commands.validate",
    "llmconv.validate.reference.record",
    "llmconv.validate.subjects.checkpoint",
    "peft",
    "transformers.models.llama.modeling_llama",
]
FORKS = multiprocessing.get_context("forkserver")  # a plain fork is unsafe in the checker's threads
_run_process = subprocess.run


def run(command, **settings):
    """Stand in for subprocess.run, where it starts llmconv and captures its output as text."""
    environment = settings.get("env", os.environ)
    if command[0] != "llmconv" or settings.keys() - {"env"} != {"capture_output", "text"}:
        return _run_process(command, **settings)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, FORKS) as fork:
        outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
        code = fork.submit(_as_the_program, command, dict(environment), outputs).result()
        return subprocess.CompletedProcess(command, code, *map(Path.read_text, outputs))


def _as_the_program(command, environment, outputs):
    from llmconv.cli.start import start

    gc.freeze()  # a collection would copy every page that this fork shares
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = command
    try:
        start()
    except SystemExit as stop:
        sys.stdout.flush()
        sys.stderr.flush()
        return stop.code
    raise AssertionError("llmconv always ends with an exit code")


def main():
    del sys.argv[0]
    checker = Path(sys.argv[0])
    sys.path.insert(0, str(checker.parent))
    FORKS.set_forkserver_preload(PRELOADED)
    # An empty cache, so that each reference is recorded by the code under test.
    with tempfile.TemporaryDirectory() as cache, mock.patch("subprocess.run", run):
        os.environ.update(OMP_NUM_THREADS="1", XDG_CACHE_HOME=cache)  # torch reads it on import
        return importlib.import_module(checker.stem).main()


if __name__ == "__main__":
    sys.exit(main())
