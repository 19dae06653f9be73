"""Run trtllm-build, and publish the engine only if it is complete."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from llmconv.build.plan import BuildPlan
from llmconv.build.toolchain import Toolchain
from llmconv.errors import LlmconvError, RunError
from llmconv.events import note, task, warn
from llmconv.files.documents import json_bytes
from llmconv.files.folders import local_folder
from llmconv.store.manifest import Provenance
from llmconv.store.output import Destination, Staging, staged, write_whole_file
from llmconv.text import byte_size
from llmconv.trtllm.checkpoint import CONVERT_AGAIN, Checkpoint, is_redundant
from llmconv.trtllm.engine import SERVE_OPTIONS, engine_files, open_engine, serve_options
from llmconv.trtllm.log import UNFUSED, explain
from llmconv.trtllm.machine import TARGET_VERSION, cache_dir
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
    for_serving: Mapping[str, bytes],
    destination: Destination,
    provenance: Provenance,
    timeout: float | None,
) -> list[str]:
    """Build and publish the engine, and return the command that ran.

    `for_serving` holds extra files for the engine's folder, such as the tokenizer.
    """
    ranks = plan.config.mapping.world_size
    gpu, shared_cache = tools.gpu, tools.timing_cache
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
        status = _run(arguments, log, plan, timeout)
        expected = [staging.path / name for name in ("config.json", *engine_files(ranks))]
        if status != 0 or not all(path.is_file() and path.stat().st_size for path in expected):
            raise explain("trtllm-build", status, log)
        _refuse_dropped_weights(log, is_ours=checkpoint.manifest is not None)
        if new_cache.exists():
            with suppress(LlmconvError):  # a read-only home only makes the next build slower
                write_whole_file(shared_cache, new_cache.read_bytes())
            new_cache.unlink()
        for name, data in for_serving.items():  # written last, so trtllm-build never sees them
            staging.write(name, data)
        built = open_engine(local_folder(staging.path))  # trtllm-build may have changed a flag
        if options := serve_options(built.config, built.build, plan.windows).stated:
            text = yaml.safe_dump(options, default_flow_style=None)
            staging.write(SERVE_OPTIONS, text.encode())
        shutil.copyfile(log, staging.path / LOG)
        manifest = provenance.manifest(
            staging.path,
            versions={"tensorrt_llm": tools.version, "tensorrt": tools.tensorrt_version},
            gpu={
                "name": gpu.name,
                "compute_capability": gpu.compute_capability,
                "driver": gpu.driver,
                "memory": str(gpu.total_bytes or ""),
            },
            attention_windows=plan.windows,
            weights_precision=_precision(checkpoint),
        )
        staging.publish(manifest)
        log.unlink()
    return arguments


def crashes_trtllm_build(checkpoint: Checkpoint) -> bool:
    """Return whether the config has runtime_defaults.

    TensorRT-LLM turns that key into a C++ object, and then fails to copy its own config.
    """
    return bool(checkpoint.folder.json("config.json").get("runtime_defaults"))


@contextmanager
def _buildable(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield a folder that trtllm-build can read: the checkpoint, or links and a patched config."""
    root = checkpoint.folder.path("config.json").parent
    if not crashes_trtllm_build(checkpoint):
        yield root
        return
    config = checkpoint.folder.json("config.json")
    del config["runtime_defaults"]
    if checkpoint.config.windows:
        config["llmconv_attention_windows"] = checkpoint.config.windows
    with tempfile.TemporaryDirectory(prefix="llmconv-") as view:
        for name in checkpoint.folder.names - {"config.json"}:
            (Path(view) / name).symlink_to((root / name).resolve())
        (Path(view) / "config.json").write_bytes(json_bytes(config))
        yield Path(view)


def _run(arguments: list[str], log: Path, plan: BuildPlan, timeout: float | None) -> int | None:
    ranks, expects_fusion = plan.config.mapping.world_size, not plan.is_unfused
    started = finished = 0
    with task("building", ranks) as advance:

        def follow(line: str) -> None:
            nonlocal started, finished, expects_fusion
            if UNFUSED in line and expects_fusion:
                expects_fusion = False
                _lost_fusion(plan, line, log)
            elif "Build TensorRT engine" in line and started < ranks:
                started += 1
                note(f"rank {started} of {ranks}: TensorRT is building, which is the long step")
            elif (
                "Total time of building" in line and "all engines" not in line and finished < ranks
            ):
                finished += 1
                note(f"rank {finished} of {ranks}: built")
                advance(1)

        (level,) = plan.settings.get("--log_level", ["info"])[-1:]
        return run_logged(arguments, log, timeout, follow, level)


def _lost_fusion(plan: BuildPlan, line: str, log: Path) -> None:
    if window := plan.outgrown_window:
        raise RunError(
            f"trtllm-build has no fused attention for this model here; the full log is {log}",
            found=line[:300],
            cause="prompts would then ignore the model's attention windows, "
            "so the engine would be wrong",
            fix=f"build on another GPU, or with --max-input-len {window} -- --context_fmha disable",
        )
    warn(
        "trtllm-build has no fused attention for this model here, so each rank will reserve "
        f"{byte_size(plan.attention_bytes)} more; build with -- --context_fmha disable, "
        "which lowers the default limits and makes the server enforce them"
    )


def _log_path(staging: Staging) -> Path:
    """Return a path for the log outside the staged folder, so that it survives a failure."""
    output = staging.destination.path
    folder = output.parent if os.access(output.parent, os.W_OK) else cache_dir()
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{output.name}.{LOG}"


def _refuse_dropped_weights(log: Path, is_ours: bool) -> None:
    """Refuse an engine whose build log shows that tensors were dropped or cast.

    Other converters' checkpoints may have redundant tables that are dropped and scales that are
    cast.
    """
    for line in log.read_text(errors="replace").splitlines():
        names = re.findall(r"'([^']+)'", line)
        is_harmless = not is_ours and names and all(map(is_redundant, names))
        is_dropped = any(sign in line for sign in _DROPPED) and not is_harmless
        if is_dropped or (is_ours and _MISCAST in line):
            raise RunError(
                f"trtllm-build did not use the weights as they were written; the full log is {log}",
                found=line[:300],
                cause="this TensorRT-LLM reads the checkpoint differently, "
                "so the engine would be wrong",
                fix=f"use TensorRT-LLM {TARGET_VERSION}; if you do, report this with the log"
                if is_ours
                else CONVERT_AGAIN,
            )


def _precision(checkpoint: Checkpoint) -> str | None:
    from llmconv.weights.precision import effective_precision  # a dry run needs no numpy

    quantized = checkpoint.config.quantization.quant_algo
    folded = r"\.qkv\." if checkpoint.graph.qk_norm else ""  # rescaled, so rounded a second time
    return None if quantized else effective_precision(checkpoint.ranks, folded)
