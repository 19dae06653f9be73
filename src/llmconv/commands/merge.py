"""llmconv merge."""

from dataclasses import replace

from llmconv.adapters.retention import Retention, adapted_tensors, measure_retention
from llmconv.commands.fine_tune import FineTune
from llmconv.commands.job import FolderJob
from llmconv.convert.families import describe
from llmconv.convert.source_check import check_required_tensors
from llmconv.errors import InputError
from llmconv.hf.model import Model
from llmconv.merge.folder import plan_folder
from llmconv.option_types import Scope
from llmconv.options import ConvertOptions, MergeOptions, ValidateOptions
from llmconv.results import MergeResult
from llmconv.store.manifest import Provenance
from llmconv.store.output import staged
from llmconv.weights.source import FLOAT_CODES, Cast


class MergeJob(FolderJob[MergeResult]):
    options: MergeOptions

    def __init__(self, options: MergeOptions, fine_tune: FineTune | None = None) -> None:
        if not options.adapter_dir:
            raise InputError("no adapter was given", fix="pass --adapter-dir")
        self.options, self._fine_tune = options, fine_tune or FineTune(options)
        _check_complete(self._fine_tune.merged)
        self._plan = plan_folder(
            self._fine_tune.merged, self._fine_tune.adapter_folders, options.dtype
        )
        self.nbytes = self._plan.nbytes

    @property
    def provenance(self) -> Provenance:
        return Provenance("merged", self._fine_tune.snapshots, self.options.values(Scope.MANIFEST))

    @property
    def planned_model(self) -> Model:
        """The model that this job will write."""
        merged = self._fine_tune.merged
        return replace(merged, weights=Cast(merged.weights, FLOAT_CODES[self.options.dtype]))

    def dry_run(self) -> MergeResult:
        adapted = adapted_tensors(self._fine_tune.base, self._fine_tune.merged)
        again = self.options.values() | self._fine_tune.as_options() | {"dry_run": False}
        return self._result(Retention(len(adapted), None, None), MergeOptions.command_line(**again))

    def run(self) -> MergeResult:
        fine_tune, output = self._fine_tune, self.options.output_dir
        self.destination.check()
        fine_tune.fetch()
        model = self.planned_model
        self._plan = self._plan.with_tying_settled(fine_tune.base, model)
        dtype = FLOAT_CODES[self.options.dtype]
        retention = measure_retention(fine_tune.base, fine_tune.merged, dtype)
        with staged(self.destination, self._plan.nbytes) as staging:
            self._plan.write(staging, model.weights, self.options.threads)
            staging.publish(self.provenance.manifest(staging.path))
        if model.naming:
            return self._result(retention, ConvertOptions.command_line(model_dir=output))
        validate = ValidateOptions.command_line(**fine_tune.as_options(), merged_dir=output)
        return self._result(retention, validate)

    def _result(self, retention: Retention, next_command: str) -> MergeResult:
        return MergeResult(
            output_dir=self.options.output_dir,
            dry_run=self.options.dry_run,
            dtype=self.options.dtype,
            tensors=sum(len(shard.tensors) for shard in self._plan.shards),
            tensors_changed=retention.tensors_changed,
            change_kept=retention.kept,
            change_error=retention.error,
            vocab_size=self._plan.config.get("vocab_size"),
            tied_embeddings=self._plan.tied,
            total_bytes=self._plan.nbytes,
            next_command=next_command,
        )


def _check_complete(model: Model) -> None:
    """Refuse a known family's model that lacks a tensor; transformers would make up its values."""
    try:
        spec = describe(model.config, model.config_label)
    except InputError:
        return  # a model that llmconv cannot convert can still be merged
    if str(model.config["architectures"][0]).endswith(("CausalLM", "LMHeadModel")):
        check_required_tensors(model, spec)
