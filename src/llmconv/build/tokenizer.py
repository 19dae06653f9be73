"""Find the tokenizer, chat template and configs that go into an engine's folder."""

from llmconv.files.documents import read_bytes
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.engine import GENERATION_CONFIG


def files_for_engine(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the files' contents, by path in the engine's folder. Empty if there are none."""
    files = _carried(checkpoint) or _loose(checkpoint)
    placed = {f"{TOKENIZER_FOLDER}/{name}": data for name, data in files.items()}
    if GENERATION_CONFIG in files:  # the server looks for this one beside the engine
        placed[GENERATION_CONFIG] = files[GENERATION_CONFIG]
    return placed


def _carried(checkpoint: Checkpoint) -> dict[str, bytes]:
    root = checkpoint.folder.path(TOKENIZER_FOLDER)
    paths = (path for path in sorted(root.rglob("[!.]*")) if not path.is_dir())
    return {path.relative_to(root).as_posix(): read_bytes(path) for path in paths}


def _loose(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the tokenizer files that another converter, or the user, put beside the weights."""
    folder = checkpoint.folder
    files = tokenizer_files([folder]).contents()
    if GENERATION_CONFIG in folder.names:
        files[GENERATION_CONFIG] = read_bytes(folder.path(GENERATION_CONFIG))
    return files
