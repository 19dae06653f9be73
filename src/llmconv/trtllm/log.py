"""Recognise TensorRT-LLM's known failures in its log, and give each a cause and a fix."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from llmconv.errors import MachineError, RunError
from llmconv.trtllm.checkpoint import CONVERT_AGAIN
from llmconv.trtllm.machine import GET_DRIVER, GET_GPU, GET_MPI, INSTALL_STEPS
from llmconv.trtllm.process import last_lines, run_logged

BUILD_AGAIN = "build it again on this machine with `llmconv build --force`"
UNFUSED = "Fall back to unfused MHA"  # only a warning
_START_SECONDS = 600  # generous, because every tool first imports all of TensorRT-LLM
# The most specific come first: "Engine building failed" follows most of the others.
_KNOWN: list[tuple[tuple[str, ...], str, str]] = [
    (
        ("Required but not provided tensors",),
        "the checkpoint lacks tensors that this TensorRT-LLM needs",
        CONVERT_AGAIN,
    ),
    (
        ("not the same shape as the original",),
        "a tensor does not have the shape that the config implies",
        CONVERT_AGAIN,
    ),
    (
        ("Unsupported model architecture",),
        "this TensorRT-LLM has no class for the checkpoint's architecture",
        "install TensorRT-LLM 1.2.1",
    ),
    (
        ("is not supported by MMHA",),
        "the attention kernels do not take this head size",
        "serve this model with transformers",
    ),
    (
        ("do not support bfloat16",),
        "this GPU is older than Ampere",
        GET_GPU,
    ),
    (
        ("OutOfMemory", "Device memory is insufficient", "CUDA out of memory"),
        "the GPU ran out of memory",
        "free the GPU, lower --max-batch-size and --max-num-tokens, "
        "or convert with a larger --tp-size",
    ),
    (
        ("libcuda.so.1",),
        "there is no NVIDIA driver, or the container has no GPUs",
        "install the driver, or start the container with --gpus all",
    ),
    (
        ("CUDA driver version is insufficient", "NVIDIA driver on your system is too old"),
        "the driver is too old for CUDA 13",
        GET_DRIVER,
    ),
    (("libmpi.so.40", "cannot load MPI library"), "Open MPI is not installed", GET_MPI),
    (
        ("libcublasLt.so.13", "libcudart.so.13"),
        "CUDA 13's libraries are missing: on its own, pip installs a torch for CUDA 12",
        INSTALL_STEPS,
    ),
    (
        ("libnvinfer.so.10",),
        "TensorRT's libraries are not on the loader's path; "
        "NVIDIA's image adds them only in bash's start-up file",
        "in that image, run under bash or add /usr/local/tensorrt/lib to LD_LIBRARY_PATH; "
        "elsewhere, install tensorrt-llm again",
    ),
    (
        ("OMPI was not built with SLURM",),
        "Open MPI behaved as a task of srun, though llmconv hides srun's variables",
        "unset any OMPI_MCA_ variable that names Slurm, or run llmconv from the batch script",
    ),
    (("generated on an incompatible device",), "the engine is for another GPU", BUILD_AGAIN),
    (("!= real length",), "the engine is from another TensorRT-LLM version", BUILD_AGAIN),
    (("No space left on device",), "the disk is full", "free some space"),
    (
        ("Could not find any implementation for node",),
        "TensorRT found no usable kernel, often for lack of GPU memory",
        "read the lines before it in the log; free the GPU, or lower --max-num-tokens",
    ),
    (
        ("Engine building failed",),
        "TensorRT gave up",
        "read the first [E] line in the log",
    ),
]


def output_of(tool: str, arguments: Sequence[str], by_hand: str) -> str:
    """Run a TensorRT-LLM tool that needs no input, and return its output.

    A failure is blamed on the machine. `by_hand` is the command that the error suggests.
    """
    with tempfile.TemporaryDirectory(prefix="llmconv-") as scratch:
        log = Path(scratch) / "start.log"
        # Python may import from its working directory, which must not be the user's.
        status = run_logged(arguments, log, _START_SECONDS, folder=Path(scratch))
        if status == 0:
            return log.read_text(errors="replace")
        failure = explain(tool, status, log)
    raise MachineError(
        f"{tool} is installed, but does not start",
        found=failure.found,
        cause=failure.cause,
        fix=failure.fix if failure.cause else f"run `{by_hand}` to see its full output",
    )


def explain(tool: str, status: int | None, log: Path) -> RunError:
    """Explain a failed run. `status` is None after a timeout, and 0 if output is missing."""
    lines = log.read_text(errors="replace").splitlines()[1:]
    where = f"; the full log is {log}"
    if status is None:
        return RunError(
            f"{tool} did not finish in time, and was stopped{where}",
            found=last_lines(log),
            fix="raise --timeout; if it hangs at the start, "
            "check MPI and the GPUs with `llmconv doctor`",
        )
    message = (
        f"{tool} failed with status {status}" if status else f"{tool} exited 0 without its output"
    )
    for signs, cause, fix in _KNOWN:
        if line := next((line for line in lines if any(sign in line for sign in signs)), None):
            return RunError(message + where, found=line[:300], cause=cause, fix=fix)
    if status in (-9, 137) or any(line.strip() == "Killed" for line in lines):
        return RunError(
            f"{tool} was killed{where}",
            cause="usually the machine ran out of RAM",
            fix="add RAM or swap, use one worker, or convert with a larger --tp-size",
        )
    return RunError(message + where, found=last_lines(log), fix="read the log")
