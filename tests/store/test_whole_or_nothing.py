import errno
import fcntl
import os
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from support.models import contents, read_json
from support.processes import LLMCONV, TESTS, mpirun, needs_mpi, run, start, wait_for

import llmconv

STALLING = [sys.executable, TESTS / "support" / "stalling.py"]
CONVERT = ["convert", "--model-dir", "base", "--output-dir", "out/ckpt"]
MERGE = ["merge", "--model-dir", "base", "--adapter-dir", "lora", "--output-dir", "out/ckpt"]
OUTPUT = Path("out/ckpt")


@pytest.fixture
def old(base, adapter):
    """An earlier output, which --force may replace only with a whole new one."""
    llmconv.convert(model_dir=base, output_dir=OUTPUT, tp_size=2)
    return contents(OUTPUT)


def stalled(*words):
    process = start(*STALLING, "stall", *words)
    wait_for(Path("stalled").exists)
    return process


def finish(process):
    Path("go on").touch()
    _, said = process.communicate(timeout=60)
    assert "Traceback" not in said
    return process.returncode, said


def is_whole(folder):
    files = [*map(Path, read_json(folder / "llmconv.json")["files"]), Path("llmconv.json")]
    expected = {*files, *(parent for file in files for parent in file.parents[:-1])}
    return expected == {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.mark.any_libraries
@pytest.mark.slow_except("*-convert")
@pytest.mark.parametrize("words", [CONVERT, MERGE], ids=["convert", "merge"])
@pytest.mark.parametrize(
    ("stop", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_an_interrupted_run_leaves_the_old_output(cli, old, words, stop, code):
    process = stalled(*words, "--force")
    process.send_signal(stop)
    assert finish(process)[0] == code
    assert contents(OUTPUT) == old
    assert (os.listdir("out") == ["ckpt"]) is (stop != signal.SIGKILL)
    cli(*words, "--force")
    assert os.listdir("out") == ["ckpt"]
    assert is_whole(OUTPUT)
    assert contents(OUTPUT) != old


@pytest.mark.any_libraries
@pytest.mark.parametrize("step", [1, 2])
def test_a_kill_between_the_renames_loses_nothing(cli, old, step):
    assert run(*STALLING, step, *CONVERT, "--force").returncode == 137
    assert "already exists" in cli(*CONVERT, code=2).err
    assert contents(OUTPUT) == old


@pytest.mark.any_libraries
def test_two_runs_aimed_at_one_output(cli, base):
    first = stalled(*CONVERT)
    assert "another llmconv is writing" in cli(*CONVERT, "--force", code=2).err
    assert finish(first)[0] == 0
    assert is_whole(OUTPUT)


@pytest.mark.parametrize(
    "change",
    [lambda file: file.write(b"x"), lambda file: file.truncate(20000)],
    ids=["rewritten", "cut"],
)
def test_a_source_that_changes_midway(base, change):
    process = stalled(*CONVERT)
    with (base / "model.safetensors").open("r+b") as file:
        file.seek(30000)
        change(file)
    code, said = finish(process)
    assert (code, "changed while it was being read" in said) == (4, True)
    assert not Path("out").exists()


def test_a_disk_that_fills_up_midway(old):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    ran = run(*LLMCONV, *CONVERT, "--force", preexec_fn=limit_file_size)
    assert (ran.returncode, "free some space" in ran.stderr) == (4, True)
    assert contents(OUTPUT) == old
    assert os.listdir("out") == ["ckpt"]


def test_free_space_is_checked_first_but_not_in_a_dry_run(cli, base, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "1.0 kB free" in cli(*CONVERT, code=3).err
    cli(*CONVERT, "--dry-run")
    assert not Path("out").exists()


def test_what_is_never_replaced(refused, old, adapter):
    assert "--force" in refused(*CONVERT)
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("precious")
    assert "did not write" in refused(*CONVERT[:-1], "mine", "--force")
    shutil.copy("mine/notes.txt", OUTPUT)
    assert "notes.txt" in refused(*CONVERT, "--force")
    assert "is a file" in refused(*CONVERT[:-1], "mine/notes.txt/ckpt")
    llmconv.merge(model_dir="base", adapter_dir=adapter, output_dir="merged")
    Path("link").symlink_to("merged")
    for output in ("merged", "link", "."):
        assert "holds the input" in refused(
            "convert", "--model-dir", "merged", "--output-dir", output, "--force"
        )


@pytest.mark.parametrize("name", ["tokenizer/tools.jinja", "tokenizer/more/notes.txt"])
def test_a_users_file_deep_in_an_output_is_never_replaced(refused, old, name):
    (OUTPUT / name).parent.mkdir(exist_ok=True)
    (OUTPUT / name).write_text("mine")
    assert "did not write" in refused(*CONVERT, "--force")


@pytest.mark.any_libraries
def test_finishing_a_killed_move_keeps_the_files_that_came_since(cli, old, tmp_path, monkeypatch):
    words = ["convert", "--model-dir", tmp_path / "base", "--output-dir", ".", "--force"]
    assert run(*STALLING, 2, *words, cwd=OUTPUT).returncode == 137
    monkeypatch.chdir(OUTPUT)
    mine = [Path("notes.txt"), Path("tokenizer/notes.txt")]
    for path in mine:
        path.write_text("mine")
    assert "did not write" in cli(*words, code=2).err
    for path in mine:
        path.unlink()
    assert is_whole(Path())


@pytest.mark.parametrize("refusing", ["open", "write"])
def test_without_direct_writes_the_bytes_are_the_same(old, monkeypatch, refusing):
    real_write = os.pwrite

    def write(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_write(descriptor, data[:5000], offset)  # a write may also be short

    if refusing == "open":
        monkeypatch.delattr(os, "O_DIRECT")
    else:
        monkeypatch.setattr(os, "pwrite", write)
    assert contents(llmconv.convert(model_dir="base", tp_size=2).output_dir) == old


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a second file system")
def test_an_output_on_another_file_system(old):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path("link").symlink_to(folder)
        llmconv.convert(model_dir="base", output_dir="link", tp_size=2)
        assert Path("link").is_symlink()
        assert contents(Path(folder)) == old


@pytest.mark.any_libraries
@pytest.mark.slow_except("2")
@pytest.mark.parametrize("step", [1, 2, 3, 4, 5, 6])
def test_a_folder_that_cannot_be_renamed_recovers_from_a_kill_at_any_step(old, tmp_path, step):
    """The working directory is staged inside itself, as a mount point is."""
    words = ["convert", "--model-dir", tmp_path / "base", "--output-dir", "."]
    before = set(os.listdir(OUTPUT))
    assert run(*STALLING, step, *words, "--force", cwd=OUTPUT).returncode == 137
    visible = {name for name in os.listdir(OUTPUT) if not name.startswith(".")}
    assert "llmconv.json" not in visible or visible == before
    assert run(*LLMCONV, *words, "--force", cwd=OUTPUT).returncode == 0
    assert is_whole(OUTPUT)
    assert not (OUTPUT / "rank1.safetensors").exists()


def with_mount(mount, then):
    """Runs a script in a mount namespace of its own, so that nothing outside sees the mount."""
    Path("volume").mkdir(exist_ok=True)
    unshare = ["unshare", "--mount"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    if not shutil.which("unshare") or run(*unshare, "sh", "-c", mount).returncode:
        pytest.skip("needs a mount namespace")
    return run(*unshare, "sh", "-c", f"{mount} && {then}", "sh", *LLMCONV, *CONVERT[:3])


@pytest.mark.any_libraries
@pytest.mark.slow_except("*--bind*")
@pytest.mark.parametrize("mount", ["mount -t tmpfs none volume", "mount --bind volume volume"])
def test_an_empty_mount_point(old, mount):
    twice = '"$@" --output-dir volume && "$@" --output-dir volume --tp-size 2 --force'
    ran = with_mount(mount, f"{twice} && cp -r volume copy")
    assert ran.returncode == 0, ran.stderr
    assert is_whole(Path("copy"))
    assert contents(Path("copy")) == old


@pytest.mark.any_libraries
@pytest.mark.parametrize(
    ("options", "code", "said"),
    [("ro", 2, "Read-only file system"), ("size=64k", 3, "not enough disk space")],
)
def test_a_real_read_only_or_small_disk(base, options, code, said):
    ran = with_mount(
        f"mount -t tmpfs -o {options} none volume",
        '"$@" --output-dir volume/a/ckpt; code=$?; ls -A volume; exit $code',
    )
    assert (ran.returncode, said in ran.stderr, ran.stdout) == (code, True, "")


@pytest.mark.slow_except("3")
@needs_mpi
@pytest.mark.parametrize("processes", [3, 5])
def test_mpi_writes_the_bytes_of_one_process(base, adapter, processes):
    ran = run(
        *mpirun(processes),
        *LLMCONV,
        *CONVERT,
        "--adapter-dir",
        adapter,
        "--tp-size",
        2,
        "--pp-size",
        2,
        "--mpi",
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("wrote") == 1
    alone = llmconv.convert(model_dir=base, adapter_dir=adapter, tp_size=2, pp_size=2)
    assert contents(OUTPUT) == contents(alone.output_dir)
    assert is_whole(OUTPUT)


@pytest.mark.slow_except("second fails")
@needs_mpi
@pytest.mark.parametrize("fault", ["second fails", "second dies"])
def test_if_one_mpi_process_fails_nothing_is_published(old, fault):
    ran = run(*mpirun(2), *STALLING, fault, *CONVERT, "--tp-size", 4, "--mpi", "--force")
    assert ran.returncode != 0
    assert contents(OUTPUT) == old
    if fault == "second fails":
        assert (ran.returncode, ran.stderr.count("No space left")) == (4, 1)
        assert os.listdir("out") == ["ckpt"]


def test_a_log_that_grows_beside_the_weights_is_no_change(base):
    (base / "log.txt").touch()
    process = stalled(*CONVERT)
    (base / "log.txt").write_text("converting")
    assert finish(process)[0] == 0
