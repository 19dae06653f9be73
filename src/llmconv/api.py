"""Each command as a typed function. options.py declares and documents the arguments.

Each function imports its work when it is called, so that start-up stays short.
"""

import inspect as _inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from llmconv import options, results
from llmconv.option_types import Options

Location = str | os.PathLike[str]  # a `str` may be a Hub id; a `Path` is always on disk
F = TypeVar("F", bound=Callable[..., object])


def _documented(declarations: type[Options]) -> Callable[[F], F]:
    """Add each option's help to a function's docstring."""

    def extend(function: F) -> F:
        lines = [f"    {option.name}: {option.help}" for option in declarations.declared()]
        function.__doc__ = "\n".join([_inspect.getdoc(function) or "", "", "Args:", *lines])
        return function

    return extend


@_documented(options.MergeOptions)
def merge(
    *,
    adapter_dir: Location | Sequence[Location] | None = None,
    model_dir: Location | None = None,
    output_dir: Location | None = None,
    dtype: str = "auto",
    quantize: str | None = None,
    runtime: str | None = None,
    group_size: int | None = None,
    kv_cache_dtype: str | None = None,
    calibration: Location | None = None,
    calibration_columns: str | Sequence[str] | None = None,
    device: str = "cpu",
    revision: str | None = None,
    adapter_revision: str | Sequence[str] | None = None,
    trained_on: str | None = None,
    dry_run: bool = False,
    threads: int | None = None,
    force: bool = False,
) -> results.MergeResult:
    """Merge adapters, in order, into a float base, and write a folder, in floats or quantized."""
    given = options.MergeOptions(**locals())
    from llmconv.commands.merge import MergeJob

    return MergeJob(given).execute()


@_documented(options.ConvertOptions)
def convert(
    *,
    model_dir: Location | None = None,
    adapter_dir: Location | Sequence[Location] | None = None,
    output_dir: Location = "trt_ckpt",
    dtype: str = "auto",
    tp_size: int = 1,
    pp_size: int = 1,
    moe_tp_size: int | None = None,
    moe_ep_size: int | None = None,
    use_parallel_embedding: bool = False,
    embedding_sharding_dim: int = 0,
    quantize: str | None = None,
    group_size: int | None = None,
    kv_cache_dtype: str | None = None,
    calibration: Location | None = None,
    calibration_columns: str | Sequence[str] | None = None,
    device: str = "cpu",
    revision: str | None = None,
    adapter_revision: str | Sequence[str] | None = None,
    trained_on: str | None = None,
    dry_run: bool = False,
    mpi: bool = False,
    threads: int | None = None,
    force: bool = False,
) -> results.ConvertResult:
    """Write a TensorRT-LLM checkpoint, merging any adapters on the way."""
    given = options.ConvertOptions(**locals())
    from llmconv.commands.convert import convert_in_group

    return convert_in_group(given)


@_documented(options.CompareOptions)
def compare(
    *,
    model_dir: Location | None = None,
    adapter_dir: Location | Sequence[Location] | None = None,
    group_size: int | None = None,
    calibration: Location | None = None,
    calibration_columns: str | Sequence[str] | None = None,
    gpu: str | None = None,
    prompts: Location | None = None,
    prompts_columns: str | Sequence[str] | None = None,
    device: str = "cpu",
    no_cache: bool = False,
    revision: str | None = None,
    adapter_revision: str | Sequence[str] | None = None,
    trained_on: str | None = None,
) -> results.CompareResult:
    """Measure what each quantization scheme would cost this model. It leaves no output folder."""
    given = options.CompareOptions(**locals())
    from llmconv.commands.compare import CompareJob

    return CompareJob(given).run()


@_documented(options.ExportLoraOptions)
def export_lora(
    *,
    checkpoint_dir: Location = "trt_ckpt",
    adapter_dir: Location | Sequence[Location] | None = None,
    output_dir: Location = "trt_lora",
    triton: bool = False,
    model_dir: Location | None = None,
    revision: str | None = None,
    adapter_revision: str | Sequence[str] | None = None,
    force: bool = False,
) -> results.ExportLoraResult:
    """Write each adapter in the form that TensorRT-LLM applies rightly to this checkpoint."""
    given = options.ExportLoraOptions(**locals())
    from llmconv.commands.export_lora import export_adapters

    return export_adapters(given)


