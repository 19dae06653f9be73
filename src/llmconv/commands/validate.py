"""llmconv validate. torch is imported only to run, so a recipe that skips it stays quick."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmconv.build.plan import BuildPlan
from llmconv.commands import Job
from llmconv.commands.subjects import open_subject
from llmconv.commands.validate_server import validate_server
from llmconv.convert.families import MODEL_TYPES
from llmconv.convert.plan import Plan
from llmconv.errors import InputError
from llmconv.events import remembering_warnings, warn, warnings_so_far
from llmconv.files.folders import Folder, local_folder, open_folder
from llmconv.hf.prompt_file import read_prompts
from llmconv.inputs.fine_tune import FineTune
from llmconv.inputs.reference import LiveReference, PromptReader
from llmconv.option_types import Scope
from llmconv.options import BuildOptions, ConvertOptions, ValidateOptions
from llmconv.results import ValidationResult
from llmconv.store.fingerprints import fingerprint
from llmconv.store.manifest import MANIFEST, InputSnapshot, Provenance, timestamp, unchanged
from llmconv.text import command, listing
from llmconv.trtllm.engine import open_engine
from llmconv.trtllm.machine import package_version, require_gpus, visible_gpus
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import RECORD_AGAIN, Coverage, Golden, load_golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.reports import (
    check_reports,
    mark_unfinished,
    red_on_failure,
    report_paths,
    write_reports,
)
from llmconv.version import __version__

if TYPE_CHECKING:
    from llmconv.validate.reference.rows import ReferenceRows
    from llmconv.validate.subjects.base import Subject


def validate_with(arguments: dict[str, Any]) -> ValidationResult:
    """Even a bad option must not leave an earlier green report in place."""
    reports = report_paths(arguments["report"])
    with remembering_warnings(), red_on_failure(reports):
        mark_unfinished(reports)
        options = ValidateOptions(**arguments)
        return ValidateJob(options).run() if options.url is None else validate_server(options)


class ValidateJob(Job[ValidationResult]):
    def __init__(
        self,
        options: ValidateOptions,
        fine_tune: FineTune | None = None,
        after: Plan | BuildPlan | None = None,
        read: PromptReader = read_prompts,
    ) -> None:
        """`after` plans the checkpoint or engine that is yet to be written."""
        self.options, self._after = options, after
        self._engine_limits: LengthLimits | None = None
        check_reports(options.report)
        if after is None:
            _ = self._subjects  # a mistyped subject is reported before the Hub is asked for a model
        # Taken before the file is loaded, so that a later edit never passes for what was read.
        self._golden_fingerprint = options.golden and fingerprint(options.golden)
        self._reference: Golden | LiveReference = (
            load_golden(options.golden)
            if options.golden
            else LiveReference(options, fine_tune, read)
        )

    def record_also_for(self, later: "ValidateJob") -> None:
        """Record the reference once, for this job and for a later one that checks an engine."""
        mine, theirs = (
            (job.options.golden, job.options.prompts, job.options.device, job.options.no_cache)
            for job in (self, later)
        )
        if mine == theirs and not self.options.no_cache and isinstance(later._after, BuildPlan):
            limits = later._after.limits
            self._engine_limits = LengthLimits(limits.max_input_len, limits.max_seq_len)

    @cached_property
    def _folder(self) -> Folder:
        options = self.options
        location = options.merged_dir or options.checkpoint_dir or options.engine_dir or ""
        return local_folder(location) if options.runtime == "trtllm" else open_folder(location)

    @cached_property
    def _lora(self) -> Folder | None:
        return local_folder(self.options.lora_dir) if self.options.lora_dir else None

    @cached_property
    def _subjects(self) -> tuple[InputSnapshot, ...]:
        return tuple(InputSnapshot.of("subject", f) for f in (self._folder, self._lora) if f)

    @property
    def provenance(self) -> Provenance:
        """All that decides the verdict."""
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
        with unchanged(*self._subjects, *live):
            subject = open_subject(self._folder, self._lora, self.options)
            # A quantized engine is judged by its checkpoint, which is then an input too.
            with unchanged(InputSnapshot.of("subject", (subject.simulated_by or subject).folder)):
                result = self._judge(subject)
        result = replace(
            result, created=timestamp(), version=__version__, warnings=warnings_so_far()
        )
        write_reports(self.options.report, result)
        return result

    def _judge(self, subject: "Subject") -> ValidationResult:
        from llmconv.validate.judge.comparison import compare
        from llmconv.validate.judge.lora import precision_unmerged

        golden, precision = self._golden_for(subject)
        _warn_of_other_origin(subject, golden)
        if subject.lora:
            precision = precision_unmerged(golden, precision)
        live = isinstance(self._reference, LiveReference)
        reference = str(self._reference) if live else f"the golden file {self.options.golden}"
        weights = self._weights_for(subject, golden)
        result = compare(golden, subject, precision, self.options, reference, weights)
        if result.verified:
            result = _unless_files_are_lost(subject, result)
        return replace(
            result, next_command=_next_command(subject, golden) if result.verified else None
        )

    def _weights_for(self, subject: "Subject", golden: Golden) -> "ReferenceRows | None":
        """The reference's own values, if at hand, for what a sketch is too coarse to check."""
        on_cpu = subject.simulated_by or subject
        has_codes = any(rank.holds_codes(name) for rank in on_cpu.decoded for name in rank.matrices)
        if subject.lora and not golden.has_adapter:
            raise InputError(
                "--lora-dir needs a reference with the adapter that it stands for",
                fix="pass that as --adapter-dir",
            )
        if golden.is_format_1 and (has_codes or subject.lora):
            raise InputError(
                "a golden file of format 1 cannot judge quantized weights or unmerged adapters",
                fix=RECORD_AGAIN,
            )
        if isinstance(self._reference, Golden):
            if has_codes and subject.lora:
                raise InputError(
                    "a golden file cannot tell an unmerged adapter from quantization's noise",
                    fix="pass --adapter-dir in its place",
                )
            return None
        from llmconv.validate.reference.rows import ReferenceRows

        live = self._reference
        return ReferenceRows(lambda: live.model, golden.description.stochastic_in)

    def _golden_for(self, subject: "Subject") -> tuple[Golden, str]:
        """The reference's recording, and the precision of the subject's weights."""
        from llmconv.validate.judge.bounds import coverage_for
        from llmconv.weights.torch_io import require_device

        reference = self._reference
        found: dict[str, str] = {}
        has_adapter = bool(self.options.adapter_dir or getattr(reference, "has_adapter", False))

        def needs(facts: ModelFacts) -> tuple[LengthLimits, Coverage]:
            if not found:
                subject.check_fits(facts)
                require_device(self.options.device)
                subject.check_machine()
                found["precision"] = subject.precision(facts, has_adapter)
            if limits := self._engine_limits:
                return replace(limits, max_total=min(limits.max_total, facts.positions)), Coverage()
            coverage = coverage_for(facts, subject, found["precision"])
            if subject.quantization:  # its cost takes all the prompts, and the bare base
                whole = coverage.model_copy(update={"brief": False})
                coverage = Coverage() if subject.on_gpu else whole
            return subject.limits(facts), coverage

        if isinstance(reference, Golden):
            needs(reference.facts)
            return reference, found["precision"]
        return reference.golden(needs), found["precision"]


