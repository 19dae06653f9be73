"""Find TensorRT-LLM, the GPUs and MPI on this machine, without importing TensorRT-LLM."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from llmconv.errors import MachineError
from llmconv.events import warn
from llmconv.kernels import OLDEST_SM

TARGET_VERSION = "1.2.1"
INSTALL_STEPS = (
    "1. install the CUDA toolkit 13.1, and set CUDA_HOME\n"
    "2. apt install openmpi-bin libopenmpi-dev\n"
    "3. install torch 2.9.1 for CUDA 13 (cu130), as PyTorch's site shows; pip would pick CUDA 12\n"
    f"4. pip install 'tensorrt-llm=={TARGET_VERSION}'"
)
GET_TRTLLM = (
    f"on Linux with an Ampere or newer GPU, and Python 3.10 or 3.12:\n{INSTALL_STEPS}\n"
    f"or use NVIDIA's image nvcr.io/nvidia/tensorrt-llm/release:{TARGET_VERSION}"
)
WHY_NOT_OLDER = "releases before 1.2 compute some models wrongly, such as Gemma 3 from 4B up"
GET_DRIVER = "install NVIDIA's driver 580 or later, which CUDA 13 needs"
GET_GPU = "use an Ampere or newer GPU; no dtype makes an older one work"
GET_MPI = "install Open MPI: apt install openmpi-bin libopenmpi-dev"
_GPU_FIELDS = "index,uuid,name,compute_cap,memory.total,memory.free,driver_version"


@dataclass(frozen=True)
class GPU:
    index: str
    uuid: str
    name: str
    compute_capability: str
    total_bytes: int | None  # None where the driver does not say, as with unified memory
    free_bytes: int | None
    driver: str

    @property
    def sm(self) -> int:
        return sm_of(self.compute_capability)

    @property
    def is_supported(self) -> bool:
        return self.sm >= OLDEST_SM


def parse_version(text: str) -> Version:
    """Return the version in `text`, or 0 if it has none. nvidia-smi may print "[N/A]"."""
    try:
        return Version(text)
    except InvalidVersion:
        return Version("0")


def sm_of(compute_capability: str) -> int:
    """Return a compute capability as an SM number, such as 86 for "8.6", or 0 if it is unknown."""
    capability = parse_version(compute_capability)
    return 10 * capability.major + capability.minor


def is_too_old(version: str) -> bool:
    """Return whether a TensorRT-LLM version is before 1.2.0. Its release candidates are."""
    return parse_version(version) < Version("1.2.0")


def package_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def find_program(name: str) -> str | None:
    """Return a program's path. Look beside this Python first: its venv may not be on PATH."""
    found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    return found and os.path.abspath(found)


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmconv"


def visible_gpus() -> list[GPU]:
    """Return the GPUs that a child process will see, in the order of its device numbers."""
    gpus, chosen = _installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return gpus
    visible: list[GPU] = []
    for name in map(str.strip, chosen.split(",")):
        if name.startswith("MIG-"):  # a process can use only one slice
            return visible or list(filter(None, [_mig_slice(name, gpus)]))
        named = [gpu for gpu in gpus if name == gpu.index or (name and gpu.uuid.startswith(name))]
        if len(named) != 1:  # CUDA stops at the first name that is not one GPU's
            break
        visible += named
    return visible


def require_gpus(count: int, purpose: str) -> list[GPU]:
    """Return the visible GPUs. Raise unless the first `count` exist and are supported."""
    gpus = visible_gpus()
    if len(gpus) < count:
        raise MachineError(
            f"{purpose} needs {'an NVIDIA GPU' if count == 1 else f'{count} NVIDIA GPUs'}",
            found=f"nvidia-smi shows {len(gpus) or 'none'}",
            fix="use a machine with enough GPUs; check the driver, CUDA_VISIBLE_DEVICES, "
            "and in Docker --gpus all",
        )
    if old := next((gpu for gpu in gpus[:count] if not gpu.is_supported), None):
        newer = ",".join(gpu.index for gpu in gpus if gpu.is_supported)
        raise MachineError(
            f"TensorRT-LLM does not support the {old.name}",
            found=f"compute capability {old.compute_capability}; TensorRT-LLM needs 8.0",
            fix=f"set CUDA_VISIBLE_DEVICES={newer}" if newer else GET_GPU,
        )
    return gpus


