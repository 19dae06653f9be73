"""llmconv convert."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

from llmconv.commands import PlannedJob
from llmconv.convert.announce import announce
from llmconv.convert.mpi import MPIProcessGroup, ProcessGroup
from llmconv.convert.plan import plan_checkpoint
from llmconv.events import Silent, listening
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.hf.model import Model
from llmconv.inputs.calibration import Calibration
from llmconv.inputs.fine_tune import FineTune
from llmconv.option_types import Scope
from llmconv.options import ConvertOptions, ValidateOptions
from llmconv.results import ConvertResult
from llmconv.store.manifest import Provenance, read_manifest, refuse_lost_files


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
        """In a recipe, `after` is the model that `merge` will write to `options.model_dir`."""
        self.options, self._opened, self._group = options, fine_tune, group or ProcessGroup()
        model = after or self._fine_tune.merged
        self._family = model.model_type
        self.plan = plan_checkpoint(model, after or self._fine_tune.named, options)
        self.nbytes = self.plan.nbytes
        self._calibration = Calibration(options)

    @cached_property
    def _fine_tune(self) -> FineTune:
        fine_tune = self._opened or FineTune(self.options)
        if (folder := fine_tune.base_folder).root:  # a Hub model may hold only a part, on purpose
            with listening(Silent()):
                refuse_lost_files(folder, read_manifest(folder))
        return fine_tune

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
        # Imported here, so that a dry run needs no numpy.
        from llmconv.adapters.retention import measure_retention
        from llmconv.convert.output import Extras, write_checkpoint
        from llmconv.convert.quantized import (
            checkpoint_groups,
            checkpoint_reader,
            quantized_source_tensors,
            rank_tensors,
        )

        small_files = self._group.run_in_all(self._fetch_and_check)
        announce(self.plan)
        fine_tune, plan = self._fine_tune, self.plan
        rounded = fine_tune.rounded(plan.dtype)
        method = self._group.run_in_all(lambda: rounded.method)
        # Start a fine-tune from the weights that `merge` would write. The plan casts other models.
        is_tuned = fine_tune.adapters or method == "stochastic"
        weights = rounded if is_tuned else fine_tune.merged.weights
        extras, quantized = Extras(small_files, method), quantized_source_tensors(plan, weights)
        retention = self._group.run_in_all(
            lambda: measure_retention(fine_tune.base, fine_tune.merged, rounded, quantized)
        )
        if plan.scheme.is_calibrated:
            calibration, reader_of = self._calibration, partial(checkpoint_reader, plan)
            self._group.run_in_all(lambda: calibration.prepare(fine_tune))
            layers = calibration.quantize(
                fine_tune, plan.scheme, plan.dtype, checkpoint_groups(plan), reader_of, retention
            )
            computed = chain.from_iterable(rank_tensors(plan, layers))
            extras = replace(extras, computed=computed, calibration=calibration.record)
        threads = self.options.threads
        write_checkpoint(
            plan, weights, extras, self.destination, self.provenance, self._group, threads
        )
        reference, output = fine_tune.as_reference(), self.options.output_dir
        result = self._result(ValidateOptions.command_line(**reference, checkpoint_dir=output))
        return replace(result, change_kept=retention.kept, change_error=retention.error)

    def _fetch_and_check(self) -> dict[str, bytes]:
        """Check the output, fetch the inputs, and return the tokenizer and config files to copy."""
        from llmconv.merge.folder import files_for_serving

        fine_tune = self._fine_tune
        self.destination.check()
        fine_tune.fetch()
        files = files_for_serving(fine_tune.merged, fine_tune.adapter_folders, self.plan.dtype)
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
            quantize=plan.scheme.name,
            group_size=plan.scheme.as_options()["group_size"],
            kv_cache_dtype=self.options.kv_cache_dtype,
        )