@_documented(options.BuildOptions)
def build(
    *,
    checkpoint_dir: Location = "trt_ckpt",
    output_dir: Location = "trt_engine",
    max_batch_size: int | None = None,
    max_input_len: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
    gather_context_logits: bool = False,
    lora_dir: Location | Sequence[Location] | None = None,
    extra_args: Sequence[str] = (),
    timeout: float | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> results.BuildResult:
    """Check a checkpoint and this machine, then run trtllm-build. A dry run needs no GPU."""
    given = options.BuildOptions(**locals())
    from llmconv.commands.build import BuildJob

    return BuildJob(given).execute()


@_documented(options.ExportTritonOptions)
def export_triton(
    *,
    engine_dir: Location = "trt_engine",
    output_dir: Location = "triton_repo",
    engine_path: Location | None = None,
    gpu_memory: float | None = None,
    force: bool = False,
) -> results.ExportTritonResult:
    """Write a Triton model repository that serves this engine. It needs no GPU."""
    given = options.ExportTritonOptions(**locals())
    from llmconv.commands.export_triton import ExportTritonJob

    return ExportTritonJob(given).run()


@_documented(options.GoldenOptions)
def golden(
    *,
    output: Location,
    model_dir: Location | None = None,
    adapter_dir: Location | Sequence[Location] | None = None,
    prompts: Location | None = None,
    prompts_columns: str | Sequence[str] | None = None,
    device: str = "cpu",
    no_cache: bool = False,
    revision: str | None = None,
    adapter_revision: str | Sequence[str] | None = None,
    trained_on: str | None = None,
    force: bool = False,
) -> results.GoldenResult:
    """Record the reference's outputs and noise, so that `validate` needs no Hugging Face model."""
    given = options.GoldenOptions(**locals())
    from llmconv.commands.golden import GoldenJob

    return GoldenJob(given).run()


@_documented(options.ValidateOptions)
def validate(
    *,
    model_dir: Location | None = None,
    adapter_dir: Location | Sequence[Location] | None = None,
    golden: Location | None = None,
    merged_dir: Location | None = None,
    checkpoint_dir: Location | None = None,
    engine_dir: Location | None = None,
    lora_dir: Location | None = None,
    url: str | None = None,
    served_model: str | None = None,
    served_dir: Location | None = None,
    concurrency: int | None = None,
    prompts: Location | None = None,
    prompts_columns: str | Sequence[str] | None = None,
    report: Location | Sequence[Location] | None = None,
    device: str = "cpu",
    no_cache: bool = False,
    runtime: str = "transformers",
    tp_size: int = 1,
    timeout: float = 1800,
    max_kl: float | None = None,
    max_logit_error: float | None = None,
    min_top1: float | None = None,
    max_hidden_error: float | None = None,
    revision: str | None = None,
    adapter_revision: str | Sequence[str] | None = None,
    trained_on: str | None = None,
) -> results.ValidationResult:
    """Compare one subject with one reference. A mismatch is returned, not raised."""
    arguments = dict(locals())
    from llmconv.commands.validate import validate_with

    return validate_with(arguments)


@_documented(options.InspectOptions)
def inspect(
    path: Location,
    *,
    revision: str | None = None,
    gpu_memory: float | None = None,
    gpu: str | None = None,
    max_seq_len: int | None = None,
    concurrency: int | None = None,
) -> results.InspectResult:
    """Describe a model, adapter, checkpoint or engine from its headers."""
    given = options.InspectOptions(**locals())
    from llmconv.commands.inspect import inspect_folder

    return inspect_folder(given)


def doctor() -> results.DoctorResult:
    """Say which stages this machine can run, and how to get the rest."""
    from llmconv.commands.doctor import examine_machine

    return examine_machine()


@_documented(options.RunOptions)
def run(
    recipe: Location,
    *,
    overrides: Mapping[str, object] | None = None,
    until: str | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> results.RunResult:
    """Run a recipe's stages, skipping those that are up to date."""
    arguments = dict(locals())
    from llmconv.recipe.runner import run_with

    return run_with(arguments)
