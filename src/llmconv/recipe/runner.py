"""Run a recipe: plan a job for every stage, check this machine, then run the jobs in order."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmconv import options
from llmconv.commands import FolderJob
from llmconv.commands.build import BuildJob
from llmconv.commands.convert import ConvertJob
from llmconv.commands.export_triton import ExportTritonJob
from llmconv.commands.merge import MergeJob
from llmconv.commands.validate import ValidateJob
from llmconv.errors import InputError, MachineError
from llmconv.events import remembering_warnings, warn
from llmconv.files.folders import local_folder
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.inputs.fine_tune import FineTune
from llmconv.options import STAGES, RunOptions
from llmconv.recipe.adapters import ServedAdapters, remove_dropped_adapters
from llmconv.recipe.loading import Recipe, files_named_in, load_recipe
from llmconv.recipe.reports import HeldReports, report_of_adapter, with_those_of_adapters
from llmconv.recipe.stages import VALIDATIONS, StageRunner
from llmconv.results import RunResult, StageResult
from llmconv.schemes import Scheme
from llmconv.store.output import Destination
from llmconv.text import counted
from llmconv.trtllm.engine import open_engine
from llmconv.validate.reports import red_on_failure
from llmconv.validate.subjects.served_folder import serve_command

Jobs = dict[str, FolderJob[Any] | ValidateJob]
_MERGED, _CHECKPOINT, _ENGINE, _TRITON = "merged", "trt_ckpt", "trt_engine", "triton_repo"
_FOLDER_STAGES = ("merge", "validate")


def run_with(arguments: dict[str, Any]) -> RunResult:
    """Run a recipe. A bad option or recipe overwrites the reports, so no old "verified" remains."""
    on_refusal = reports_of_refused(arguments["recipe"], arguments["overrides"])
    with red_on_failure(() if arguments["dry_run"] else on_refusal):
        given = RunOptions(**arguments)
        recipe = load_recipe(given.recipe, given.overrides)
    named = [] if given.dry_run else [path for s in VALIDATIONS for path in recipe.reports(s)]
    with remembering_warnings():
        reports = HeldReports(named)
        runner = StageRunner(recipe.output_dir, given.force, reports)
        with red_on_failure(reports.unsettled):
            try:
                result = _run(given, recipe, runner)
            finally:
                runner.check_outputs()
    if not (result.failed or runner.has_written):
        # The stages that did not run still have the outputs that their reports describe.
        names = [adapter.name for adapter in result.adapters]
        own = {*named, *(report_of_adapter(path, name) for path in named for name in names)}
        reports.restore(own.difference(reports.settled))
    return result


def reports_of_refused(recipe: object, overrides: object) -> Iterator[Path]:
    """Yield the paths that may be this recipe's reports, ignoring any invalid argument."""
    declared = {option.name: option for option in RunOptions.declared()}
    path, settings = Path(), ()
    with suppress(InputError):
        path = declared["recipe"].parse(recipe)
        settings = declared["overrides"].parse(overrides)
    yield from with_those_of_adapters(files_named_in(path, settings))


def _run(given: RunOptions, recipe: Recipe, runner: StageRunner) -> RunResult:
    fine_tune = FineTune(options.FineTuneOptions(**recipe.fine_tune))
    stages = _stages_of(recipe, bool(fine_tune.adapters), given.until)
    wanted = STAGES[: STAGES.index(given.until or stages[-1]) + 1]
    jobs, served = _prepare(recipe, fine_tune, wanted, given.dry_run)
    skipped = {} if given.dry_run else _beyond_this_machine(jobs, recipe.build_is_optional)
    skipped |= {stage: f"--until {given.until}" for stage in stages if stage not in jobs}

    checkpoint_job, engine_job = jobs.get("validate"), jobs.get("validate-engine")
    will_run = "validate-engine" not in skipped
    if will_run and isinstance(checkpoint_job, ValidateJob) and isinstance(engine_job, ValidateJob):
        checkpoint_job.record_also_for(engine_job)

    if not given.dry_run and (served or not recipe.serve_adapters):
        remove_dropped_adapters(recipe, served, fine_tune.snapshots, runner)

    results = {}
    for stage in stages:
        if stage in skipped:
            result = StageResult(stage=stage, verdict="not run", detail=skipped[stage])
        elif given.dry_run:
            size = getattr(jobs[stage], "nbytes", None)
            result = StageResult(stage=stage, verdict="planned", bytes=size)
        else:
            result = runner.run(stage, jobs[stage])
            if result.verdict in ("mismatch", "inconclusive"):
                skipped = dict.fromkeys(stages, f"{stage} did not pass")
            elif served:
                served.after(stage, runner)
        results[stage] = result

    summary = "The recipe fits its model. Nothing was run." if given.dry_run else _summary(results)
    adapters = served.rows(given.dry_run) if served else ()
    if adapters and not given.dry_run:
        counts = [sum(each.stages[n].verdict == "verified" for each in adapters) for n in (1, 2)]
        summary += (
            f"\nOf {counted(len(adapters), 'adapter')}, {counts[0]} verified on the checkpoint, "
            f"and {counts[1]} on the engine."
        )
    outcome = RunResult(
        stages=tuple(results.values()), summary=summary, next_command=None, adapters=adapters
    )
    if outcome.failed:
        return outcome
    next_command: str | None
    exporting = jobs.get("export-triton")
    if isinstance(exporting, ExportTritonJob) and results["export-triton"].verdict == "done":
        next_command = exporting.start_command()
    elif recipe.ends_in_folder and results["validate"].verdict == "verified":
        next_command = serve_command(local_folder(recipe.output_dir / _MERGED))
    elif not recipe.ends_in_folder and results["validate-engine"].verdict == "verified":
        next_command = open_engine(local_folder(recipe.output_dir / _ENGINE)).serve_command()
    elif given.dry_run or wanted[-1] != stages[-1]:
        settings = [f"{key}={'' if value is None else value}" for key, value in given.overrides]
        next_command = RunOptions.command_line(recipe=given.recipe, overrides=settings)
    else:
        next_command = options.DoctorOptions.command_line()
    return replace(outcome, next_command=next_command)


