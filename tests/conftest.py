import gc
import json
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pytest
import torch
import transformers
from hypothesis import settings
from support.forked import run_forked
from support.models import make_adapter, make_model
from support.processes import TESTS
from threadpoolctl import threadpool_limits

from llmconv.cli.main import invoke
from llmconv.validate.golden import prompts
from llmconv.validate.subjects import launch

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models gain nothing from more, and tests run side by side
threadpool_limits(1)  # numpy's idle BLAS thread would spin on the other worker's core
transformers.logging.disable_progress_bar()
gc.set_threshold(50_000)  # as the command does
# A background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

MARKERS = [
    "slow: more cases of a check that `make test` already has (make test-slow)",
    "slow_except(*ids): every case is slow but those whose id matches one of these globs",
    "any_libraries: cannot depend on transformers, PEFT, numpy or the Hub client",
]


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    named, found = set(), set()
    for item in items:
        has_no_cases = item.get_closest_marker("skip")  # as when they come from an absent ../shared
        if (marker := item.get_closest_marker("slow_except")) and not has_no_cases:
            globs = {(item.originalname, glob) for glob in marker.args}
            matching = {pair for pair in globs if fnmatchcase(item.callspec.id, pair[1])}
            named |= globs
            found |= matching
            if not matching:
                item.add_marker("slow")
    # Renaming a case must not silently take its check out of `make test`.
    if named != found and not any("::" in argument for argument in config.args):
        raise pytest.UsageError(f"slow_except names no such case: {sorted(named - found)}")


def pytest_collection_finish():
    gc.freeze()  # a full collection would walk all of torch and transformers, again and again


def pytest_unconfigure():
    gc.freeze()  # or Python spends seconds on that walk as it exits


@dataclass(frozen=True)
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True, scope="session")
def _not_the_users_cache(tmp_path_factory):
    """For the fixtures that outlive a test. Each test then gets a cache of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut could tell. The tests that start real processes still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # a closed descriptor is still an error
        yield


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path.parent))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / f"{tmp_path.name}-cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and checks its exit code."""

    def run(*words, code=0):
        capsys.readouterr()
        ran = Ran(invoke([str(word) for word in words]), *capsys.readouterr())
        assert ran.code == code, ran.out + ran.err
        assert "Traceback" not in ran.err
        return ran

    return run


@pytest.fixture
def refused(cli, tmp_path):
    """Checks that a command exits 2 with a fix, and writes nothing. Returns its message."""

    def run(*words):
        before = sorted(tmp_path.rglob("*"))
        message = cli(*words, code=2).err
        assert sorted(tmp_path.rglob("*")) == before
        assert "\n  fix " in message
        return message

    return run


@pytest.fixture(scope="session")
def _made_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    # A head size of 32 is the smallest that can be built.
    make_model(folder / "base", hidden_size=128)
    make_adapter(folder / "lora", folder / "base", strength=0.05)
    return folder


@pytest.fixture
def base(_made_once, tmp_path):
    """A tiny bfloat16 Llama with grouped queries, which a test may change."""
    return shutil.copytree(_made_once / "base", tmp_path / "base")


@pytest.fixture
def adapter(_made_once, tmp_path):
    return shutil.copytree(_made_once / "lora", tmp_path / "lora")


class DoubledMachine:
    """Puts the doubles of TensorRT-LLM and nvidia-smi where a real install would be."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        (folder / "bin").mkdir(parents=True)
        for name in ("trtllm-build", "nvidia-smi"):
            source = (TESTS / "doubles" / f"{name.replace('-', '_')}.py").read_text()
            (folder / "bin" / name).write_text(f"#!{sys.executable}\n{source}")
            (folder / "bin" / name).chmod(0o755)
        (folder / "tensorrt_llm-0.dist-info").mkdir()
        self.install("1.2.1")
        monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(TESTS / "doubles")]))
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.syspath_prepend(folder)
        self.set(calls=folder / "calls.jsonl")

    def install(self, version):
        metadata = f"Metadata-Version: 2.1\nName: tensorrt_llm\nVersion: {version}\n"
        (self.folder / "tensorrt_llm-0.dist-info" / "METADATA").write_text(metadata)

    def set(self, **settings):
        for name, value in settings.items():
            self._monkeypatch.setenv(f"DOUBLE_{name.upper()}", str(value))

    def calls(self, name):
        log = self.folder / "calls.jsonl"
        records = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [record for record in records if record["call"] == name]


@pytest.fixture
def doubles(tmp_path_factory, monkeypatch, no_trtllm):
    return DoubledMachine(tmp_path_factory.mktemp("machine"), monkeypatch)


@pytest.fixture
def forked(monkeypatch):
    """Saves the import of torch wherever the runtime's process is not what is tested."""
    monkeypatch.setattr(launch, "run_logged", run_forked)


@pytest.fixture
def no_trtllm():
    if shutil.which("trtllm-build", path=os.path.dirname(sys.executable)):
        pytest.skip("the real TensorRT-LLM is installed; see make test-gpu")


@pytest.fixture(scope="module")
def short_answers():
    """For sweeps. Decoding takes most of a tiny model's time, and four tokens use its cache too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompts, "_NEW_TOKENS", 4)
        yield