def _unless_files_are_lost(subject: "Subject", result: ValidationResult) -> ValidationResult:
    """The checks pass over a missing tokenizer, since other tools' folders often have none."""
    folder, written = subject.folder, subject.manifest.files if subject.manifest else {}
    lost = [name for name in written if not folder.has(name) and not name.endswith(".log")]
    if not lost:
        return result
    return replace(
        result,
        verdict="mismatch",
        summary=f"mismatch: {folder.label} has lost files since it was written",
        causes=(f"Its manifest lists {listing(lost, 5)}, which it lacks.",),
        fixes=("copy the whole folder again, or write it again with --force",),
    )


def _warn_of_other_origin(subject: "Subject", golden: Golden) -> None:
    made_from = subject.manifest.inputs if subject.manifest and subject.kind != "engine" else []
    # A checkpoint's one input is often the merge of the reference's model and adapters.
    if len(made_from) == 1 and len(golden.description.inputs) > 1:
        return
    ours = subject.manifest and subject.manifest.options.get("trained_on")
    theirs = golden.description.trained_on
    if made_from and ours != theirs:
        warn(
            f"{subject.folder.label} was made with --trained-on {ours or 'unset'}, "
            f"and the reference has {theirs or 'it unset'}; they must agree"
        )
    if made_from and [o.digest for o in made_from] != [o.digest for o in golden.description.inputs]:
        names = " + ".join(origin.location for origin in made_from)
        warn(
            f"the manifest of {subject.folder.label} names other files than the reference: {names}"
        )


def _next_command(subject: "Subject", golden: Golden) -> str:
    label = subject.folder.label
    if subject.kind == "checkpoint":
        lora = subject.lora and _with_its_siblings(subject.lora.folder)
        return BuildOptions.command_line(checkpoint_dir=label, lora_dir=lora)
    if subject.kind == "engine":
        return open_engine(subject.folder).serve_command()
    if subject.on_gpu or subject.quantization or golden.facts.model_type not in MODEL_TYPES:
        return command("trtllm-serve", label)
    return ConvertOptions.command_line(model_dir=label)


def _with_its_siblings(lora: Folder) -> str:
    """The folder of all the exports, if this is one of several: an engine must fit each."""
    parent = Path(lora.label).parent
    exports = [path.parent for path in parent.glob(f"*/{MANIFEST}")]
    adapters = [path.parent for path in parent.glob("*/adapter_config.json")]
    is_one_of_them = len(adapters) > 1 and set(adapters) <= set(exports)
    return str(parent) if is_one_of_them else lora.label
