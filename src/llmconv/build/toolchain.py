"""Check that this machine can build a planned engine."""

import re
from dataclasses import dataclass
from pathlib import Path

from llmconv.build.flags import check_against_help
from llmconv.build.plan import BuildPlan, for_gpu
from llmconv.errors import MachineError
from llmconv.events import warn
from llmconv.text import byte_size, counted
from llmconv.trtllm.log import output_of
from llmconv.trtllm.machine import (
    GPU,
    cache_dir,
    package_version,
    require_engine_backend,
    require_gpus,
    warn_of_gpu_order,
)
from llmconv.trtllm.memory import CACHE_SHARE

_FIND_A_LAYOUT = "`llmconv inspect MODEL --gpu NAME` shows what fits"


@dataclass(frozen=True)
class Toolchain:
    program: str
    version: str
    tensorrt_version: str
    gpu: GPU

    @property
    def timing_cache(self) -> Path:
        """The cache's path. TensorRT accepts only a cache from the same version and GPU model."""
        key = f"{self.version}-{self.tensorrt_version}-{self.gpu.name}-sm{self.gpu.sm}"
        return cache_dir() / ("timing-" + re.sub(r"[^\w.]+", "-", key) + ".cache")


def check_machine(plan: BuildPlan) -> tuple[Toolchain, BuildPlan]:
    """Check TensorRT-LLM and the GPU. Return the tools, and the plan adjusted to that GPU."""
    version, program = require_engine_backend("building an engine")
    help_text = output_of("trtllm-build", [program, "--help"], "trtllm-build --help")
    check_against_help(plan.flags, help_text, version)
    gpus = require_gpus(1, "building an engine")
    gpu = gpus[0]
    warn_of_gpu_order()
    plan = for_gpu(plan, gpu.name, gpu.sm)
    if gpu.total_bytes:
        _check_memory(plan, gpu, gpu.total_bytes)
    if len(gpus) < (ranks := plan.config.mapping.world_size):
        warn(f"this machine can build the engine, but running it takes {ranks} GPUs")
    return Toolchain(program, version, package_version("tensorrt") or "", gpu), plan


def _check_memory(plan: BuildPlan, gpu: GPU, memory: int) -> None:
    limits, available = plan.limits, f"{byte_size(memory)} of memory"
    if plan.weight_bytes > memory:
        raise MachineError(
            f"one rank's weights do not fit in the {gpu.name}",
            found=f"{byte_size(plan.weight_bytes)} of weights, {available}",
            fix="convert again with a larger --tp-size, or with --quantize; " + _FIND_A_LAYOUT,
        )
    if plan.is_unfused and plan.weight_bytes + plan.attention_bytes > memory:
        raise MachineError(
            f"unfused attention does not fit in the {gpu.name}",
            found=f"{byte_size(plan.attention_bytes)} for attention, "
            f"{byte_size(plan.weight_bytes)} of weights, {available}",
            cause="unfused attention holds every score of a full batch of the longest prompts",
            fix="lower --max-input-len (memory grows with its square) or --max-batch-size",
        )
    # Activations count as nothing here, so no estimate of them can refuse an engine that would run.
    if (needed := plan.kv_cache.bytes_to_start) > CACHE_SHARE * (memory - plan.fixed_bytes):
        raise MachineError(
            f"one sequence of {limits.max_seq_len} tokens does not fit in the {gpu.name}",
            found=f"{byte_size(needed)} of KV cache, {byte_size(plan.fixed_bytes)} for the weights "
            f"and the rest, {available}",
            cause="the server would not start",
            fix="lower --max-seq-len, or convert again with a larger --tp-size or with --quantize; "
            + _FIND_A_LAYOUT,
        )
    tokens = plan.kv_cache.tokens_in(memory, plan.fixed_bytes)
    if (sequences := tokens // limits.max_seq_len) < limits.max_batch_size:
        outcome = "so the others would wait" if sequences else "so the server may not start"
        warn(
            f"a batch of {limits.max_batch_size} cannot fit: on the {gpu.name} the KV cache holds "
            f"about {counted(tokens, 'token')}, or {counted(sequences, 'sequence')} of "
            f"{limits.max_seq_len}, {outcome}; lower --max-seq-len or --max-batch-size, or use "
            f"more GPUs or quantization. {_FIND_A_LAYOUT}"
        )
    if gpu.free_bytes and gpu.free_bytes < plan.gpu_bytes <= memory:
        warn(
            f"each rank needs at least {byte_size(plan.gpu_bytes)} to run, and the {gpu.name} has "
            f"{byte_size(gpu.free_bytes)} free"
        )
