"""What a first run on a GPU machine would meet, against the doubles. No real GPU is used here."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from support.checkpoints import converted_once, edit_config, planned
from support.models import read_json
from support.processes import LLMCONV, TESTS, is_running, mpirun, needs_mpi, run, wait_for

import llmconv
from llmconv.build.toolchain import check_machine
from llmconv.trtllm.machine import visible_gpus

pytestmark = pytest.mark.any_libraries  # build reads only configs, headers and the machine

_checkpoint = converted_once()


def findings():
    result = llmconv.doctor()
    return {finding.name: finding for finding in result.machine + result.stages}


def test_the_install_steps_put_torch_for_cuda_13_first(cli, no_trtllm):
    said = cli("build", code=3).err
    steps = ["CUDA_HOME", "libopenmpi-dev", "cu130", "pip install 'tensorrt-llm==1.2.1'"]
    assert sorted(steps, key=said.index) == steps
    assert not Path("trt_engine").exists()


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("ImportError: libmpi.so.40: cannot open shared object file", "libopenmpi-dev"),
        ("ImportError: libcublasLt.so.13: cannot open shared object file", "cu130"),
        ("ImportError: libnvinfer.so.10: cannot open shared object file", "LD_LIBRARY_PATH"),
        ("ImportError: libcuda.so.1: cannot open shared object file", "--gpus all"),
        ("CUDA driver version is insufficient for CUDA runtime version", "driver 580"),
        ("ValueError: something new", "to see its full output"),
    ],
)
def test_an_install_that_does_not_import(cli, doubles, error, fix):
    doubles.set(import_error=error)
    stage = findings()["build, validate an engine"]
    assert (stage.ok, error in stage.detail, fix in stage.fix) == (False, True, True)
    assert fix in " ".join(cli("build", code=3).err.split())


def test_doctor(cli, doubles, monkeypatch):
    Path("tensorrt_llm.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.setenv("CUDA_HOME", str(Path("cuda").absolute()))
    found = findings()
    assert (found["build, validate an engine"].ok, found["CUDA toolkit"].ok) == (True, False)
    assert "Test Double, 85.5 GB" in cli("doctor").out
    doubles.set(driver="550.54")
    assert "too old for CUDA 13" in findings()["build, validate an engine"].detail
    for name in ("compat", "bin/nvcc"):
        Path("cuda", name).mkdir(parents=True)
    doubles.install("1.3.0")
    found = findings()
    assert not found["build, validate an engine"].ok
    assert (found["validate --runtime trtllm"].ok, found["CUDA toolkit"].ok) == (True, True)
    doubles.set(gpus=0)
    found = findings()
    assert found["merge, convert, inspect"].ok
    assert not found["validate --runtime trtllm"].ok


def test_the_dockerfile_finds_tensorrt_without_bash(cli, doubles, monkeypatch):
    doubles.set(libraries_in="/usr/local/tensorrt/lib")
    assert "run under bash" in cli("build", code=3).err
    dockerfile = (TESTS.parent / "Dockerfile").read_text()
    for name, value in re.findall(r"^ENV (\w+)=(.*)", dockerfile, re.MULTILINE):
        monkeypatch.setenv(name, os.path.expandvars(value))
    cli("build")


@needs_mpi
def test_a_build_under_mpirun_with_children_that_really_start_mpi(doubles):
    doubles.set(starts_mpi=1)
    ran = run(*mpirun(1), *LLMCONV, "build")
    assert ran.returncode == 0, ran.stderr


def test_children_lose_the_launchers_variables_but_not_the_users_tuning(cli, doubles, monkeypatch):
    launchers = {"SLURM_STEP_ID": "0", "PMI_RANK": "0", "PMIX_RANK": "0", "OMPI_UNIVERSE_SIZE": "1"}
    tuning = {"OMPI_MCA_btl": "^openib", "PMIX_MCA_gds": "hash", "OMPI_ALLOW_RUN_AS_ROOT": "1"}
    for name, value in (launchers | tuning).items():
        monkeypatch.setenv(name, value)
    cli("build")
    (call,) = doubles.calls("build")
    assert call["variables"].keys().isdisjoint(launchers)
    assert tuning.items() <= call["variables"].items()


def test_a_gpu_before_ampere_is_refused_in_any_dtype(cli, doubles, base):
    llmconv.convert(model_dir=base, dtype="float16", force=True)
    doubles.set(capability="7.5")
    assert "no dtype makes an older one work" in cli("build", code=3).err
    assert not findings()["validate --runtime trtllm"].ok
    doubles.set(capability="7.5,8.0")
    assert "CUDA_VISIBLE_DEVICES=1" in cli("build", code=3).err
    assert not doubles.calls("build")


def test_a_timing_cache_serves_one_model_of_gpu_and_one_tensorrt(cli, doubles):
    (doubles.folder / "tensorrt-0.dist-info").mkdir()
    for name, version in (("L4", "10.14"), ("L40S", "10.14"), ("L4", "10.15"), ("L4", "10.14")):
        metadata = f"Metadata-Version: 2.1\nName: tensorrt\nVersion: {version}\n"
        (doubles.folder / "tensorrt-0.dist-info/METADATA").write_text(metadata)
        doubles.set(name=name, capability="8.9")
        cli("build", "--force")
    assert [call["reused_cache"] for call in doubles.calls("build")] == [False, False, False, True]


@pytest.mark.parametrize(("chosen", "name"), [(None, "L4"), ("1", "H100"), ("GPU-00000000", "L4")])
def test_the_gpu_that_was_checked_is_the_one_that_builds(cli, doubles, monkeypatch, chosen, name):
    doubles.set(name="L4,H100", capability="8.9,9.0")
    if chosen:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID for the server" in cli("build").err
    assert doubles.calls("build")[0]["gpu"] == name
    assert read_json(Path("trt_engine/llmconv.json"))["gpu"]["name"] == name


@pytest.mark.parametrize(
    ("chosen", "seen"),
    [
        ("MIG-1abc", [("H100 MIG 1g.10gb", 90, 10)]),
        ("MIG-0abc,MIG-1abc", [("H100 MIG 3g.40gb", 90, 40)]),
        ("MIG-gone", []),
        ("0,-1,1", [("L4", 89, 79)]),
        ("", []),
    ],
)
def test_visible_devices(doubles, monkeypatch, chosen, seen):
    doubles.set(name="L4,H100", capability="8.9,9.0", slices="3g.40gb 1g.10gb")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert [(gpu.name, gpu.sm, gpu.total_bytes >> 30) for gpu in visible_gpus()] == seen


def test_an_older_release_serves_no_stage(doubles):
    doubles.install("1.1.0")
    found = findings()
    for stage in ("build, validate an engine", "validate --runtime trtllm"):
        assert "needs TensorRT-LLM 1.2 or later" in found[stage].detail


def test_no_log_level_hides_the_warnings_that_we_act_on(cli, doubles, monkeypatch):
    monkeypatch.setenv("TLLM_LOG_LEVEL", "ERROR")
    doubles.set(says="Provided but not required tensors: {'x.bias'}")
    assert "would be wrong" in cli("build", "--", "--log_level", "error", code=4).err


def test_unfused_attention_is_counted_and_the_defaults_shrink(caplog):
    plan = planned(dtype="float32")
    assert (plan.limits.max_batch_size, plan.limits.max_input_len) == (8, 1024)
    assert "--max-input-len is lowered to 1024" in caplog.text
    assert "would reserve 137.4 GB" in caplog.text
    unfused, fused = (
        planned({"max_input_len": 1000, "extra_args": ["--context_fmha", state]}, tp_size=2)
        for state in ("disable", "enable")
    )
    assert unfused.gpu_bytes - fused.gpu_bytes == 8 * 16 * 1000**2 * (2 + 4)
    given = planned({"max_input_len": 4000}, dtype="float32").limits
    assert (given.max_batch_size, given.max_input_len) == (1, 4000)


def test_unfused_attention_that_cannot_fit_is_refused(cli, doubles, base):
    llmconv.convert(model_dir=base, dtype="float32", force=True)
    edit_config(max_position_embeddings=8192)
    doubles.set(mebibytes=6000)
    said = cli("build", "--max-input-len", 8191, "--max-batch-size", 8, code=3).err
    assert "17.2 GB for attention" in said
    assert not doubles.calls("build")
    assert cli("build", "--json").json["max_input_len"] == 4096


@pytest.mark.parametrize(
    "changes", [{"head_size": 96}, {"position_embedding_type": "alibi"}], ids=["96", "alibi"]
)
def test_a_b200_lacks_some_fused_kernels(doubles, changes):
    assert check_machine(planned(**changes))[1].limits.max_input_len == 8191
    doubles.set(capability="10.0")
    _, plan = check_machine(planned(**changes))
    assert (plan.flags["--context_fmha"], plan.flags["--max_input_len"]) == (["disable"], ["1024"])
    with pytest.raises(llmconv.MachineError, match="windows need fused attention"):
        check_machine(planned(llmconv_attention_windows=[512], **changes))


def test_the_command_that_runs_is_the_one_for_this_gpu(cli, doubles):
    edit_config(position_embedding_type="alibi")
    doubles.set(capability="10.0")
    assert "--context_fmha disable" in " ".join(cli("build", "--json").json["command"])
    assert "Fall back" not in Path("trt_engine/build.log").read_text()


def test_a_fallback_in_the_log_is_an_error_with_windows(cli, doubles):
    doubles.set(says="Fall back to unfused MHA for headSize = 32 in sm_103.")
    assert "each rank will reserve" in cli("build").err
    edit_config(llmconv_attention_windows=[8])
    # With fusion asked for, the server takes longer prompts than --max-input-len.
    said = cli("build", "--force", "--max-input-len", 8, code=4).err
    assert "ignore the model's attention windows" in said
    doubles.set(says="")
    cli("build", "--force", "--max-input-len", 8, "--", "--context_fmha", "disable")


def test_a_batch_that_cannot_fit(doubles, caplog):
    check_machine(planned())
    assert not caplog.text
    doubles.set(mebibytes=23034)
    check_machine(planned())
    assert "a batch of 8 cannot fit" in caplog.text
    assert "4 sequences of 8192" in caplog.text
    caplog.clear()
    check_machine(planned({"max_batch_size": 4}))
    check_machine(planned(quantization={"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}))
    assert "cannot fit" not in caplog.text
    doubles.set(free=1000)
    check_machine(planned({"max_batch_size": 4}))
    assert "has 1.0 GB free" in caplog.text


def test_an_interrupt_while_the_child_starts_leaves_no_worker(doubles, monkeypatch):
    doubles.set(build="hangs")

    class Interrupted(subprocess.Popen):
        def __init__(self, arguments, **settings):
            super().__init__(arguments, **settings)
            if "--checkpoint_dir" in arguments:
                wait_for(lambda: doubles.calls("hanging"))
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llmconv.build()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)
    (call,) = doubles.calls("hanging")
    wait_for(lambda: not is_running(call["pid"]) and not is_running(call["worker"]))
