"""llmconv validate. torch is imported only in `run`, so a recipe that skips it stays quick."""

from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llmconv.build.plan import BuildPlan
from llmconv.commands import Job
from llmconv.convert.plan import Plan
from llmconv.data.samples import read_data
from llmconv.events import remembering_warnings, warnings_so_far
from llmconv.files.folders import Folder, local_folder, open_folder
from llmconv.inputs.fine_tune import FineTune
from llmconv.inputs.reference import DataReader, LiveReference
from llmconv.merge.folder import MergedFolder
from llmconv.option_types import Scope
from llmconv.options import ValidateOptions
from llmconv.results import ValidationResult
from llmconv.store.fingerprints import fingerprint
from llmconv.store.manifest import InputSnapshot, Provenance, timestamp, unchanged
from llmconv.trtllm.machine import package_version, require_gpus, visible_gpus
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import Coverage, Golden
from llmconv.validate.golden.loading import load_golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.reports import (
    check_reports,
    mark_unfinished,
    red_on_failure,
    report_paths,
    write_reports,
)
from llmconv.validate.server.address import Address, parse_address
from llmconv.validate.subjects.opening import open_subject
from llmconv.version import __version__

if TYPE_CHECKING:
    from llmconv.validate.subjects.base import Comparison, Subject


def validate_with(arguments: dict[str, Any]) -> ValidationResult:
    """Validate, and overwrite the reports on any failure, so that no old "verified" remains."""
    reports = report_paths(arguments["report"])
    with remembering_warnings(), red_on_failure(reports):
        mark_unfinished(reports)
        return ValidateJob(ValidateOptions(**arguments)).run()


class ValidateJob(Job[ValidationResult]):
    def __init__(
        self,
        options: ValidateOptions,
        fine_tune: FineTune | None = None,
        after: MergedFolder | Plan | BuildPlan | None = None,
        read: DataReader = read_data,
    ) -> None:
        """In a recipe, `after` is the plan of the subject, which is not yet written."""
        self.options, self._after = options, after
        self._engine_limits: LengthLimits | None = None
        check_reports(options.report)
        if after is None:
            _ = self._subjects  # a mistyped subject is reported before the Hub is asked for a model
        # Fingerprint the file before loading it, so that a later edit is noticed as a change.
        self._golden_fingerprint = options.golden and fingerprint(options.golden)
        self._reference: Golden | LiveReference = (
            load_golden(options.golden)
            if options.golden
            else LiveReference(options, fine_tune, read)
        )

    def record_also_for(self, later: "ValidateJob") -> None:
        """Record the reference once, for this job and for a later one that checks an engine."""
        mine, theirs = (
            (each.golden, each.prompts, each.prompts_columns, each.device, each.no_cache)
            for each in (self.options, later.options)
        )
        if mine == theirs and not self.options.no_cache and isinstance(later._after, BuildPlan):
            limits = later._after.limits
            self._engine_limits = LengthLimits(limits.max_input_len, limits.max_seq_len)

    @cached_property
    def _place(self) -> Folder | Address:
        options = self.options
        if options.url is not None:
            return parse_address(options.url)
        location = options.merged_dir or options.checkpoint_dir or options.engine_dir or ""
        return local_folder(location) if options.runtime == "trtllm" else open_folder(location)

    @cached_property
    def _lora(self) -> Folder | None:
        return local_folder(self.options.lora_dir) if self.options.lora_dir else None

    @cached_property
    def _served(self) -> Folder | None:
        return open_folder(self.options.served_dir) if self.options.served_dir else None

    @cached_property
    def _subjects(self) -> tuple[InputSnapshot, ...]:
        places = (self._place, self._lora, self._served)
        folders = [each for each in places if isinstance(each, Folder)]
        return tuple(InputSnapshot.of("subject", folder) for folder in folders)

    @property
    def provenance(self) -> Provenance:
        """Everything that can change the verdict."""
        live = self._reference if isinstance(self._reference, LiveReference) else None
        settings = self.options.values(Scope.MANIFEST) | {
            "prompts": None,  # these two count by their contents, as part of the reference
            "golden": None,
            "reference": live.key if live else self._golden_fingerprint,
            "report": [str(path.resolve()) for path in self.options.report],
            "packages": [package_version(name) for name in ("torch", "transformers", "peft")],
        }
        if self.options.engine_dir:
            gpus = [gpu.compute_capability for gpu in visible_gpus()]
            settings["toolchain"] = [package_version("tensorrt_llm"), *gpus[:1]]
        return Provenance("validation", self._subjects, settings)

    def check_machine(self) -> None:
        if isinstance(self._after, BuildPlan):
            require_gpus(self._after.config.mapping.world_size, "validating the engine")

    def run(self) -> ValidationResult:
        reference = self._reference
        live = reference.fine_tune.snapshots if isinstance(reference, LiveReference) else ()
        with (
            unchanged(*self._subjects, *live),
            closing(self._open()) as subject,
            # A quantized engine is judged by its checkpoint, which is then an input too.
            unchanged(*(InputSnapshot.of("subject", folder) for folder in subject.folders)),
        ):
            from llmconv.validate.comparison import compare

            result, _ = compare(subject, self._comparison_for(subject))
        result = replace(
            result, created=timestamp(), version=__version__, warnings=warnings_so_far()
        )
        write_reports(self.options.report, result)
        return result

    def _open(self) -> "Subject":
        place, lora, options = self._place, self._lora, self.options
        if isinstance(place, Folder):
            return open_subject(place, lora, options)
        from llmconv.validate.server.served import open_served
        from llmconv.validate.subjects.server import ServerSubject

        served = open_served(self._served, lora, options) if self._served else None
        return ServerSubject(
            place, options.served_model, options.timeout, options.concurrency, lora, served
        )

    def _comparison_for(self, subject: "Subject") -> "Comparison":
        """Return the reference, with all the outputs that this subject needs recorded."""
        from llmconv.validate.subjects.base import Comparison

        options, reference = self.options, self._reference
        if options.device == "cuda":
            from llmconv.weights.torch_io import require_device

            require_device(options.device)
        if isinstance(reference, Golden):
            subject.needs(reference.facts, reference.has_adapter)
            return Comparison(reference, options, f"the golden file {options.golden}")

        def needs(facts: ModelFacts) -> tuple[LengthLimits, Coverage]:
            own = subject.needs(facts, bool(options.adapter_dir))
            if limits := self._engine_limits:
                return replace(limits, max_total=min(limits.max_total, facts.positions)), Coverage()
            return own

        from llmconv.validate.reference.rows import ReferenceRows

        golden = reference.golden(needs)
        weights = ReferenceRows(lambda: reference.model, golden.description.stochastic_in)
        return Comparison(golden, options, str(reference), weights)
