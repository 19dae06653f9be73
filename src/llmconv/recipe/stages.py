"""Runs one stage of a recipe, unless it is up to date."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmconv.commands.job import FolderJob
from llmconv.commands.validate import ValidateJob
from llmconv.errors import InputError
from llmconv.events import note
from llmconv.files.documents import json_bytes, read_json
from llmconv.results import StageResult
from llmconv.store.manifest import file_digest
from llmconv.store.output import write_whole_file


def run_stage(
    stage: str, job: FolderJob[Any] | ValidateJob, output: Path, force: bool, adapter: str = ""
) -> StageResult:
    note(f"stage {stage} of {adapter}" if adapter else f"stage {stage}")
    start = time.monotonic()
    if isinstance(job, ValidateJob):
        record = "-".join(filter(None, ("llmconv", stage, adapter)))
        result = _validate(stage, job, output / f"{record}.json", force)
    else:
        reused = not force and job.is_up_to_date()
        if not reused:
            job.run()
        folder = job.options.output_dir
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        result = StageResult(
            stage=stage, verdict="done", reused=reused, bytes=size, detail=str(folder)
        )
    return replace(result, seconds=round(time.monotonic() - start, 2))


def _validate(stage: str, job: ValidateJob, record: Path, force: bool) -> StageResult:
    """A validation writes no folder, so a small `record` remembers that it passed."""
    key, reports = job.provenance.key, job.options.report

    def state() -> dict[str, object]:
        """A report that has since been removed or replaced must be written again."""
        return {"key": key, "reports": [path.exists() and file_digest(path)[0] for path in reports]}

    try:
        earlier = read_json(record)
    except InputError:
        earlier = {}
    if not force and all(earlier.get(name) == value for name, value in state().items()):
        summary = str(earlier.get("summary"))
        return StageResult(stage=stage, verdict="verified", reused=True, detail=summary)
    record.unlink(missing_ok=True)
    result = job.run()
    if result.verified:
        write_whole_file(record, json_bytes({"format": 1, **state(), "summary": result.summary}))
    return StageResult(
        stage=stage, verdict=result.verdict, detail=result.summary, validation=result
    )
