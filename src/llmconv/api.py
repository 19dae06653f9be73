"""Each command as a function. Their work is imported on first use, so that start-up stays short.

A model or adapter given as a `str` may be a folder or a Hub id; a `Path` is always a folder.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmconv.options import (
    BuildOptions,
    Inputs,
    Layout,
    Location,
    Overrides,
    ValidateOptions,
    several,
)
from llmconv.results import (
    BuildResult,
    ConvertResult,
    DoctorResult,
    GoldenResult,
    InspectResult,
    MergeResult,
    RunResult,
    ValidationResult,
)


def merge(
    *,
    adapter_dir: Location | Sequence[Location],
    model_dir: Location | None = None,
    output_dir: Location = "merged-bf16",
    dtype: str = "bfloat16",
    revision: str | None = None,
    adapter_revision: str | None = None,
    threads: int | None = None,
    force: bool = False,
) -> MergeResult:
    """Merge adapters, in order, into a float base, and write a complete Hugging Face folder."""
    from llmconv.commands.merge import run_merge

    inputs = Inputs(model_dir, several(adapter_dir), revision, adapter_revision)
    return run_merge(inputs, Path(output_dir), dtype, force, threads)


def convert(
    *,
    model_dir: Location,
    adapter_dir: Location | Sequence[Location] | None = None,
    output_dir: Location = "trt_ckpt",
    dtype: str = "auto",
    tp_size: int = 1,
    pp_size: int = 1,
    use_parallel_embedding: bool = False,
    embedding_sharding_dim: int = 0,
    revision: str | None = None,
    adapter_revision: str | None = None,
    dry_run: bool = False,
    mpi: bool = False,
    threads: int | None = None,
    force: bool = False,
) -> ConvertResult:
    """Write a TensorRT-LLM checkpoint, merging any adapters on the way."""
    from llmconv.commands.convert import run_convert

    inputs = Inputs(model_dir, several(adapter_dir), revision, adapter_revision)
    layout = Layout(tp_size, pp_size, use_parallel_embedding, embedding_sharding_dim)
    return run_convert(inputs, Path(output_dir), dtype, layout, force, dry_run, mpi, threads)


def build(
    *,
    checkpoint_dir: Location = "trt_ckpt",
    output_dir: Location = "trt_engine",
    max_batch_size: int | None = None,
    max_input_len: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
    gather_context_logits: bool = False,
    extra_args: Sequence[str] = (),
    timeout: float | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> BuildResult:
    """Check a checkpoint and this machine, then run trtllm-build. `extra_args` are passed on."""
    from llmconv.commands.build import run_build

    limits = (max_batch_size, max_input_len, max_seq_len, max_num_tokens)
    options = BuildOptions(*limits, gather_context_logits, tuple(extra_args))
    return run_build(Path(checkpoint_dir), Path(output_dir), options, force, dry_run, timeout)


def golden(
    *,
    model_dir: Location,
    output: Location,
    adapter_dir: Location | Sequence[Location] | None = None,
    prompts: Location | None = None,
    device: str = "cpu",
    revision: str | None = None,
    adapter_revision: str | None = None,
    force: bool = False,
) -> GoldenResult:
    """Record the reference's outputs and noise, so that `validate` needs no Hugging Face model."""
    from llmconv.commands.golden import run_golden

    inputs = Inputs(model_dir, several(adapter_dir), revision, adapter_revision)
    return run_golden(inputs, Path(output), _path(prompts), device, force)


def validate(
    *,
    model_dir: Location | None = None,
    adapter_dir: Location | Sequence[Location] | None = None,
    golden: Location | None = None,
    merged_dir: Location | None = None,
    checkpoint_dir: Location | None = None,
    engine_dir: Location | None = None,
    prompts: Location | None = None,
    report: Location | Sequence[Location] | None = None,
    device: str = "cpu",
    runtime: str = "transformers",
    tp_size: int = 1,
    timeout: float = 1800,
    max_kl: float | None = None,
    max_logit_error: float | None = None,
    min_top1: float | None = None,
    max_hidden_error: float | None = None,
    revision: str | None = None,
    adapter_revision: str | None = None,
) -> ValidationResult:
    """Compare one subject with one reference. A mismatch is returned, not raised."""
    from llmconv.commands.validate import run_validate

    options = ValidateOptions(
        prompts=_path(prompts),
        reports=tuple(map(Path, several(report))),
        device=device,
        runtime=runtime,
        tp_size=tp_size,
        timeout=timeout,
        overrides=Overrides(max_kl, max_logit_error, min_top1, max_hidden_error),
    )
    inputs = Inputs(model_dir, several(adapter_dir), revision, adapter_revision)
    subjects = {"merged": merged_dir, "checkpoint": checkpoint_dir, "engine": engine_dir}
    return run_validate(inputs, _path(golden), subjects, options)


def inspect(
    path: Location, *, revision: str | None = None, gpu_memory: float | None = None
) -> InspectResult:
    """Describe a model, adapter, checkpoint or engine from its headers. `gpu_memory` is in GiB."""
    from llmconv.commands.inspect import run_inspect

    return run_inspect(path, revision, gpu_memory)


def doctor() -> DoctorResult:
    """Say which stages this machine can run, and how to get the rest."""
    from llmconv.commands.doctor import run_doctor

    return run_doctor()


def run(
    recipe: Location,
    *,
    overrides: Mapping[str, object] | None = None,
    until: str | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> RunResult:
    """Run a recipe's stages, skipping those that are up to date. `overrides` has dotted keys."""
    from llmconv.recipe.runner import run_recipe

    return run_recipe(Path(recipe), overrides or {}, until, dry_run, force)


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(os.path.expanduser(location))
