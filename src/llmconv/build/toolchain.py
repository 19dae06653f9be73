"""Checks that this machine can build a plan."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from llmconv.build.flags import check_against_help
from llmconv.build.plan import BuildPlan
from llmconv.errors import MachineError
from llmconv.events import warn
from llmconv.text import byte_size
from llmconv.trtllm.log import explain
from llmconv.trtllm.machine import GPU, require_engine_backend, require_gpus
from llmconv.trtllm.process import run_logged

_HELP_SECONDS = 600  # it imports all of TensorRT-LLM first


@dataclass(frozen=True)
class Toolchain:
    program: str
    version: str
    gpu: GPU


def check_machine(plan: BuildPlan) -> Toolchain:
    version, program = require_engine_backend("building an engine")
    check_against_help(plan.flags, _help(program), version)
    gpus = require_gpus(1, "building an engine")
    gpu = gpus[0]
    if plan.config.dtype == "bfloat16" and not gpu.has_bfloat16:
        raise MachineError(
            f"the {gpu.name} has no bfloat16",
            found=f"compute capability {gpu.compute_capability}; bfloat16 needs 8.0",
            fix="convert again with --dtype float16, or use an Ampere or newer GPU",
        )
    if gpu.total_bytes and plan.weight_bytes > gpu.total_bytes:
        raise MachineError(
            f"one rank's weights do not fit in the {gpu.name}",
            found=f"{byte_size(plan.weight_bytes)} of weights, "
            f"{byte_size(gpu.total_bytes)} of memory",
            fix="convert again with a larger --tp-size or --pp-size; `llmconv inspect MODEL "
            "--gpu-memory GB` finds the smallest",
        )
    if gpu.free_bytes and plan.gpu_bytes > gpu.free_bytes:
        warn(
            f"each rank needs at least {byte_size(plan.gpu_bytes)} to run, and the {gpu.name} has "
            f"{byte_size(gpu.free_bytes)} free"
        )
    if len(gpus) < (ranks := plan.config.mapping.world_size):
        warn(f"this machine can build the engine, but running it takes {ranks} GPUs")
    return Toolchain(program, version, gpu)


def _help(program: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch) / "help.log"
        status = run_logged([program, "--help"], log, _HELP_SECONDS)
        if status != 0:
            failure = explain("trtllm-build", status, log)
            raise MachineError(
                "trtllm-build is installed, but does not start",
                found=failure.found,
                cause=failure.cause,
                fix=failure.fix
                if failure.cause
                else "run `trtllm-build --help` to see all it says",
            )
        return log.read_text(errors="replace")
