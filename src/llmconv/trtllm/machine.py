"""What this machine has: TensorRT-LLM, GPUs, MPI. TensorRT-LLM is never imported to find out."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from llmconv.errors import MachineError
from llmconv.events import warn

TARGET_VERSION = "1.2.1"
GET_TRTLLM = (
    "on Linux with an Ampere or newer GPU, and Python 3.10 or 3.12, run\n"
    f"pip install 'tensorrt-llm=={TARGET_VERSION}'\n"
    f"or use NVIDIA's image nvcr.io/nvidia/tensorrt-llm/release:{TARGET_VERSION}"
)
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
    def has_bfloat16(self) -> bool:
        return release(self.compute_capability) >= (8, 0)


def release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def package_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def find_program(name: str) -> str | None:
    """Look beside this Python first, since its environment may not be on PATH."""
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmconv"


def visible_gpus() -> list[GPU]:
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    query = [program, f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(
            query, capture_output=True, text=True, timeout=60, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = ([field.strip() for field in line.split(",")] for line in output.splitlines())
    gpus = [
        GPU(row[0], row[1], row[2], row[3], _mebibytes(row[4]), _mebibytes(row[5]), row[6])
        for row in rows
        if len(row) == 7
    ]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or chosen.startswith("MIG-"):
        return gpus
    names = [name.strip() for name in chosen.split(",") if name.strip()]
    return [gpu for name in names for gpu in gpus if name == gpu.index or gpu.uuid.startswith(name)]


def require_gpus(count: int, purpose: str) -> list[GPU]:
    gpus = visible_gpus()
    if len(gpus) < count:
        raise MachineError(
            f"{purpose} needs {'an NVIDIA GPU' if count == 1 else f'{count} NVIDIA GPUs'}",
            found=f"nvidia-smi shows {len(gpus) or 'none'}",
            fix="use a machine that has enough; check the driver, CUDA_VISIBLE_DEVICES, "
            "and in Docker --gpus all",
        )
    return gpus


def require_trtllm(purpose: str) -> str:
    version = package_version("tensorrt_llm")
    if version is None:
        raise MachineError(f"{purpose} needs TensorRT-LLM, which is not installed", fix=GET_TRTLLM)
    return version


def require_engine_backend(purpose: str) -> tuple[str, str]:
    """The version of a TensorRT-LLM that has engines, and the path of its trtllm-build."""
    version, program = require_trtllm(purpose), find_program("trtllm-build")
    # Early 1.3 candidates still have engines, so for those the program decides.
    if release(version) >= (1, 3) and not (program and re.match(r"1\.3\.0(rc|\.dev)", version)):
        raise MachineError(
            f"TensorRT-LLM {version} has no engines: 1.3 removed trtllm-build",
            cause="it serves Hugging Face folders directly, but not Falcon, GPT-J, "
            "GPT-2, OPT or NeoX",
            fix="serve the merged folder with `trtllm-serve MERGED_DIR`, and check it with\n"
            "`llmconv validate --merged-dir MERGED_DIR --runtime trtllm ...`; or, for an engine,\n"
            f"pip install 'tensorrt-llm=={TARGET_VERSION}'",
        )
    if release(version) < (0, 21):
        raise MachineError(f"TensorRT-LLM {version} is older than 0.21", fix=GET_TRTLLM)
    if program is None:
        raise MachineError(
            f"TensorRT-LLM {version} is here, but trtllm-build is not", fix=GET_TRTLLM
        )
    if release(version) != release(TARGET_VERSION):
        warn(f"llmconv is written for TensorRT-LLM {TARGET_VERSION}; {version} is best effort")
    return version, program


def _mebibytes(field: str) -> int | None:
    return int(field) << 20 if field.isdigit() else None
