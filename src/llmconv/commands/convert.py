"""llmconv convert."""

from contextlib import nullcontext
from functools import cached_property

from llmconv.commands.calibration import Calibration, with_progress
from llmconv.commands.fine_tune import FineTune, warn_of_own_class
from llmconv.commands.job import PlannedJob
from llmconv.convert.announce import announce
from llmconv.convert.mpi import MPIProcessGroup, ProcessGroup
from llmconv.convert.plan import plan_checkpoint
from llmconv.errors import InputError
from llmconv.events import Silent, listening, warn
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.hf.model import Model
from llmconv.option_types import Scope
from llmconv.options import ConvertOptions, ValidateOptions
from llmconv.results import ConvertResult
from llmconv.store.manifest import Provenance
from llmconv.weights.source import FLOAT_CODES, Cast


def convert_in_group(options: ConvertOptions) -> ConvertResult:
    """Convert in this process alone or, with --mpi, in every process of the MPI job."""
    group = MPIProcessGroup() if options.mpi and not options.dry_run else ProcessGroup()
    with listening(Silent()) if group.index else nullcontext():
        return group.run_in_all(lambda: ConvertJob(options, group=group)).execute()


class ConvertJob(PlannedJob[ConvertResult]):
    options: ConvertOptions

    def __init__(
        self,
        options: ConvertOptions,
        fine_tune: FineTune | None = None,
        after: Model | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        """`after` is the model that a merge is yet to write to `options.model_dir`."""
        self.options, self._opened, self._group = options, fine_tune, group or ProcessGroup()
        model = after or self._fine_tune.merged
        self._family = model.model_type
        self.plan = plan_checkpoint(model, after or self._fine_tune.named, options)
        self.nbytes = self.plan.nbytes
        warn_of_own_class(model)
        self._calibration = Calibration(options.calibration, options.device)

    @cached_property
    def _fine_tune(self) -> FineTune:
        return self._opened or FineTune(self.options)

    @property
    def provenance(self) -> Provenance:
        settings = self.options.values(Scope.MANIFEST)
        if self.plan.scheme.is_calibrated:
            settings |= self._calibration.settings
        return Provenance("checkpoint", self._fine_tune.snapshots, settings)

    def dry_run(self) -> ConvertResult:
        announce(self.plan)
        changes = {"dtype": self.plan.dtype, "dry_run": False}
        again = self.options.values() | self._fine_tune.as_options() | changes
        return self._result(ConvertOptions.command_line(**again))

    def run(self) -> ConvertResult:
        from llmconv.convert.output import Extras, write_checkpoint  # a dry run needs no numpy

        small_files = self._group.run_in_all(self._fetch_and_check)
        announce(self.plan)
        weights = self._fine_tune.merged.weights
        if self._fine_tune.adapters:  # start from what `merge` would write, to give the same bytes
            weights = Cast(weights, FLOAT_CODES[self.plan.dtype])
        extras, plan = Extras(small_files), self.plan
        if plan.scheme.is_calibrated:
            from llmconv.convert.encoders.layers import encode_layers

            calibration = self._calibration
            self._group.run_in_all(lambda: calibration.prepare(self._fine_tune, plan.spec))
            statistics = calibration.measure(self._fine_tune, plan.spec, plan.scheme, plan.dtype)
            encoded = encode_layers(
                plan, plan.source(weights), with_progress(statistics, plan.spec)
            )
            extras = Extras(small_files, encoded, calibration.record)
        threads = self.options.threads
        write_checkpoint(
            plan, weights, extras, self.destination, self.provenance, self._group, threads
        )
        reference, output = self._fine_tune.as_reference(), self.options.output_dir
        return self._result(ValidateOptions.command_line(**reference, checkpoint_dir=output))

    def _fetch_and_check(self) -> dict[str, bytes]:
        """Returns the files that go into the checkpoint beside its weights and config."""
        from llmconv.merge.folder import files_for_serving

        fine_tune = self._fine_tune
        self.destination.check()
        fine_tune.fetch()
        try:
            files = files_for_serving(fine_tune.merged, fine_tune.adapter_folders, self.plan.dtype)
        except InputError as error:
            if fine_tune.adapters:
                raise
            warn(f"{error.message}, so the checkpoint carries no tokenizer")
            return {}
        if fine_tune.adapters:
            from llmconv.adapters.retention import measure_retention

            measure_retention(fine_tune.base, fine_tune.merged, FLOAT_CODES[self.plan.dtype])
        return {f"{TOKENIZER_FOLDER}/{name}": data for name, data in files.items()}

    def _result(self, next_command: str) -> ConvertResult:
        plan, heads = self.plan, self.plan.spec.sizes.heads
        return ConvertResult(
            output_dir=self.options.output_dir,
            dry_run=self.options.dry_run,
            family=self._family,
            architecture=plan.config["architecture"],
            dtype=plan.dtype,
            attention=heads.kind,
            query_heads=heads.query_heads,
            kv_heads=heads.kv_heads,
            head_size=heads.head_size,
            tp_size=plan.layout.tp_size,
            pp_size=plan.layout.pp_size,
            ranks=tuple(plan.summary(rank) for rank in range(plan.layout.world_size)),
            attention_windows=tuple(plan.windows) if plan.windows else None,
            total_bytes=plan.nbytes,
            next_command=next_command,
            quantize=plan.scheme.weights,
            group_size=plan.scheme.group_size,
            kv_cache_dtype=plan.scheme.kv_cache,
        )
