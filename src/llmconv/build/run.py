"""Runs trtllm-build, and publishes the engine only if all of it is there."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmconv.build.plan import BuildPlan
from llmconv.build.toolchain import Toolchain
from llmconv.errors import LlmconvError, RunError
from llmconv.events import note, task
from llmconv.files.documents import json_bytes
from llmconv.store.manifest import Provenance
from llmconv.store.output import Destination, Staging, staged, write_whole_file
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.engine import SERVE_OPTIONS, engine_files
from llmconv.trtllm.log import explain
from llmconv.trtllm.machine import TARGET_VERSION, cache_dir, package_version
from llmconv.trtllm.process import run_logged

LOG = "build.log"
TIMING_CACHE = "timing.cache"

# Log lines which show that TensorRT-LLM dropped a tensor, or misread its dtype.
_DROPPED = ("Provided but not required tensors", "Provided but not expected tensors")
_MISCAST = "Parameter was initialized as"


def build_engine(
    checkpoint: Checkpoint,
    plan: BuildPlan,
    tools: Toolchain,
    destination: Destination,
    provenance: Provenance,
    timeout: float | None,
) -> list[str]:
    """Returns the command that ran."""
    ranks = plan.config.mapping.world_size
    gpu = tools.gpu
    shared_cache = cache_dir() / f"timing-{tools.version}-sm{gpu.compute_capability}.cache"
    with (
        staged(destination, plan.weight_bytes * ranks) as staging,
        _buildable(checkpoint) as source,
    ):
        new_cache, log = staging.path / TIMING_CACHE, _log_path(staging)
        caches = {
            "--input_timing_cache": [str(shared_cache)],
            "--output_timing_cache": [str(new_cache)],
        }
        arguments = plan.command(tools.program, source, staging.path, caches)
        note(f"running trtllm-build {tools.version} on the {gpu.name}; the log is {log}")
        status = _run(arguments, log, ranks, timeout)
        expected = [staging.path / name for name in ("config.json", *engine_files(ranks))]
        if status != 0 or not all(path.is_file() and path.stat().st_size for path in expected):
            raise explain("trtllm-build", status, log)
        if checkpoint.manifest:
            _refuse_dropped_weights(log)
        if new_cache.exists():
            with suppress(LlmconvError):  # a read-only home only makes the next build slower
                write_whole_file(shared_cache, new_cache.read_bytes())
            new_cache.unlink()
        if plan.windows:
            options = f"kv_cache_config:\n  max_attention_window: {plan.windows}\n"
            staging.write(SERVE_OPTIONS, options.encode())
        shutil.copyfile(log, staging.path / LOG)
        manifest = provenance.manifest(
            staging.path,
            versions={"tensorrt_llm": tools.version, "tensorrt": package_version("tensorrt") or ""},
            gpu={
                "name": gpu.name,
                "compute_capability": gpu.compute_capability,
                "driver": gpu.driver,
            },
            attention_windows=plan.windows,
            weights_precision=_precision(checkpoint),
        )
        staging.publish(manifest)
        log.unlink()
    return arguments


@contextmanager
def _buildable(checkpoint: Checkpoint) -> Iterator[Path]:
    """The checkpoint, or a view of it without runtime_defaults.

    TensorRT-LLM turns that key into a C++ object, and then fails to copy its own config
    (NVIDIA/TensorRT-LLM issue 2912). The engine's manifest and serve.yaml keep the windows.
    """
    root, config = (
        checkpoint.folder.path("config.json").parent,
        checkpoint.folder.json("config.json"),
    )
    if not config.pop("runtime_defaults", None):
        yield root
        return
    with tempfile.TemporaryDirectory(prefix="llmconv-") as view:
        for name in checkpoint.folder.names - {"config.json"}:
            (Path(view) / name).symlink_to((root / name).resolve())
        (Path(view) / "config.json").write_bytes(json_bytes(config))
        yield Path(view)


def _run(arguments: list[str], log: Path, ranks: int, timeout: float | None) -> int | None:
    started = finished = 0
    with task("building", ranks) as advance:

        def follow(line: str) -> None:
            nonlocal started, finished
            if "Build TensorRT engine" in line and started < ranks:
                started += 1
                note(f"rank {started} of {ranks}: TensorRT is building, which is the long step")
            elif (
                "Total time of building" in line and "all engines" not in line and finished < ranks
            ):
                finished += 1
                note(f"rank {finished} of {ranks}: built")
                advance(1)

        # This variable overrides --log_level, and could hide the warnings that we act on.
        level = {} if "--log_level" in arguments else {"TLLM_LOG_LEVEL": "info"}
        return run_logged(arguments, log, timeout, follow, level)


def _log_path(staging: Staging) -> Path:
    """Outside the staged folder, so that it outlives a failure."""
    output = staging.destination.path
    folder = output.parent if os.access(output.parent, os.W_OK) else cache_dir()
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{output.name}.{LOG}"


def _refuse_dropped_weights(log: Path) -> None:
    for line in log.read_text(errors="replace").splitlines():
        if any(sign in line for sign in (*_DROPPED, _MISCAST)):
            raise RunError(
                f"trtllm-build did not use the weights as they were written; the full log is {log}",
                found=line[:300],
                cause="this TensorRT-LLM reads the checkpoint differently, "
                "so the engine would be wrong",
                fix=f"use TensorRT-LLM {TARGET_VERSION}; if you do, report this with the log",
            )


def _precision(checkpoint: Checkpoint) -> str | None:
    from llmconv.weights.precision import effective_precision  # a dry run needs no numpy

    quantized = checkpoint.config.quantization.quant_algo
    folded = r"\.qkv\." if checkpoint.graph.qk_norm else ""  # they are scaled, and rounded again
    return None if quantized else effective_precision(checkpoint.ranks, folded)
