"""llmconv doctor."""

import platform
import sys
from collections.abc import Callable

from llmconv.errors import MachineError
from llmconv.results import DoctorResult, Finding
from llmconv.text import byte_size
from llmconv.trtllm import machine
from llmconv.trtllm.machine import find_program, package_version

_FOR_THE_REFERENCE = ("torch", "transformers", "peft", "accelerate")


def examine_machine() -> DoctorResult:
    python = platform.python_version()
    suits_trtllm = sys.version_info[:2] in ((3, 10), (3, 12))
    advice = None if suits_trtllm else "TensorRT-LLM itself lists only Python 3.10 and 3.12"
    found = [Finding(name="Python", ok=True, detail=python, fix=advice)]
    found += [_package(name) for name in ("numpy", "huggingface_hub", *_FOR_THE_REFERENCE)]
    found += [
        _package("tensorrt_llm", machine.GET_TRTLLM),
        _package("tensorrt", "it comes with tensorrt_llm"),
    ]
    gpus = machine.visible_gpus()
    no_driver = None if gpus else "install NVIDIA's driver; in Docker, pass --gpus all"
    found.append(
        Finding(
            name="driver",
            ok=bool(gpus),
            detail=gpus[0].driver if gpus else "no GPU is visible",
            fix=no_driver,
        )
    )
    for gpu in gpus:
        memory = byte_size(gpu.total_bytes) if gpu.total_bytes else "memory unknown"
        detail = f"{gpu.name}, {memory}, compute capability {gpu.compute_capability}"
        too_old = None if gpu.has_bfloat16 else "TensorRT-LLM 1.x needs an Ampere or newer GPU"
        found.append(
            Finding(name=f"GPU {gpu.index}", ok=gpu.has_bfloat16, detail=detail, fix=too_old)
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

    def needs(*names: str) -> None:
        if lacking := next((item for item in found if item.name in names and not item.ok), None):
            raise MachineError(f"it needs {lacking.name}", fix=lacking.fix or "")

    def engines() -> None:
        machine.require_engine_backend("it")
        machine.require_gpus(1, "it")

    def pytorch_backend() -> None:
        machine.require_trtllm("it")
        machine.require_gpus(1, "it")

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
    if name == "peft" and (0, 19) <= machine.release(version) <= (0, 21):
        fix = "it fails beside TensorRT-LLM's torchao: pip install 'peft==0.18.1', or 0.22 or later"
        return Finding(name=name, ok=False, detail=version, fix=fix)
    return Finding(name=name, ok=True, detail=version)


def _stage(name: str, check: Callable[[], None]) -> Finding:
    try:
        check()
    except MachineError as error:
        return Finding(name=name, ok=False, detail=error.message, fix=error.fix)
    return Finding(name=name, ok=True, detail="ready")
