"""Finds the tokenizer, chat template and configs that go into an engine's folder."""

from llmconv.commands.fine_tune import FineTune
from llmconv.errors import LlmconvError
from llmconv.events import Silent, listening, note, warn
from llmconv.files.documents import read_bytes
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.options import FineTuneOptions
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.engine import GENERATION_CONFIG


def files_for_engine(checkpoint: Checkpoint) -> dict[str, bytes]:
    """By their path in the engine's folder. Empty if none can be had."""
    files = _carried(checkpoint) or _from_its_inputs(checkpoint) or _loose(checkpoint)
    placed = {f"{TOKENIZER_FOLDER}/{name}": data for name, data in files.items()}
    if GENERATION_CONFIG in files:  # the server looks for this one beside the engine
        placed[GENERATION_CONFIG] = files[GENERATION_CONFIG]
    return placed


def _carried(checkpoint: Checkpoint) -> dict[str, bytes]:
    root = checkpoint.folder.path(TOKENIZER_FOLDER)
    paths = (path for path in sorted(root.rglob("[!.]*")) if not path.is_dir())
    return {path.relative_to(root).as_posix(): read_bytes(path) for path in paths}


def _from_its_inputs(checkpoint: Checkpoint) -> dict[str, bytes]:
    """An earlier llmconv wrote none, but recorded the model. It serves only if it is unchanged."""
    from llmconv.merge.folder import files_for_serving  # a dry run needs no numpy

    manifest, label = checkpoint.manifest, checkpoint.folder.label
    if not (manifest and manifest.fine_tune_options()):
        return {}
    reason = "they are gone"
    if manifest.inputs_are_at_hand():
        try:
            with listening(Silent()):
                model = FineTune(FineTuneOptions(**manifest.fine_tune_options()))
                files = files_for_serving(
                    model.merged, model.adapter_folders, checkpoint.config.dtype
                )
            if [s.record().digest for s in model.snapshots] == [i.digest for i in manifest.inputs]:
                note(f"{label} carries no tokenizer, so it is taken from the model behind it")
                return files
            reason = "they have changed since"
        except LlmconvError as error:
            reason = error.message
    warn(f"{label} carries no tokenizer, and the files that it was made from give none: {reason}")
    return {}


def _loose(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Files that another converter, or the user, put beside the weights."""
    folder = checkpoint.folder
    files = tokenizer_files([folder]).contents()
    if GENERATION_CONFIG in folder.names:
        files[GENERATION_CONFIG] = read_bytes(folder.path(GENERATION_CONFIG))
    return files
