"""llmconv as a real process."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

LLMCONV = [sys.executable, "-m", "llmconv"]
SHARED = Path(__file__).parents[3] / "shared"
TESTS = Path(__file__).parents[1]


def skip_unless(present, what):
    """CI has everything, so there a missing thing must fail the test and not skip it."""
    return pytest.mark.skipif(not present and not os.environ.get("CI"), reason=f"needs {what}")


needs_mpi = skip_unless(shutil.which("mpirun"), "Open MPI")


def lacks_shared(shared=SHARED):
    """In CI, only an absent folder is a reason to skip. An unreadable one must fail the test."""
    if os.environ.get("CI"):
        return not os.path.lexists(shared)
    return not os.access(shared / "conformance", os.R_OK)


def shared_folders(name, shared=SHARED):
    """Never empty, since pytest would skip a test that has no parameters."""
    try:
        return sorted((shared / name).iterdir()) or [shared / name / "none"]
    except OSError:
        return [shared / name / "unreadable"]


needs_shared = pytest.mark.skipif(lacks_shared(), reason="needs ../shared")


def mpirun(count):
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return ["mpirun", *as_root, "--oversubscribe", "-n", str(count)]


def run(*words, **settings):
    return subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=180, **settings
    )


def start(*words):
    return subprocess.Popen(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