def warn_of_gpu_order() -> None:
    """Warn if a server that the user starts may number the GPUs differently from llmconv."""
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not by_bus and len({gpu.name for gpu in _installed_gpus()}) > 1:
        warn(
            "this machine has GPUs of several kinds, and llmconv numbers them as nvidia-smi does; "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID for the server too, or it may pick another GPU"
        )


def require_trtllm(purpose: str) -> str:
    """Return the installed version of TensorRT-LLM. Raise if it is missing or too old."""
    version = package_version("tensorrt_llm")
    if version is None:
        raise MachineError(f"{purpose} needs TensorRT-LLM, which is not installed", fix=GET_TRTLLM)
    if is_too_old(version):
        raise MachineError(
            f"{purpose} needs TensorRT-LLM 1.2 or later, and this is {version}",
            cause=WHY_NOT_OLDER,
            fix=GET_TRTLLM,
        )
    return version


def require_engine_backend(purpose: str) -> tuple[str, str]:
    """Return TensorRT-LLM's version and the path of trtllm-build. Raise if it has no engines."""
    version, program = require_trtllm(purpose), find_program("trtllm-build")
    installed = Version(version)
    # Early release candidates of 1.3 still have engines, and trtllm-build with them.
    if installed >= Version("1.3.0") or (installed.release >= (1, 3) and not program):
        raise MachineError(
            f"TensorRT-LLM {version} has no engines: 1.3 removed trtllm-build",
            cause="this release serves Hugging Face folders directly, for fewer families",
            fix="check the merged folder with `llmconv validate --merged-dir MERGED_DIR --runtime "
            "trtllm ...`,\nwhich prints the command that serves it; or, for an engine,\n"
            f"pip install 'tensorrt-llm=={TARGET_VERSION}'",
        )
    if program is None:
        raise MachineError(
            f"TensorRT-LLM {version} is here, but trtllm-build is not", fix=GET_TRTLLM
        )
    if installed.release[:2] != Version(TARGET_VERSION).release[:2]:
        warn(f"llmconv is written for TensorRT-LLM {TARGET_VERSION}; {version} is best effort")
    return version, program


def _nvidia_smi(*arguments: str) -> list[str]:
    """Return the lines that nvidia-smi prints, or none if it is missing or fails."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    try:
        return subprocess.run(
            [program, *arguments], capture_output=True, text=True, timeout=60, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _installed_gpus() -> list[GPU]:
    lines = _nvidia_smi(f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits")
    rows = ([field.strip() for field in line.split(",")] for line in lines)
    return [
        GPU(row[0], row[1], row[2], row[3], _mebibytes(row[4]), _mebibytes(row[5]), row[6])
        for row in rows
        if len(row) == 7
    ]


def _mig_slice(name: str, gpus: list[GPU]) -> GPU | None:
    """Return the MIG slice with this UUID. Its memory is in its profile's name, as in 1g.10gb."""
    parent = None
    for line in _nvidia_smi("-L"):
        if line.startswith("GPU"):
            parent = next((gpu for gpu in gpus if f"{gpu.uuid})" in line), None)
        elif parent and f"UUID: {name}" in line and (profile := re.search(r"\S+\.(\d+)gb", line)):
            label, size = f"{parent.name} MIG {profile[0]}", int(profile[1]) << 30
            return replace(parent, uuid=name, name=label, total_bytes=size, free_bytes=None)
    return None


def _mebibytes(field: str) -> int | None:
    return int(field) << 20 if field.isdigit() else None
