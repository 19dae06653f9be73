"""llmconv convert."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from llmconv.artifact import Destination
from llmconv.commands.sources import Sources, locate, read_headers
from llmconv.convert.plan import Plan, announce, automatic_dtype, plan_checkpoint
from llmconv.convert.team import MPITeam, Team
from llmconv.events import Silent, listening
from llmconv.manifest import Provenance
from llmconv.options import Inputs, Layout, dtype_name, require_positive
from llmconv.results import ConvertResult
from llmconv.text import command
from llmconv.weights.source import FLOAT_CODES


@dataclass(frozen=True)
class _Prepared:
    sources: Sources
    family: str
    plan: Plan


def provenance(sources: Sources, dtype: str, layout: Layout) -> Provenance:
    options = {"dtype": dtype_name(dtype, "auto"), **asdict(layout)}
    return Provenance("checkpoint", sources.inputs, options)


def run_convert(
    inputs: Inputs,
    output: Path,
    dtype: str,
    layout: Layout,
    force: bool,
    dry_run: bool = False,
    mpi: bool = False,
    threads: int | None = None,
) -> ConvertResult:
    require_positive(threads=threads)
    team = MPITeam() if mpi and not dry_run else Team()
    with ExitStack() as stack:
        if team.index:
            stack.enter_context(listening(Silent()))
        job = team.everyone(lambda: _prepare(inputs, output, dtype, layout, force, dry_run))
        if not dry_run:
            from llmconv.convert.output import write_checkpoint  # a dry run needs no numpy

            destination = Destination(output, force, job.sources.inputs)
            origin = provenance(job.sources, dtype, layout)
            write_checkpoint(job.plan, destination, origin, team, threads)
    return _result(job, output, dry_run)


def _prepare(
    inputs: Inputs, output: Path, dtype: str, layout: Layout, force: bool, dry_run: bool
) -> _Prepared:
    dtype = dtype_name(dtype, "auto")
    sources = locate(inputs)
    models = read_headers(sources)
    dtype = automatic_dtype(models.base) if dtype == "auto" else dtype
    plan = plan_checkpoint(models.merged, layout, dtype)
    if not dry_run:
        Destination(output, force, sources.inputs).check()
        models = models.fetched()
    if models.adapters and not dry_run:
        from llmconv.hf.tokenizer import tokenizer_files
        from llmconv.merge.retention import measure_retention
        from llmconv.merge.tokens import check_vocabulary

        check_vocabulary(models.merged, tokenizer_files([sources.model, *sources.adapters]))
        measure_retention(models.base, models.merged, FLOAT_CODES[dtype])
        plan = plan_checkpoint(models.merged, layout, dtype)
    announce(plan)
    return _Prepared(sources, models.base.model_type, plan)


def _result(job: _Prepared, output: Path, dry_run: bool) -> ConvertResult:
    plan, heads = job.plan, job.plan.spec.sizes.heads
    layout, dtype = plan.layout, plan.config["dtype"]
    words = ["validate", *job.sources.flags(), "--checkpoint-dir", str(output)]
    if dry_run:
        words = ["convert", *job.sources.flags(), "--output-dir", str(output), "--dtype", dtype]
        for name, value in asdict(layout).items():
            if value != getattr(Layout(), name):
                words += [f"--{name.replace('_', '-')}"] + ([] if value is True else [value])
    return ConvertResult(
        output_dir=output,
        dry_run=dry_run,
        family=job.family,
        architecture=plan.config["architecture"],
        dtype=dtype,
        attention=heads.kind,
        query_heads=heads.query_heads,
        kv_heads=heads.kv_heads,
        head_size=heads.head_size,
        tp_size=layout.tp_size,
        pp_size=layout.pp_size,
        ranks=tuple(plan.summary(rank) for rank in range(layout.world_size)),
        attention_windows=tuple(plan.windows) if plan.windows else None,
        total_bytes=plan.nbytes,
        next_command=command("llmconv", *words),
    )
