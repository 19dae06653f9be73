"""Each stage of a recipe: reused if its manifest has the same key, and run otherwise."""

from dataclasses import asdict, dataclass
from pathlib import Path

from llmconv.artifact import write_whole_file
from llmconv.commands import build, convert, merge
from llmconv.commands.sources import Sources, locate
from llmconv.documents import json_bytes, read_json
from llmconv.errors import InputError
from llmconv.events import Silent, listening
from llmconv.folders import local_folder
from llmconv.machine import package_version, visible_gpus
from llmconv.manifest import Input, Manifest, Provenance, file_digest, read_manifest
from llmconv.options import Inputs, ValidateOptions
from llmconv.recipe.schema import Recipe
from llmconv.results import StageResult


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    folder: Path  # the recipe's own
    inputs: Inputs
    sources: Sources
    output: Path
    force: bool

    @property
    def merged(self) -> Path:
        return self.output / "merged"

    @property
    def checkpoint(self) -> Path:
        return self.output / "trt_ckpt"

    @property
    def engine(self) -> Path:
        return self.output / "trt_engine"

    def validation(self, stage: str) -> ValidateOptions:
        section = (
            self.recipe.validate_checkpoint if stage == "validate" else self.recipe.validate_engine
        )
        return section.options(self.folder)


def run_stage(job: Job, stage: str) -> StageResult:
    recipe = job.recipe
    if stage == "merge":
        reused = _current(job, job.merged, merge.provenance(job.sources, recipe.merge.dtype))
        if not reused:
            merge.run_merge(job.inputs, job.merged, recipe.merge.dtype, force=True)
        return _written(stage, job.merged, bool(reused))
    if stage == "convert":
        dtype, layout = recipe.convert.dtype, recipe.convert.layout
        inputs = Inputs(job.merged) if job.inputs.adapters else job.inputs
        sources = locate(inputs) if job.inputs.adapters else job.sources
        reused = _current(job, job.checkpoint, convert.provenance(sources, dtype, layout))
        if not reused:
            convert.run_convert(inputs, job.checkpoint, dtype, layout, force=True)
        return _written(stage, job.checkpoint, bool(reused))
    if stage == "build":
        options = recipe.build.options
        manifest = _current(
            job, job.engine, build.provenance(local_folder(job.checkpoint), options)
        )
        built_for = manifest and [
            manifest.versions.get("tensorrt_llm"),
            (manifest.gpu or {}).get("compute_capability"),
        ]
        if built_for != _toolchain():
            build.run_build(job.checkpoint, job.engine, options, True, timeout=recipe.build.timeout)
        return _written(stage, job.engine, built_for == _toolchain())
    return _validate(job, stage)


def _validate(job: Job, stage: str) -> StageResult:
    kind, subject = (
        ("checkpoint", job.checkpoint) if stage == "validate" else ("engine", job.engine)
    )
    options, record = job.validation(stage), job.output / f"llmconv-{stage}.json"
    settings = {
        "prompts": options.prompts and file_digest(options.prompts),
        "reports": [str(path.resolve()) for path in options.reports],
        "device": options.device,
        "overrides": asdict(options.overrides),
        "packages": [package_version(name) for name in ("torch", "transformers", "peft")],
        "toolchain": _toolchain() if kind == "engine" else None,
    }
    key = Provenance(
        stage, (*job.sources.inputs, Input.of(kind, local_folder(subject))), settings
    ).key
    try:
        earlier = read_json(record)
    except InputError:
        earlier = {}
    if (
        not job.force
        and earlier.get("key") == key
        and all(path.exists() for path in options.reports)
    ):
        return StageResult(
            stage=stage, verdict="verified", reused=True, detail=str(earlier.get("summary"))
        )

    from llmconv.commands.validate import run_validate  # a run that skips it needs no torch

    record.unlink(missing_ok=True)
    result = run_validate(job.inputs, None, {kind: subject}, options)
    if result.verified:
        write_whole_file(record, json_bytes({"format": 1, "key": key, "summary": result.summary}))
    return StageResult(
        stage=stage, verdict=result.verdict, detail=result.summary, validation=result
    )


def _current(job: Job, output: Path, provenance: Provenance) -> Manifest | None:
    if job.force or not output.is_dir():
        return None
    with listening(Silent()):
        manifest = read_manifest(local_folder(output))
    matches = manifest and manifest.key == provenance.key and not manifest.stale_files(output)
    return manifest if matches else None


def _written(stage: str, output: Path, reused: bool) -> StageResult:
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    return StageResult(stage=stage, verdict="done", reused=reused, bytes=size, detail=str(output))


def _toolchain() -> list[str | None]:
    return [
        package_version("tensorrt_llm"),
        next((g.compute_capability for g in visible_gpus()), None),
    ]
