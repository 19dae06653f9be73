"""Runs a recipe's stages in order."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from llmconv.commands.sources import locate
from llmconv.engine import open_engine
from llmconv.events import note
from llmconv.folders import local_folder
from llmconv.options import one_of
from llmconv.recipe.loading import load_recipe
from llmconv.recipe.preflight import check_inputs, stages_beyond_this_machine
from llmconv.recipe.schema import beside
from llmconv.recipe.stages import Job, run_stage
from llmconv.results import RunResult, StageResult
from llmconv.text import command

STAGES = ("merge", "convert", "validate", "build", "validate-engine")


def run_recipe(
    path: Path, overrides: Mapping[str, object], until: str | None, dry_run: bool, force: bool
) -> RunResult:
    last = one_of("--until", (until or STAGES[-1]).replace("_", "-"), STAGES)
    recipe = load_recipe(path, overrides)
    inputs = recipe.inputs(path.parent)
    output = beside(path.parent, recipe.output_dir or f"out/{path.stem}")
    job = Job(recipe, path.parent, inputs, locate(inputs), output, force)
    stages = [stage for stage in STAGES if stage != "merge" or inputs.adapters]
    wanted = [stage for stage in stages if STAGES.index(stage) <= STAGES.index(last)]
    outlook = check_inputs(job, wanted)
    reasons = {} if dry_run else stages_beyond_this_machine(job, wanted, outlook)
    reasons |= {stage: f"--until {last}" for stage in stages if stage not in wanted}

    results = []
    for stage in stages:
        if stage in reasons:
            result = StageResult(stage=stage, verdict="not run", detail=reasons[stage])
        elif dry_run:
            result = StageResult(stage=stage, verdict="planned", bytes=outlook.sizes.get(stage))
        else:
            note(f"stage {stage}")
            start = time.monotonic()
            result = replace(run_stage(job, stage), seconds=round(time.monotonic() - start, 2))
            if result.verdict in ("mismatch", "inconclusive"):
                reasons = dict.fromkeys(stages, f"{stage} did not pass")
        results.append(result)

    by_stage = {result.stage: result for result in results}
    outcome = RunResult(
        stages=tuple(results), summary=_summary(by_stage, dry_run), next_command=None
    )
    if outcome.failed:
        return outcome
    if by_stage["validate-engine"].verdict == "verified":
        tokenizer = str(job.merged) if inputs.adapters else job.sources.model.label
        next_command = open_engine(local_folder(job.engine)).serve_command(tokenizer)
    elif dry_run or last != STAGES[-1]:
        settings = (
            word
            for key, value in overrides.items()
            for word in ("--set", f"{key}={'' if value is None else value}")
        )
        next_command = command("llmconv", "run", path, *settings)
    else:
        next_command = command("llmconv", "doctor")
    return replace(outcome, next_command=next_command)


def _summary(results: Mapping[str, StageResult], dry_run: bool) -> str:
    if dry_run:
        return "The recipe fits its model. Nothing was run."
    lines = []
    for stage, subject in (("validate", "checkpoint"), ("validate-engine", "engine")):
        result = results[stage]
        if result.verdict == "verified":
            lines.append(f"Verified: {result.detail}.")
        else:
            lines.append(f"Not verified: the {subject} ({result.detail}).")
    return "\n".join(lines)
