"""Run the stages of a recipe, skipping those that are up to date.

Each stage leaves a small record beside its output, with a fingerprint of every file that it wrote.
A stage is skipped only if its inputs and options are the same, and those files are unchanged.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmconv.commands import FolderJob
from llmconv.commands.validate import ValidateJob
from llmconv.errors import InputError
from llmconv.events import note
from llmconv.files.documents import Json, json_bytes, read_json
from llmconv.files.folders import local_folder
from llmconv.recipe.reports import HeldReports
from llmconv.results import StageResult
from llmconv.store.fingerprints import fingerprint, fingerprints
from llmconv.store.manifest import InputSnapshot
from llmconv.store.output import write_whole_file
from llmconv.validate.reports import red_on_failure

VALIDATIONS = ("validate", "validate-engine")


class StageRunner:
    def __init__(self, output: Path, force: bool, reports: HeldReports) -> None:
        self._output, self._force, self._reports = output, force, reports
        self._folders: list[InputSnapshot] = []  # the outputs of the stages so far
        self.has_written = False  # whether any folder was replaced

    def run(self, stage: str, job: FolderJob[Any] | ValidateJob, adapter: str = "") -> StageResult:
        note(f"stage {stage} of {adapter}" if adapter else f"stage {stage}")
        start = time.monotonic()
        if isinstance(job, ValidateJob):
            result = self._validate(stage, job, adapter)
            self._reports.settle(job.options.report)
        else:
            result = self._write(stage, job, adapter)
        return replace(result, seconds=round(time.monotonic() - start, 2))

    def check_outputs(self) -> None:
        """Fail, and overwrite the reports, if an output was edited after its stage."""
        with red_on_failure(self._reports.settled):
            for folder in self._folders:
                folder.check_unchanged()

    def record(self, stage: str, adapter: str) -> Path:
        return self._output / ("-".join(filter(None, ("llmconv", stage, adapter))) + ".json")

    def is_current(self, stage: str, job: FolderJob[Any], adapter: str) -> bool:
        return (
            not self._force
            and job.is_up_to_date()
            and self._recorded(stage, adapter).get("files") == fingerprints(job.options.output_dir)
        )

    def _write(self, stage: str, job: FolderJob[Any], adapter: str) -> StageResult:
        folder, reused = job.options.output_dir, self.is_current(stage, job, adapter)
        if not reused:
            self.has_written = True
            job.run()
            self._remember(stage, adapter, files=fingerprints(folder))
        self._folders.append(InputSnapshot.of(stage, local_folder(folder)))
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        return StageResult(
            stage=stage, verdict="done", reused=reused, bytes=size, detail=str(folder)
        )

    def _validate(self, stage: str, job: ValidateJob, adapter: str) -> StageResult:
        key, reports = job.provenance.key, job.options.report
        earlier, held = self._recorded(stage, adapter), self._reports.fingerprints
        # A report that has since been removed or replaced must be written again.
        has_reports = earlier.get("reports") == [held.get(path) for path in reports]
        if not self._force and earlier.get("key") == key and has_reports:
            self._reports.restore(reports)
            summary = str(earlier.get("summary"))
            return StageResult(stage=stage, verdict="verified", reused=True, detail=summary)
        self.record(stage, adapter).unlink(missing_ok=True)
        with red_on_failure(reports):
            result = job.run()
            if result.verified:
                written = list(map(fingerprint, reports))
                self._remember(stage, adapter, key=key, reports=written, summary=result.summary)
        return StageResult(
            stage=stage, verdict=result.verdict, detail=result.summary, validation=result
        )

    def _recorded(self, stage: str, adapter: str) -> Json:
        try:
            return read_json(self.record(stage, adapter))
        except InputError:
            return {}

    def _remember(self, stage: str, adapter: str, **facts: object) -> None:
        write_whole_file(self.record(stage, adapter), json_bytes({"format": 1, **facts}))
