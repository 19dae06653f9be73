"""Opens what `validate` is to check. Each kind imports only the libraries that it needs."""

from typing import TYPE_CHECKING

from llmconv.files.folders import Folder
from llmconv.options import ValidateOptions

if TYPE_CHECKING:
    from llmconv.validate.subjects.base import Subject


def open_subject(place: Folder, lora: Folder | None, options: ValidateOptions) -> "Subject":
    if options.checkpoint_dir:
        from llmconv.validate.subjects.checkpoint import CheckpointSubject

        return CheckpointSubject(place, lora)
    if options.engine_dir:
        from llmconv.validate.subjects.engine import EngineSubject

        return EngineSubject(place, options.timeout, lora, options.max_kl is not None)
    if options.runtime == "trtllm":
        from llmconv.validate.subjects.pytorch_backend import PyTorchBackendSubject

        return PyTorchBackendSubject(place, options.timeout, options.tp_size)
    from llmconv.validate.subjects.merged import MergedSubject

    return MergedSubject(place, options.device)
