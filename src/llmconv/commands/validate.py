"""llmconv validate. torch is imported only to run, so a recipe that skips it stays quick."""

from dataclasses import replace
from functools import cached_property

from llmconv.build.plan import BuildPlan
from llmconv.commands.fine_tune import FineTune
from llmconv.commands.job import Job
from llmconv.convert.families import MODEL_TYPES
from llmconv.convert.plan import Plan
from llmconv.events import note, warn
from llmconv.files.folders import Folder, local_folder, open_folder
from llmconv.hf.prompt_file import read_prompts
from llmconv.option_types import Scope
from llmconv.options import BuildOptions, ConvertOptions, ValidateOptions
from llmconv.results import ValidationResult
from llmconv.store.manifest import InputSnapshot, Provenance, file_digest
from llmconv.text import command
from llmconv.trtllm.engine import OWN_TOKENIZER, open_engine
from llmconv.trtllm.machine import package_version, require_gpus, visible_gpus
from llmconv.validate.golden.file import Golden, load_golden
from llmconv.validate.judge.bounds import noise_dtypes
from llmconv.validate.judge.comparison import compare
from llmconv.validate.reports import check_reports, write_reports
from llmconv.validate.subjects.base import Subject


class ValidateJob(Job[ValidationResult]):
    def __init__(
        self,
        options: ValidateOptions,
        fine_tune: FineTune | None = None,
        after: Plan | BuildPlan | None = None,
    ) -> None:
        """`after` plans the checkpoint or engine that is yet to be written."""
        self.options, self._after = options, after
        self._files = [path for path in (options.golden, options.prompts) if path]
        check_reports(options.report, self._files)
        self._entries = read_prompts(options.prompts) if options.prompts else None
        if after is None:
            _ = self._folder  # a mistyped subject is reported before the Hub is asked for a model
        self._reference: Golden | FineTune = (
            load_golden(options.golden) if options.golden else fine_tune or FineTune(options)
        )

    @cached_property
    def _folder(self) -> Folder:
        options = self.options
        location = options.merged_dir or options.checkpoint_dir or options.engine_dir or ""
        return local_folder(location) if options.runtime == "trtllm" else open_folder(location)

    @property
    def provenance(self) -> Provenance:
        """All that decides the verdict."""
        settings = self.options.values(Scope.MANIFEST) | {
            "prompts": None,  # these two count by their contents
            "golden": None,
            "files": [file_digest(path) for path in self._files],
            "report": [str(path.resolve()) for path in self.options.report],
            "packages": [package_version(name) for name in ("torch", "transformers", "peft")],
        }
        if self.options.engine_dir:
            gpus = [gpu.compute_capability for gpu in visible_gpus()]
            settings["toolchain"] = [package_version("tensorrt_llm"), *gpus[:1]]
        live = self._reference.snapshots if isinstance(self._reference, FineTune) else ()
        return Provenance(
            "validation", (*live, InputSnapshot.of("subject", self._folder)), settings
        )

    def check_machine(self) -> None:
        if isinstance(self._after, BuildPlan):
            require_gpus(self._after.config.mapping.world_size, "validating the engine")

    def run(self) -> ValidationResult:
        from llmconv.hf.live.loading import quietly

        with quietly():
            subject = self._open_subject()
            golden, reference = self._golden_for(subject)
            _warn_of_other_origin(subject, golden)
            result = compare(golden, subject, subject.run(golden), self.options, reference)
        if result.verified:
            result = replace(result, next_command=_next_command(subject, golden))
        write_reports(self.options.report, result)
        return result

    def _open_subject(self) -> Subject:
        from llmconv.validate.subjects.checkpoint import CheckpointSubject
        from llmconv.validate.subjects.merged import MergedSubject
        from llmconv.validate.subjects.trtllm import EngineSubject, PyTorchBackendSubject

        options, folder = self.options, self._folder
        if options.checkpoint_dir:
            return CheckpointSubject(folder)
        if options.engine_dir:
            return EngineSubject(folder, options.timeout)
        if options.runtime == "trtllm":
            return PyTorchBackendSubject(folder, options.timeout, options.tp_size)
        return MergedSubject(folder, options.device)

    def _golden_for(self, subject: Subject) -> tuple[Golden, str]:
        """The reference's outputs, from the golden file or recorded now, and their description."""
        from llmconv.commands.reference import LiveReference
        from llmconv.hf.live.loading import require_device

        reference, device = self._reference, self.options.device
        if isinstance(reference, Golden):
            subject.check_fits(reference.facts)
            require_device(device)
            subject.check_machine()
            return reference, f"the golden file {self.options.golden}"
        live = LiveReference(reference, self._entries, device)
        subject.check_fits(live.facts)
        subject.check_machine()
        runs = noise_dtypes(live.facts, subject)
        golden = live.record(subject.limits(live.facts), [subject.precision], runs)
        adapters = "".join(f" + {folder.label}, unmerged" for folder in reference.adapter_folders)
        place = "the GPU" if device == "cuda" else "the CPU"
        return golden, f"{reference.base_folder.label}{adapters}, in transformers on {place}"


def _warn_of_other_origin(subject: Subject, golden: Golden) -> None:
    made_from = subject.manifest.inputs if subject.manifest and subject.kind != "engine" else []
    # A checkpoint's one input is often the merge of the reference's model and adapters.
    if len(made_from) == 1 and len(golden.description.inputs) > 1:
        return
    if made_from and [o.digest for o in made_from] != [o.digest for o in golden.description.inputs]:
        names = " + ".join(origin.location for origin in made_from)
        warn(
            f"the manifest of {subject.folder.label} names other files than the reference: {names}"
        )


def _next_command(subject: Subject, golden: Golden) -> str:
    label = subject.folder.label
    if subject.kind == "checkpoint":
        return BuildOptions.command_line(checkpoint_dir=label)
    if subject.kind == "engine":
        if golden.has_adapter:
            note(OWN_TOKENIZER)
        return open_engine(subject.folder).serve_command(golden.description.inputs[0].location)
    if subject.on_gpu or golden.facts.model_type not in MODEL_TYPES:
        return command("trtllm-serve", label)
    return ConvertOptions.command_line(model_dir=label)
