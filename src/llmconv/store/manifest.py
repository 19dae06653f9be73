"""llmconv.json: where a folder came from, and the key that lets a recipe skip its stage."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.documents import Document, Json, parse_as, read_json, unreadable
from llmconv.files.folders import Folder
from llmconv.files.kinds import TOKENIZER_FOLDER
from llmconv.text import listing
from llmconv.version import __version__
from llmconv.weights.files import leaves_folder
from llmconv.weights.safetensors_file import changed_midway

MANIFEST = "llmconv.json"
FORMAT = 1

# The files that a stage may read. Changes to others, such as logs, do not count.
_INPUT_NAME = re.compile(
    r".*\.(safetensors|bin|engine|jinja|model)|"
    r".*(config|index|token|vocab|merges|template|tekken).*\.(json|txt)"
)
# What a merge only copies. A change means a new merge, but the model's digest stays the same.
_COPIED_NAME = re.compile(r".*\.(py|tiktoken|spm|codes)|tokenizer\.model\..*|additional_chat.*/.*")
_HASHED_WHOLE = 1 << 22
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 12


class Stamp(NamedTuple):
    """`cp -p` and `rsync -t` can keep a size and a modification time, but not the other two."""

    size: int
    modified: int
    changed: int
    inode: int


class InputRecord(Document):
    """How a manifest or golden file identifies one of its inputs."""

    role: str  # model, adapter or checkpoint
    location: str
    commit: str | None = None
    digest: str  # of small files, and of samples of large ones: the same wherever they are copied


class Manifest(Document):
    format: int = FORMAT
    kind: str  # merged, checkpoint, lora or engine
    key: str
    created: str
    inputs: list[InputRecord]
    options: Json
    versions: dict[str, str]
    files: dict[str, int]  # sizes in bytes
    attention_windows: list[int] | None = None
    weights_precision: str | None = None
    gpu: dict[str, str] | None = None
    calibration: Json | None = None  # the samples' source, sizes and digest, and the device

    def fine_tune_options(self) -> Json:
        """The options that name its model and adapters again. Empty if it records no model."""
        model = next((item for item in self.inputs if item.role == "model"), None)
        if model is None:
            return {}
        adapters = [item for item in self.inputs if item.role == "adapter"]
        commits = [item.commit or "" for item in adapters]
        return {
            "model_dir": model.location,
            "revision": model.commit,
            "adapter_dir": [item.location for item in adapters],
            "adapter_revision": commits if any(commits) else [],
            "trained_on": self.options.get("trained_on"),
        }

    def inputs_are_at_hand(self) -> bool:
        """Whether each is on the Hub, or still in its place. It may have changed there."""
        return all(item.commit or os.path.isdir(item.location) for item in self.inputs)

    def stale_files(self, folder: Path) -> list[str]:
        return [
            name
            for name, size in self.files.items()
            if not (folder / name).is_file() or (folder / name).stat().st_size != size
        ]


@dataclass(frozen=True)
class InputSnapshot:
    """An input folder, with its files' stamps when it was opened."""

    role: str
    folder: Folder
    stamps: dict[str, Stamp]

    @classmethod
    def of(cls, role: str, folder: Folder) -> "InputSnapshot":
        return cls(role, folder, _stamps(folder))

    def record(self) -> InputRecord:
        folder = self.folder
        location = folder.label if folder.commit or not folder.root else str(folder.root.resolve())
        names = (name for name in self.stamps if not _COPIED_NAME.fullmatch(name))
        digest = _hash(folder.commit or {n: _sampled_digest(folder.path(n)) for n in names})
        return InputRecord(role=self.role, location=location, commit=folder.commit, digest=digest)

    @property
    def beyond_digest(self) -> list[Stamp]:
        """The stamps of the files that the digest only samples, or leaves out."""
        stamps = self.stamps.items()
        return [s for name, s in stamps if s.size > _HASHED_WHOLE or _COPIED_NAME.fullmatch(name)]

    def check_unchanged(self) -> None:
        for name, stamp in self.stamps.items():
            if _stamp(self.folder.path(name)) != stamp:
                raise changed_midway(self.folder.describe(name))


@dataclass(frozen=True)
class Provenance:
    """The inputs and options of a job. Two jobs with the same `key` write the same output."""

    kind: str
    inputs: tuple[InputSnapshot, ...]
    options: Json

    @property
    def key(self) -> str:
        inputs = [(item.record().digest, item.beyond_digest) for item in self.inputs]
        return _hash([self.kind, __version__, inputs, self.options])

    def manifest(
        self, folder: Path, versions: Mapping[str, str] | None = None, **settings: object
    ) -> Manifest:
        return Manifest.model_validate(
            {
                "kind": self.kind,
                "key": self.key,
                "created": timestamp(),
                "inputs": [item.record() for item in self.inputs],
                "options": self.options,
                "versions": {"llmconv": __version__, "python": platform.python_version()}
                | dict(versions or {}),
                "files": {
                    path.relative_to(folder).as_posix(): path.stat().st_size
                    for path in sorted(folder.rglob("*"))
                    if path.is_file()
                },
                **settings,
            }
        )


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def read_manifest(folder: Folder) -> Manifest | None:
    """The folder's manifest. Folders are judged by their contents, so a bad one only warns."""
    if MANIFEST not in folder.names:
        return None
    where = folder.describe(MANIFEST)
    try:
        manifest = parse_as(Manifest, read_json(folder.path(MANIFEST)), where)
    except InputError as error:
        warn(f"{error.message}, so it is ignored")
        return None
    if manifest.format > FORMAT:
        warn(f"{where} has format {manifest.format}, from a newer llmconv, so it is ignored")
        return None
    if folder.root and (stale := manifest.stale_files(folder.root)):
        warn(f"{where} disagrees with the files: {listing(stale, 3)} changed since it was written")
    return manifest


def file_digest(path: Path) -> list[object]:
    """A value that changes when the file does."""
    return [_sampled_digest(path), path.stat().st_size > _HASHED_WHOLE and _stamp(path)]


def _stamps(folder: Folder) -> dict[str, Stamp]:
    if (root := folder.root) is None:
        return {}  # a commit cannot change
    names = {
        name for name in folder.names if _INPUT_NAME.fullmatch(name) or _COPIED_NAME.fullmatch(name)
    }
    names |= {
        f"additional_chat_templates/{p.name}" for p in root.glob("additional_chat_templates/*")
    }
    if "rank0.safetensors" in names:
        names |= {p.relative_to(root).as_posix() for p in root.glob(f"{TOKENIZER_FOLDER}/**/*")}
    # A config or an index may place the weights in a subfolder, under any name.
    names |= _named_in(root / "config.json", "transformers_weights")
    for index in [name for name in names if name.endswith(".index.json")]:
        names |= _named_in(root / index, "weight_map")
    return {name: _stamp(root / name) for name in sorted(names) if os.path.isfile(root / name)}


def _named_in(path: Path, key: str) -> set[str]:
    """The files that a JSON file names under this key. Whoever opens the folder reports faults."""
    try:
        value = read_json(path).get(key)
    except InputError:
        return set()
    names = value.values() if isinstance(value, dict) else [value]
    return {name for name in names if isinstance(name, str) and not leaves_folder(name)}


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        return Stamp(-1, -1, -1, -1)
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _sampled_digest(path: Path) -> str:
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


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
