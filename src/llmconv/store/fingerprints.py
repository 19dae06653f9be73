"""Detect whether files have changed, without reading large ones whole."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llmconv.errors import InputError
from llmconv.files.documents import read_bytes, read_json, unreadable
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.weights.files import leaves_folder

# Stored manifests and golden files hold digests, so these two patterns must never change.
_IN_DIGEST = re.compile(
    r".*\.(safetensors|bin|engine|jinja|model)|"
    r".*(config|index|token|vocab|merges|template|tekken).*\.(json|txt)"
)
_ONLY_COPIED = re.compile(r".*\.(py|tiktoken|spm|codes)|tokenizer\.model\..*|additional_chat.*/.*")
# Other files that a stage or a server reads: those of rarer tokenizers, Triton and trtllm-serve.
_ALSO_READ = re.compile(
    r".*\.(bpe|tokenizer|npy)|(normalizer|emoji|byte_maps|word_\w+)\.json|dict\.txt|serve\.yaml"
)
_QUOTED_FILE = re.compile(rb"""["']([\w-]+(?:\.\w+)+)["']""")
_HASHED_WHOLE = 1 << 22
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 12


class Stamp(NamedTuple):
    """A file's metadata. `cp -p` and `rsync -t` can preserve only the first two fields."""

    size: int
    modified: int
    changed: int
    inode: int


def digested_files(root: Path) -> list[str]:
    """Return the names of the files that a folder's digest covers."""
    names = set(filter(_IN_DIGEST.fullmatch, _matching(root, "[!.]*")))
    if "rank0.safetensors" in names:
        names |= _matching(root, f"{TOKENIZER_FOLDER}/**/*")
    # A config or an index may place the weights in a subfolder, under any name.
    names |= _named_in(root / "config.json", "transformers_weights")
    for index in [name for name in names if name.endswith(".index.json")]:
        names |= _named_in(root / index, "weight_map")
    return _existing(root, (name for name in names if not _ONLY_COPIED.fullmatch(name)))


def read_files(root: Path) -> list[str]:
    """Return the files that a stage or a server may read. Others, such as logs, may change."""
    top = _matching(root, "[!.]*")
    names = {name for name in top if _ONLY_COPIED.fullmatch(name) or _ALSO_READ.fullmatch(name)}
    names |= _matching(root, "additional_chat_templates/*")
    names |= _matching(root, f"{TOKENIZER_FOLDER}/**/*")
    return _existing(root, {*names, *digested_files(root), *_named_by_own_code(root)})


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        return Stamp(-1, -1, -1, -1)
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def fingerprint(path: Path) -> str | None:
    """Return a hash that changes with any edit. A large file's hash includes its Stamp.

    Return None for a missing file, and for a pipe, because reading would drain it.
    """
    if not os.path.isfile(path):
        return None
    now, digest = stamp(path), sampled_digest(path)
    return hashed([digest, now]) if now.size > _HASHED_WHOLE else digest


def fingerprints(folder: Path) -> dict[str, str | None]:
    """Return the fingerprint of every file at any depth, except hidden ones such as .DS_Store."""
    return {n: fingerprint(folder / n) for n in _existing(folder, _matching(folder, "**/[!.]*"))}


def sampled_digest(path: Path) -> str:
    """Hash a small file whole, or samples of a large one. Copies of a file hash the same."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= _HASHED_WHOLE:
                return hashlib.sha256(file.read()).hexdigest()
            digest = hashlib.sha256(str(size).encode())
            for offset in range(0, size, size // _SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
            return digest.hexdigest()
    except OSError as error:
        raise unreadable(path, error) from error


def hashed(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _matching(root: Path, pattern: str) -> set[str]:
    return {path.relative_to(root).as_posix() for path in root.glob(pattern)}


def _existing(root: Path, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if os.path.isfile(root / name))


def _named_in(path: Path, key: str) -> set[str]:
    """Return the files that a JSON file names under `key`. Other code reports invalid JSON."""
    try:
        value = read_json(path).get(key)
    except InputError:
        return set()
    names = value.values() if isinstance(value, dict) else [value]
    return {name for name in names if isinstance(name, str) and not leaves_folder(name)}


def _named_by_own_code(root: Path) -> set[str]:
    """Return the file names quoted in a folder's custom code, which may read those files."""
    names: set[str] = set()
    with suppress(InputError):
        if any("auto_map" in read_json(path) for path in root.glob("[!.]*_config.json")):
            for code in root.glob("[!.]*.py"):
                names.update(name.decode() for name in _QUOTED_FILE.findall(read_bytes(code)))
    return names
