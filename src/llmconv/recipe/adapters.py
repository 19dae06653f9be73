"""Export and validate each of a recipe's `serve_adapters`, which are applied at run time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from llmconv import options
from llmconv.commands.export_lora import ExportJob, for_each, plan_exports
from llmconv.commands.export_lora.target import Target
from llmconv.commands.validate import ValidateJob
from llmconv.convert.plan import Plan
from llmconv.errors import InputError
from llmconv.events import note
from llmconv.files.folders import local_folder
from llmconv.hf.model import Model
from llmconv.recipe.loading import Recipe
from llmconv.recipe.reports import EXPORTS, report_of_adapter
from llmconv.recipe.stages import VALIDATIONS, StageRunner
from llmconv.results import ServedAdapter, StageResult
from llmconv.store.manifest import MANIFEST, InputSnapshot, read_manifest
from llmconv.store.output import Destination
from llmconv.validate.reports import check_reports, is_report

_STAGES = ("export-lora", *VALIDATIONS)


class ServedAdapters:
    """A recipe's adapters. Creating this refuses any whose headers rule out serving unmerged."""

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
            output_dir=recipe.output_dir / EXPORTS,
            force=True,
            **recipe.sections["export_lora"],
        )
        self._jobs = plan_exports(Target(exporting, (plan, model)))
        for job in self._jobs:
            Destination(job.options.output_dir, True, ()).check()
        check_reports(self.reports)
        self._results: dict[tuple[str, str], StageResult] = {}

    @property
    def folders(self) -> list[Path]:
        return [job.options.output_dir for job in self._jobs]

    @property
    def inputs(self) -> list[InputSnapshot]:
        return [InputSnapshot.of("adapter", job.adapter.folder) for job in self._jobs]

    @property
    def largest_rank(self) -> int:
        return max(job.plan.rank for job in self._jobs)

    @property
    def reports(self) -> Iterator[Path]:
        for job, stage in product(self._jobs, VALIDATIONS):
            yield from self._settings(job, stage)["report"]

    def after(self, stage: str, runner: StageRunner) -> None:
        """Export or validate each adapter, once the base model has finished `stage`."""
        if stage == "convert":
            outdated = [j for j in self._jobs if not runner.is_current("export-lora", j, j.name)]
            for_each(outdated, ExportJob.check)
        for job in self._jobs:
            if stage == "convert":
                result = runner.run("export-lora", job, job.name)
            elif stage in VALIDATIONS and not self._has_failed(job):
                result = runner.run(stage, self._validation(job, stage), job.name)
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
        return result is not None and result.verdict != "verified"

    def _validation(self, job: ExportJob, stage: str) -> ValidateJob:
        subject = {"checkpoint_dir": self._checkpoint}
        if stage == "validate-engine":
            subject = {"engine_dir": self._checkpoint.with_name("trt_engine")}
        folder = job.adapter.folder
        inputs = {"adapter_dir": folder.label, "adapter_revision": folder.commit}
        values: dict[str, Any] = (
            self._recipe.fine_tune | inputs | subject | self._settings(job, stage)
        )
        checking = options.ValidateOptions(**values, lora_dir=job.options.output_dir)
        return ValidateJob(checking, read=self._recipe.read_data)

    def _settings(self, job: ExportJob, stage: str) -> dict[str, Any]:
        """Return the stage's settings for one adapter: its own reports, and no golden file.

        The recipe's golden file was recorded without the adapter.
        """
        reports = [report_of_adapter(path, job.name) for path in self._recipe.reports(stage)]
        return self._recipe.sections[stage.replace("-", "_")] | {"report": reports, "golden": None}


def remove_dropped_adapters(
    recipe: Recipe,
    served: ServedAdapters | None,
    inputs: Sequence[InputSnapshot],
    runner: StageRunner,
) -> None:
    """Delete exports that the recipe no longer lists, or `build --lora-dir` would offer them."""
    kept, inputs = (served.folders, [*inputs, *served.inputs]) if served else ([], inputs)
    exports = recipe.output_dir / EXPORTS
    for folder in sorted(path.parent for path in exports.glob(f"[!.]*/{MANIFEST}")):
        if folder.is_symlink() or any(own.exists() and own.samefile(folder) for own in kept):
            continue
        if (manifest := read_manifest(local_folder(folder))) and manifest.kind == "lora":
            Destination(folder, True, tuple(inputs)).remove()
            note(f"{folder.name} is not in serve_adapters, so its export was removed")
            for stage in _STAGES:
                runner.record(stage, folder.name).unlink(missing_ok=True)
            for path in (path for stage in VALIDATIONS for path in recipe.reports(stage)):
                if is_report(own_report := report_of_adapter(path, folder.name)):
                    own_report.unlink()
            with suppress(OSError):  # the folder still holds other exports
                exports.rmdir()
