"""llmconv merge."""

from dataclasses import replace
from pathlib import Path

from llmconv.adapters.inclusion import merged_adapters, weights_digest
from llmconv.adapters.retention import Retention, adapted_tensors, measure_retention
from llmconv.commands import PlannedJob
from llmconv.commands.merge.quantization import Quantization
from llmconv.convert.families import describe
from llmconv.convert.plan import plan_checkpoint
from llmconv.convert.source_check import check_all_used, check_required_tensors
from llmconv.errors import InputError
from llmconv.events import Silent, listening, warn
from llmconv.hf.config import is_classifier
from llmconv.hf.model import Model, own_class
from llmconv.hf.rounding import Rounded
from llmconv.inputs.calibration import Calibration
from llmconv.inputs.fine_tune import FineTune
from llmconv.inputs.quantized_folder import FolderChoices
from llmconv.merge.folder import plan_folder
from llmconv.option_types import Scope
from llmconv.options import ConvertOptions, InspectOptions, MergeOptions, ValidateOptions
from llmconv.results import MergeResult
from llmconv.store.manifest import Provenance
from llmconv.store.output import staged
from llmconv.weights.source import main_dtype


class MergeJob(PlannedJob[MergeResult]):
    options: MergeOptions

    def __init__(
        self,
        options: MergeOptions,
        fine_tune: FineTune | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        if not options.adapter_dir and not options.quantize:
            raise InputError("no adapter was given", fix="pass --adapter-dir")
        self._fine_tune = fine_tune or FineTune(options)
        self._given, self.options = options, _with_defaults(options, self._fine_tune)
        model = replace(_checked(self._fine_tune.merged), weights=self._rounded)
        self.plan = plan_folder(model, self._fine_tune.adapter_folders, self.options.dtype)
        self._calibration = calibration or Calibration(options)
        self._quantization: Quantization | None = None
        if options.quantize:
            choices = FolderChoices(model, self.plan.config, self.options.dtype)
            self._quantization = Quantization(
                self.options, self._fine_tune, self._calibration, choices
            )
            self.plan = self._quantization.modules.planned_in(self.plan)
        self.nbytes = self.plan.nbytes

    @property
    def provenance(self) -> Provenance:
        settings = self.options.values(Scope.MANIFEST)
        if self._quantization:
            settings |= self._quantization.scheme.as_options() | self._calibration.settings
        return Provenance("merged", self._fine_tune.snapshots, settings)

    @property
    def _rounded(self) -> Rounded:
        return self._fine_tune.rounded(self.options.dtype)

    @property
    def planned_model(self) -> Model:
        """The model that this job will write."""
        return replace(self._fine_tune.merged, weights=self._rounded)

    def dry_run(self) -> MergeResult:
        adapted = adapted_tensors(self._fine_tune.base, self._fine_tune.merged)
        again = self._given.values() | self._fine_tune.as_options() | {"dry_run": False}
        return self._result(Retention(len(adapted)), MergeOptions.command_line(**again))

    def run(self) -> MergeResult:
        fine_tune, output = self._fine_tune, self.options.output_dir
        self.destination.check()
        fine_tune.fetch()
        model = self.planned_model
        self.plan = self.plan.with_tying_settled(fine_tune.base, model)
        quantization, floats = self._quantization, model.weights
        quantized = quantization.source_tensors if quantization else set()
        retention = measure_retention(fine_tune.base, fine_tune.merged, floats, quantized)
        if self.options.scheme.is_calibrated:
            self._calibration.prepare(fine_tune)
        with staged(self.destination, self.plan.nbytes) as staging:
            if quantization:
                quantization.write(self.plan, staging, retention)
            else:
                self.plan.write(staging, floats, (), self.options.threads)
            held = merged_adapters(fine_tune.base_folder)
            recorded = {
                "calibration": self._calibration.record,
                "rounding": self._rounded.method,
                "adapters": [*held, *map(weights_digest, fine_tune.adapters)],
            }
            staging.publish(self.provenance.manifest(staging.path, None, **recorded))

        if not self.options.quantize and _can_be_converted(model):
            return self._result(retention, ConvertOptions.command_line(model_dir=output))
        if is_classifier(model.config) or "auto_map" in self.plan.config:  # no reference can run
            return self._result(retention, InspectOptions.command_line(path=output))
        validate = ValidateOptions.command_line(**fine_tune.as_options(), merged_dir=output)
        return self._result(retention, validate)

    def _result(self, retention: Retention, next_command: str) -> MergeResult:
        quantization = self._quantization
        scheme = quantization.scheme if quantization else self.options.scheme
        return MergeResult(
            output_dir=self.options.output_dir,
            dry_run=self.options.dry_run,
            dtype=self.options.dtype,
            tensors=len(self._fine_tune.merged.weights.tensors)
            - bool(self.plan.tied and self.plan.head),
            tensors_changed=retention.tensors_changed,
            change_kept=retention.kept,
            change_error=retention.error,
            vocab_size=self.plan.config.get("vocab_size"),
            tied_embeddings=self.plan.tied,
            total_bytes=self.plan.nbytes,
            next_command=next_command,
            quantize=self.options.quantize,
            group_size=scheme.as_options()["group_size"],
            kv_cache_dtype=self.options.kv_cache_dtype,
            runtimes=quantization.runtimes if quantization else {},
        )


def _with_defaults(options: MergeOptions, fine_tune: FineTune) -> MergeOptions:
    """Resolve the dtype "auto", and the default output folder, which is named after the dtype."""
    dtype, suffix = options.dtype, "bf16"
    if dtype == "auto":
        dtype = default_dtype(fine_tune, options.dry_run)
        suffix = "fp16" if dtype == "float16" else suffix
    output = options.output_dir or Path(f"merged-{options.quantize or suffix}")
    return replace(options, dtype=dtype, output_dir=output)


def default_dtype(fine_tune: FineTune, dry_run: bool) -> str:
    """Return bfloat16, unless the base is in float16 and has values that bfloat16 cannot hold."""
    files = fine_tune.stored.files
    if main_dtype(files.tensors) != "F16":
        return "bfloat16"
    if dry_run and not all(map(fine_tune.base_folder.cached, files.file_names)):
        return "float16"  # true of nearly all such models, and a dry run downloads no weights
    from llmconv.weights.precision import effective_precision

    files.fetch()
    return "float16" if effective_precision([fine_tune.named.weights]) == "float16" else "bfloat16"


def _checked(model: Model) -> Model:
    """Return the model to write, without its auto_map if transformers' own class can load it.

    Refuse a model of a known family that lacks a tensor, since transformers would make up its
    values.
    """
    if not model.family.is_known or own_class(model.config):
        return model
    native = {key: value for key, value in model.config.items() if key != "auto_map"}
    try:
        spec = describe(model.config, model.config_label)
    except InputError:
        # The model can still be merged. The unsupported setting may be one for its custom code.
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
            raise  # Falcon's config was translated, so its original code cannot read it
        warn(
            f"{error.message}, for transformers' own class; "
            "so the merged model keeps the code that it came with"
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
