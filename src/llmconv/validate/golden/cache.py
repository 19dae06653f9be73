"""Recordings of references, kept in the user's cache so that each model is run only once.

A file's key covers all that affects it: the inputs, the prompts, the device and the libraries.
One reference may have several, for subjects that needed different runs. The name ends in a
checksum of the file, which shows damage.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llmconv.errors import LlmconvError
from llmconv.store.output import write_whole_file
from llmconv.trtllm.machine import cache_dir
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.loading import load_golden

MOST_BYTES = 500_000_000


def recordings(key: str) -> Iterator[tuple[Path, Golden]]:
    """Yield the recordings for this key, skipping any that is damaged or unreadable."""
    for path in sorted(_folder().glob(f"{key}-*.safetensors")):
        with suppress(LlmconvError, OSError):
            if path.stem.endswith(_checksum(path.read_bytes())):
                yield path, load_golden(path)
            else:
                path.unlink()


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def keep(key: str, golden: Golden) -> None:
    """Store a recording, and drop those used least recently until the cache fits its bound."""
    with suppress(LlmconvError, OSError):  # a read-only home only makes the next run slower
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's prompts
        data = golden.to_bytes()
        write_whole_file(_folder() / f"{key}-{_checksum(data)}.safetensors", data)
        files = {path: path.stat() for path in _folder().iterdir()}
        total = 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            total += files[path].st_size
            if total > MOST_BYTES:
                path.unlink()


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _folder() -> Path:
    return cache_dir() / "references"
