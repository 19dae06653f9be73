"""Opens what `validate` is to check. Each kind imports only the libraries that it needs."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from llmconv.errors import InputError
from llmconv.files.folders import Folder, local_folder
from llmconv.options import ValidateOptions
from llmconv.store.manifest import InputSnapshot

if TYPE_CHECKING:
    from llmconv.validate.subjects.base import Subject


def open_subject(folder: Folder, lora: Folder | None, options: ValidateOptions) -> "Subject":
    if options.checkpoint_dir:
        from llmconv.validate.subjects.checkpoint import CheckpointSubject

        return CheckpointSubject(folder, lora)
    if options.engine_dir:
        from llmconv.validate.subjects.engine import EngineSubject

        return _with_simulation(EngineSubject(folder, options.timeout, lora), options)
    from llmconv.validate.subjects.merged import MergedSubject
    from llmconv.validate.subjects.pytorch_backend import PyTorchBackendSubject

    if options.runtime == "trtllm":
        subject = PyTorchBackendSubject(folder, options.timeout, options.tp_size)
        if subject.quantization:
            subject.simulated_by, subject.decoded = MergedSubject(folder, options.device), ()
        return subject
    return MergedSubject(folder, options.device)


def _with_simulation(engine: "Subject", options: ValidateOptions) -> "Subject":
    """Give a quantized engine the checkpoint that it was built from: there, or moved with it."""
    from llmconv.validate.subjects.checkpoint import CheckpointSubject

    if engine.config is None or not engine.config.quantization.is_on:
        return engine
    engine.quantization = engine.config.quantization
    lora = engine.lora.folder if engine.lora else None
    for origin in engine.manifest.inputs if engine.manifest else ():
        beside = Path(engine.folder.label).absolute().parent / Path(origin.location).name
        for folder in (local_folder(p) for p in (Path(origin.location), beside) if p.is_dir()):
            if InputSnapshot.of("checkpoint", folder).record().digest == origin.digest:
                with suppress(InputError):  # a scheme that the executor lacks
                    engine.simulated_by = CheckpointSubject(folder, lora)
                    return engine
    if options.max_kl is None:
        raise InputError(
            f"{engine.folder.label} is quantized, and its checkpoint cannot be simulated",
            cause="that simulation says what the engine should cost; the checkpoint has moved or "
            "changed, has a scheme that llmconv lacks, or was not built by llmconv",
            fix="put the checkpoint beside the engine, or state the cost to accept with --max-kl",
        )
    return engine
