"""llmconv validate."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from llmconv.commands.reference import open_reference
from llmconv.engine import OWN_TOKENIZER, open_engine
from llmconv.errors import InputError
from llmconv.events import note, warn
from llmconv.folders import local_folder, open_folder
from llmconv.hf.naming import NAMINGS
from llmconv.options import Inputs, Location, ValidateOptions
from llmconv.results import ValidationResult
from llmconv.text import command
from llmconv.validate.bounds import noise_dtypes
from llmconv.validate.comparison import compare
from llmconv.validate.golden import Golden, load_golden
from llmconv.validate.reference.loading import quietly, require_device
from llmconv.validate.reports import check_reports, write_reports
from llmconv.validate.runners.checkpoint import CheckpointSubject
from llmconv.validate.runners.merged import MergedSubject
from llmconv.validate.runners.trtllm import EngineSubject, PyTorchBackendSubject
from llmconv.validate.subject import Subject


def run_validate(
    inputs: Inputs,
    golden_file: Path | None,
    subjects: Mapping[str, Location | None],
    options: ValidateOptions,
) -> ValidationResult:
    _check_usage(inputs, golden_file, subjects, options)
    check_reports(options.reports, [path for path in (golden_file, options.prompts) if path])
    with quietly():
        subject = _open_subject(subjects, options)
        if golden_file:
            golden, reference = load_golden(golden_file), f"the golden file {golden_file}"
            subject.check_fits(golden.facts)
            require_device(options.device)
            subject.check_machine()
        else:
            live = open_reference(inputs, options.prompts, options.device)
            subject.check_fits(live.facts)
            subject.check_machine()
            runs = noise_dtypes(live.facts, subject)
            golden = live.record(subject.room(live.facts), [subject.precision], runs)
            adapters = "".join(f" + {folder.label}, unmerged" for folder in live.sources.adapters)
            place = "the GPU" if options.device == "cuda" else "the CPU"
            reference = f"{live.sources.model.label}{adapters}, in transformers on {place}"
        _warn_of_other_origin(subject, golden)
        result = compare(golden, subject, subject.run(golden), options.overrides, reference)
    if result.verified:
        result = replace(result, next_command=_next_command(subject, golden))
    write_reports(options.reports, result)
    return result


def _check_usage(
    inputs: Inputs,
    golden: Path | None,
    subjects: Mapping[str, Location | None],
    options: ValidateOptions,
) -> None:
    if sum(location is not None for location in subjects.values()) != 1:
        raise InputError(
            "validate takes exactly one subject",
            fix="pass one of --merged-dir, --checkpoint-dir and --engine-dir",
        )
    if (golden is None) == (inputs.model is None):
        raise InputError("validate takes exactly one reference", fix="pass --model-dir or --golden")
    if golden and (inputs.adapters or options.prompts):
        raise InputError(
            "a golden file has its own adapter and prompts",
            fix="pass --adapter-dir and --prompts to `llmconv golden` instead",
        )
    if options.runtime == "trtllm" and subjects.get("checkpoint") is not None:
        raise InputError(
            "--runtime trtllm cannot run a checkpoint", fix="pass --merged-dir, or build an engine"
        )
    if options.tp_size > 1 and not (options.runtime == "trtllm" and subjects.get("merged")):
        raise InputError(
            "--tp-size applies only to --merged-dir with --runtime trtllm",
            fix="leave it out: a checkpoint or engine has its own layout",
        )


def _open_subject(subjects: Mapping[str, Location | None], options: ValidateOptions) -> Subject:
    kind, location = next((kind, path) for kind, path in subjects.items() if path is not None)
    if kind == "checkpoint":
        return CheckpointSubject(local_folder(location))
    if kind == "engine":
        return EngineSubject(local_folder(location), options.timeout)
    if options.runtime == "trtllm":
        return PyTorchBackendSubject(local_folder(location), options.timeout, options.tp_size)
    return MergedSubject(open_folder(location), options.device)


def _warn_of_other_origin(subject: Subject, golden: Golden) -> None:
    made_from = subject.manifest.inputs if subject.manifest and subject.kind != "engine" else []
    # One step back: a checkpoint's model is often the merge of the reference's inputs.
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
        return command("llmconv", "build", "--checkpoint-dir", label)
    if subject.kind == "engine":
        if golden.has_adapter:
            note(OWN_TOKENIZER)
        return open_engine(subject.folder).serve_command(golden.description.inputs[0].location)
    if subject.on_gpu or golden.facts.model_type not in NAMINGS:
        return command("trtllm-serve", label)
    return command("llmconv", "convert", "--model-dir", label)
