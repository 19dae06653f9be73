"""llmconv merge."""

from dataclasses import replace

from llmconv.adapters.retention import Retention, adapted_tensors, measure_retention
from llmconv.commands.fine_tune import FineTune
from llmconv.commands.job import FolderJob
from llmconv.convert.families import describe
from llmconv.convert.plan import plan_checkpoint
from llmconv.convert.source_check import check_all_used, check_required_tensors
from llmconv.errors import InputError
from llmconv.events import Silent, listening, warn
from llmconv.hf.config import is_classifier
from llmconv.hf.model import Model, own_class
from llmconv.merge.folder import plan_folder
from llmconv.option_types import Scope
from llmconv.options import ConvertOptions, InspectOptions, MergeOptions, ValidateOptions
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
        merged = _checked(self._fine_tune.merged)
        self._plan = plan_folder(merged, self._fine_tune.adapter_folders, options.dtype)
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
        if _can_be_converted(model):
            return self._result(retention, ConvertOptions.command_line(model_dir=output))
        if is_classifier(model.config) or "auto_map" in self._plan.config:  # no reference either
            return self._result(retention, InspectOptions.command_line(path=output))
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


def _checked(model: Model) -> Model:
    """The model to write: with its auto_map only if transformers' own class cannot load it.

    A known family's model that lacks a tensor is refused; transformers would make up its values.
    """
    if model.naming is None or own_class(model.config, model.naming):
        return model
    native = {key: value for key, value in model.config.items() if key != "auto_map"}
    try:
        spec = describe(model.config, model.config_label)
    except InputError:
        # It can be merged though not converted. The setting at fault may be its own code's.
        needs_no_code = is_classifier(native) or model.model_type == "falcon"
        return replace(model, config=native) if needs_no_code else model
    if not model.architecture.endswith(("CausalLM", "LMHeadModel")):
        return replace(model, config=native)
    try:
        check_required_tensors(model, spec)
        if "auto_map" in model.config:
            check_all_used(model, spec)
    except InputError as error:
        if "auto_map" not in model.config or model.model_type == "falcon":
            raise  # Falcon's config was translated, and its first code cannot read that
        warn(
            f"{error.message}, for transformers' own class; so it keeps the code that it came with"
        )
        return model
    return replace(model, config=native)


def _can_be_converted(model: Model) -> bool:
    try:
        with listening(Silent()):
            plan_checkpoint(model, model, ConvertOptions())
    except InputError:
        return False
    return True
