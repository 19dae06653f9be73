"""Checks a whole recipe before any of its work begins: the inputs first, then the machine."""

from dataclasses import dataclass

from llmconv.artifact import Destination
from llmconv.build.plan import BuildPlan, plan_build
from llmconv.build.toolchain import check_machine
from llmconv.checkpoint.config import CheckpointConfig
from llmconv.commands.sources import read_headers
from llmconv.convert.plan import automatic_dtype, plan_checkpoint
from llmconv.errors import MachineError
from llmconv.events import Silent, listening
from llmconv.machine import require_gpus
from llmconv.recipe.stages import Job
from llmconv.validate.prompt_file import read_prompts
from llmconv.validate.reports import check_reports
from llmconv.weights.source import FLOAT_CODES, ITEM_SIZES


@dataclass(frozen=True)
class Outlook:
    sizes: dict[str, int]  # by stage
    build: BuildPlan | None


def check_inputs(job: Job, stages: list[str]) -> Outlook:
    recipe, sizes, build = job.recipe, {}, None
    with listening(Silent()):  # each stage says its own piece when it runs
        models = read_headers(job.sources)
        dtype = automatic_dtype(models.base)
        if models.adapters:
            dtype = "bfloat16" if recipe.merge.dtype == "bfloat16" else "float16"
            sizes["merge"] = models.merged.parameters * ITEM_SIZES[FLOAT_CODES[recipe.merge.dtype]]
        if "convert" in stages:
            dtype = dtype if recipe.convert.dtype == "auto" else recipe.convert.dtype
            plan = plan_checkpoint(models.merged, recipe.convert.layout, dtype)
            sizes["convert"] = plan.nbytes
            if "build" in stages:
                config = CheckpointConfig.model_validate(plan.config)
                build = plan_build(config, recipe.build.options, max(f.nbytes for f in plan.files))
    for stage, output in (
        ("merge", job.merged),
        ("convert", job.checkpoint),
        ("build", job.engine),
    ):
        if stage in stages:
            Destination(output, True, job.sources.inputs).check()
    for options in map(job.validation, ("validate", "validate-engine")):
        check_reports(options.reports, [options.prompts] if options.prompts else [])
        if options.prompts:
            read_prompts(options.prompts)
    return Outlook(sizes, build)


def stages_beyond_this_machine(job: Job, stages: list[str], outlook: Outlook) -> dict[str, str]:
    """By stage, why it cannot run here. That is an error, unless the build is optional."""
    lacking = ["build", "validate-engine"]
    try:
        if outlook.build:
            with listening(Silent()):
                check_machine(outlook.build)
            lacking.remove("build")
            if "validate-engine" in stages:
                require_gpus(outlook.build.config.mapping.world_size, "validating the engine")
    except MachineError as error:
        if job.recipe.build.optional:
            return dict.fromkeys(lacking, error.message)
        error.fix += "\nor stop earlier with --until validate, or set build.optional in the recipe"
        raise
    return {}