def _stages_of(recipe: Recipe, has_adapters: bool, until: str | None) -> list[str]:
    if not recipe.ends_in_folder:
        exports = recipe.exports_triton or until == "export-triton"
        applies = {"merge": has_adapters, "export-triton": exports}
        return [stage for stage in STAGES if applies.get(stage, True)]
    if until not in (None, *_FOLDER_STAGES):
        raise InputError(
            f"this recipe ends in a quantized folder, so it has no {until} stage",
            fix="pass --until merge, or leave it out",
        )
    return list(_FOLDER_STAGES)


def _prepare(
    recipe: Recipe, fine_tune: FineTune, wanted: tuple[str, ...], dry_run: bool
) -> tuple[Jobs, ServedAdapters | None]:
    """Plan each job from the plan of the one before, so that bad input shows before any work."""
    merged, checkpoint, engine = (recipe.output_dir / n for n in (_MERGED, _CHECKPOINT, _ENGINE))
    jobs: Jobs = {}

    def writing(stage: str, output: Path) -> dict[str, Any]:
        Destination(output, True, fine_tune.snapshots).check()
        return recipe.sections[stage] | {"output_dir": output, "force": True}

    def validating(section: str, **subject: Any) -> options.ValidateOptions:
        values = recipe.sections[section]
        reference = {} if "golden" in values else recipe.fine_tune
        return options.ValidateOptions(**reference | values | subject)

    if fine_tune.adapters or recipe.ends_in_folder:
        merging = options.MergeOptions(
            **recipe.fine_tune, **writing("merge", merged), dry_run=dry_run
        )
        jobs["merge"] = merge = MergeJob(merging, fine_tune)
        if recipe.ends_in_folder and "validate" in wanted:
            checking = validating("validate", merged_dir=merged)
            jobs["validate"] = ValidateJob(checking, fine_tune, merge.plan, recipe.read_data)
    elif unused := [key for key, value in recipe.sections["merge"].items() if value != "auto"]:
        warn(f"without an adapter nothing is merged, so merge.{unused[0]} has no effect")
    if recipe.ends_in_folder or "convert" not in wanted:
        return jobs, None
    settings = writing("convert", checkpoint)
    if fine_tune.adapters and not Scheme(settings.get("quantize")).stores_codes:
        converting = options.ConvertOptions(model_dir=merged, **settings)
        convert = ConvertJob(converting, after=merge.planned_model)
    else:  # quantize the float32 merge, and not the rounded folder
        if fine_tune.adapters and settings.get("dtype", "auto") == "auto":
            settings["dtype"] = "bfloat16" if merge.options.dtype == "bfloat16" else "float16"
        convert = ConvertJob(options.ConvertOptions(**recipe.fine_tune, **settings), fine_tune)
    jobs["convert"], served = convert, None
    if recipe.serve_adapters:
        served = ServedAdapters(recipe, checkpoint, convert.plan, fine_tune.merged)
    if "validate" in wanted:
        checking = validating("validate", checkpoint_dir=checkpoint)
        jobs["validate"] = ValidateJob(checking, fine_tune, convert.plan, recipe.read_data)
    if "build" in wanted:
        building = options.BuildOptions(checkpoint_dir=checkpoint, **writing("build", engine))
        building = replace(building, lora_dir=tuple(served.folders if served else ()))
        lora_rank = served.largest_rank if served else None
        jobs["build"] = build = BuildJob(building, convert.plan, lora_rank)
    if "validate-engine" in wanted:
        checking = validating("validate_engine", engine_dir=engine)
        jobs["validate-engine"] = ValidateJob(checking, fine_tune, build.plan, recipe.read_data)
    if "export-triton" in wanted:
        settings = writing("export_triton", recipe.output_dir / _TRITON)
        tokenizer = tokenizer_files([fine_tune.base_folder, *fine_tune.adapter_folders])
        exporting = options.ExportTritonOptions(engine_dir=engine, **settings)
        jobs["export-triton"] = ExportTritonJob(exporting, tokenizer)
    return jobs, served


def _beyond_this_machine(jobs: Jobs, build_is_optional: bool) -> dict[str, str]:
    """Return the stages that cannot run here, with the reason. Raise unless `build.optional`."""
    for index, job in enumerate(jobs.values()):
        try:
            job.check_machine()
        except MachineError as error:
            if build_is_optional:
                return dict.fromkeys(list(jobs)[index:], error.message)
            error.fix += "\nor stop with --until validate, or set build.optional in the recipe"
            raise
    return {}


def _summary(results: Mapping[str, StageResult]) -> str:
    subjects = {"validate": "checkpoint", "validate-engine": "engine"}
    return "\n".join(
        f"Verified: {results[stage].detail}."
        if results[stage].verdict == "verified"
        else f"Not verified: the {subject} ({results[stage].detail})."
        for stage, subject in (subjects if "convert" in results else {"validate": "folder"}).items()
    )
