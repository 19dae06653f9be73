"""A recipe's adapters for run time. Each is exported and validated by itself."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from llmconv import options
from llmconv.build.lora import LoraDemand
from llmconv.commands.export_lora import ExportJob, for_each, plan_exports
from llmconv.commands.lora_target import Target
from llmconv.commands.validate import ValidateJob
from llmconv.convert.plan import Plan
from llmconv.errors import InputError
from llmconv.hf.model import Model
from llmconv.recipe.loading import Recipe
from llmconv.recipe.stages import run_stage
from llmconv.results import ServedAdapter, StageResult
from llmconv.store.output import Destination
from llmconv.validate.reports import mark_unfinished

_STAGES = ("export-lora", "validate", "validate-engine")


class ServedAdapters:
    """Creating it refuses every adapter whose headers show that it cannot be served unmerged."""

    def __init__(self, recipe: Recipe, checkpoint: Path, plan: Plan, model: Model) -> None:
        self._recipe, self._checkpoint = recipe, checkpoint
        if recipe.fine_tune.get("adapter_dir"):
            raise InputError(
                "a recipe cannot both merge adapter_dir and serve_adapters",
                fix="merge first, and name the merged folder as model_dir in a second recipe",
            )
        exporting = options.ExportLoraOptions(
            checkpoint_dir=checkpoint,
            adapter_dir=recipe.serve_adapters,
            output_dir=recipe.output_dir / "trt_lora",
            force=True,
            **recipe.sections["export_lora"],
        )
        self._jobs = plan_exports(Target(exporting, (plan, model)))
        for job in self._jobs:
            Destination(job.options.output_dir, True, ()).check()
        self._results: dict[tuple[str, str], StageResult] = {}

    @property
    def folders(self) -> list[Path]:
        return [job.options.output_dir for job in self._jobs]

    @property
    def demand(self) -> LoraDemand:
        """An upper bound: the files are in float32, and the ranks share one factor of each pair."""
        halved = sum(job.plan.file.nbytes for job in self._jobs) // 2
        return LoraDemand(max(job.plan.rank for job in self._jobs), halved)

    @property
    def reports(self) -> Iterator[Path]:
        for job, stage in product(self._jobs, _STAGES[1:]):
            if (job.name, stage) not in self._results:
                yield from self._settings(job, stage)["report"]

    def after(self, stage: str, force: bool) -> None:
        """Do for each adapter what follows from this stage of the base."""
        output = self._recipe.output_dir
        if stage == "convert":
            for_each(
                [job for job in self._jobs if force or not job.is_up_to_date()], ExportJob.check
            )
        for job in self._jobs:
            if stage == "convert":
                result = run_stage("export-lora", job, output, force, job.name)
            elif stage in _STAGES and not self._has_failed(job):
                result = run_stage(stage, self._validation(job, stage), output, force, job.name)
            else:
                continue
            self._results[job.name, result.stage] = result

    def rows(self, dry_run: bool) -> tuple[ServedAdapter, ...]:
        def row(job: ExportJob) -> ServedAdapter:
            otherwise = "planned" if dry_run else "not run"
            stages = tuple(
                self._results.get((job.name, stage), StageResult(stage=stage, verdict=otherwise))
                for stage in _STAGES
            )
            request = job.result().lora_request if stages[-1].verdict == "verified" else None
            return ServedAdapter(
                name=job.name, rank=job.plan.rank, stages=stages, lora_request=request
            )

        return tuple(map(row, self._jobs))

    def _has_failed(self, job: ExportJob) -> bool:
        result = self._results.get((job.name, "validate"))
        if failed := result is not None and result.verdict != "verified":
            mark_unfinished(self._settings(job, "validate-engine")["report"])
        return failed

    def _validation(self, job: ExportJob, stage: str) -> ValidateJob:
        subject = {"checkpoint_dir": self._checkpoint}
        if stage == "validate-engine":
            subject = {"engine_dir": self._checkpoint.with_name("trt_engine")}
        folder = job.adapter.folder
        inputs = {"adapter_dir": folder.label, "adapter_revision": folder.commit}
        values: dict[str, Any] = (
            self._recipe.fine_tune | inputs | subject | self._settings(job, stage)
        )
        return ValidateJob(options.ValidateOptions(**values, lora_dir=job.options.output_dir))

    def _settings(self, job: ExportJob, stage: str) -> dict[str, Any]:
        """The stage's, with reports of its own. A golden file is the base's, and cannot serve."""
        settings = self._recipe.sections[stage.replace("-", "_")]
        reports = [path.with_stem(f"{path.stem}-{job.name}") for path in settings.get("report", ())]
        return settings | {"report": reports, "golden": None}
