"""`llmconv doctor`: report what this machine has, and which stages can run on it."""

import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from llmconv.errors import MachineError
from llmconv.results import DoctorResult, Finding
from llmconv.text import byte_size
from llmconv.trtllm import machine
from llmconv.trtllm.log import output_of
from llmconv.trtllm.machine import GPU, find_program, package_version, parse_version

_FOR_THE_REFERENCE = ("torch", "transformers", "peft", "accelerate")
_IMPORT = "import tensorrt_llm"
_CUDA_13_DRIVER = 580


def examine_machine() -> DoctorResult:
    """Check the packages, the driver, the GPUs and MPI. Then check each stage's needs."""
    python = platform.python_version()
    suits_trtllm = sys.version_info[:2] in ((3, 10), (3, 12))
    advice = None if suits_trtllm else "TensorRT-LLM itself lists only Python 3.10 and 3.12"
    found = [Finding(name="Python", ok=True, detail=python, fix=advice)]
    found += [_package(name) for name in ("numpy", "huggingface_hub", *_FOR_THE_REFERENCE)]
    found += [
        _package("tensorrt_llm", machine.GET_TRTLLM),
        _package("tensorrt", "install tensorrt_llm, which brings tensorrt"),
    ]
    gpus = machine.visible_gpus()
    found.append(_driver(gpus))
    for gpu in gpus:
        memory = byte_size(gpu.total_bytes) if gpu.total_bytes else "memory unknown"
        detail = f"{gpu.name}, {memory}, compute capability {gpu.compute_capability}"
        too_old = None if gpu.is_supported else machine.GET_GPU
        found.append(
            Finding(name=f"GPU {gpu.index}", ok=gpu.is_supported, detail=detail, fix=too_old)
        )
    mpirun = find_program("mpirun")
    found.append(
        Finding(
            name="mpirun",
            ok=bool(mpirun),
            detail=mpirun or "not found",
            fix=None if mpirun else machine.GET_MPI,
        )
    )
    found.append(_package("mpi4py"))
    if package_version("tensorrt_llm"):
        found += [_toolkit(), _import()]

    def needs(*names: str) -> None:
        if lacking := next((item for item in found if item.name in names and not item.ok), None):
            raise MachineError(f"this stage needs {lacking.name}", fix=lacking.fix or "")

    def runs_trtllm() -> None:
        machine.require_gpus(1, "this stage")
        for item in found:
            if item.name in ("driver", _IMPORT) and not item.ok:
                raise MachineError(f"{item.name}: {item.detail}", fix=item.fix or "")

    def engines() -> None:
        machine.require_engine_backend("this stage")
        runs_trtllm()

    def pytorch_backend() -> None:
        machine.require_trtllm("this stage")
        runs_trtllm()

    stages = {
        "merge, convert, inspect": lambda: needs("numpy"),
        "golden, validate on the CPU": lambda: needs(*_FOR_THE_REFERENCE),
        "convert --mpi": lambda: needs("mpirun", "mpi4py"),
        "build, validate an engine": engines,
        "validate --runtime trtllm": pytorch_backend,
    }
    return DoctorResult(
        machine=tuple(found), stages=tuple(_stage(*item) for item in stages.items())
    )


def _package(name: str, fix: str = "") -> Finding:
    version = package_version(name)
    if version is None:
        return Finding(
            name=name, ok=False, detail="not installed", fix=fix or f"pip install {name}"
        )
    if name == "peft" and (0, 19) <= parse_version(version).release[:2] <= (0, 21):
        fix = (
            "PEFT 0.19 to 0.21 fail beside TensorRT-LLM's torchao: "
            "pip install 'peft==0.18.1', or 0.22 or later"
        )
        return Finding(name=name, ok=False, detail=version, fix=fix)
    return Finding(name=name, ok=True, detail=version)


def _cuda_home() -> Path:
    return Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")


def _driver(gpus: list[GPU]) -> Finding:
    """Check that the NVIDIA driver can run CUDA 13."""
    if not gpus:
        fix = f"{machine.GET_DRIVER}; in Docker, pass --gpus all"
        return Finding(name="driver", ok=False, detail="no GPU is visible", fix=fix)
    version = gpus[0].driver
    if parse_version(version).major >= _CUDA_13_DRIVER:
        return Finding(name="driver", ok=True, detail=version)
    # NVIDIA's images bring libraries that let CUDA run on some older drivers.
    bridged = (_cuda_home() / "compat").is_dir()
    state = "needs CUDA's compatibility libraries" if bridged else "is too old for CUDA 13"
    return Finding(name="driver", ok=bridged, detail=f"{version} {state}", fix=machine.GET_DRIVER)


def _toolkit() -> Finding:
    home = _cuda_home()
    if (home / "bin" / "nvcc").exists():
        return Finding(name="CUDA toolkit", ok=True, detail=str(home))
    fix = "install the CUDA toolkit 13.1, and set CUDA_HOME"
    return Finding(name="CUDA toolkit", ok=False, detail=f"no nvcc in {home}", fix=fix)


def _import() -> Finding:
    """Check that TensorRT-LLM imports, which is the only way to find a missing shared library.

    The import starts CUDA and MPI, so it runs in a child process.
    """
    try:
        output_of("TensorRT-LLM", [sys.executable, "-c", _IMPORT], f"python -c '{_IMPORT}'")
    except MachineError as error:
        detail = "\n".join(filter(None, (error.cause, error.found))) or error.message
        return Finding(name=_IMPORT, ok=False, detail=detail, fix=error.fix)
    return Finding(name=_IMPORT, ok=True, detail="works")


def _stage(name: str, check: Callable[[], None]) -> Finding:
    try:
        check()
    except MachineError as error:
        return Finding(name=name, ok=False, detail=error.message, fix=error.fix)
    return Finding(name=name, ok=True, detail="ready")
