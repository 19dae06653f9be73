"""llmconv build."""

from dataclasses import asdict
from pathlib import Path

from llmconv.artifact import Destination
from llmconv.build.flags import warn_of_unknown_flags
from llmconv.build.plan import check_checkpoint, plan_build
from llmconv.build.run import LOG, TIMING_CACHE, build_engine
from llmconv.build.toolchain import check_machine
from llmconv.checkpoint.folder import open_checkpoint
from llmconv.engine import OWN_TOKENIZER, open_engine
from llmconv.events import note, warn
from llmconv.folders import Folder, local_folder
from llmconv.manifest import Input, Manifest, Provenance
from llmconv.options import BuildOptions, require_positive
from llmconv.results import BuildResult
from llmconv.text import byte_size, command


def provenance(checkpoint: Folder, options: BuildOptions) -> Provenance:
    return Provenance("engine", (Input.of("checkpoint", checkpoint),), asdict(options))


def run_build(
    checkpoint_dir: Path,
    output: Path,
    options: BuildOptions,
    force: bool,
    dry_run: bool = False,
    timeout: float | None = None,
) -> BuildResult:
    require_positive(timeout=timeout)
    origin = provenance(local_folder(checkpoint_dir), options)
    checkpoint = open_checkpoint(origin.inputs[0].folder)
    check_checkpoint(checkpoint)
    sizes = (sum(info.nbytes for info in rank.tensors.values()) for rank in checkpoint.ranks)
    plan = plan_build(checkpoint.config, options, max(sizes))
    destination = Destination(output, force, origin.inputs)
    note(f"each rank needs about {byte_size(plan.gpu_bytes)} of GPU memory, plus activations")

    flags, tokenizer = _reference(checkpoint.manifest)
    serve = None
    if dry_run:
        warn_of_unknown_flags(plan.flags)
        if plan.windows:
            warn(
                "trtllm-build may fail on the runtime_defaults in this config.json; "
                "`llmconv build` hides that key from it"
            )
        cache = {"--output_timing_cache": [str(output / TIMING_CACHE)]}
        arguments = plan.command("trtllm-build", checkpoint_dir, output, cache)
    else:
        destination.check()
        tools = check_machine(plan)
        arguments = build_engine(checkpoint, plan, tools, destination, origin, timeout)
        serve = open_engine(local_folder(output)).serve_command(tokenizer)
        if "--adapter-dir" in flags:
            note(OWN_TOKENIZER)
    return BuildResult(
        output_dir=output,
        dry_run=dry_run,
        command=tuple(arguments),
        **asdict(plan.limits),
        gpu_bytes_per_rank=plan.gpu_bytes,
        attention_windows=tuple(plan.windows) if plan.windows else None,
        log=None if dry_run else output / LOG,
        serve_command=serve,
        next_command=command("llmconv", "validate", *flags, "--engine-dir", output),
    )


def _reference(manifest: Manifest | None) -> tuple[list[str], str]:
    """The flags that name the model which a checkpoint was made from, and that model."""
    model = manifest and manifest.origin("model")
    if not manifest or not model:
        return ["--model-dir", "HF_MODEL"], "HF_MODEL"
    return manifest.input_flags(), model.location
