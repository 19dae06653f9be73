"""llmconv.json: where a folder came from, and the key that lets a recipe skip its stage."""

import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.documents import Document, Json, parse_as, read_json
from llmconv.files.folders import Folder
from llmconv.store.fingerprints import (
    Stamp,
    digested_files,
    fingerprint,
    hashed,
    read_files,
    sampled_digest,
    stamp,
)
from llmconv.text import listing
from llmconv.version import __version__
from llmconv.weights.safetensors_file import changed_midway

MANIFEST = "llmconv.json"
FORMAT = 1


class InputRecord(Document):
    """How a manifest or golden file identifies one of its inputs."""

    role: str  # model, adapter or checkpoint
    location: str
    commit: str | None = None
    digest: str  # of small files, and samples of large ones; copying does not change it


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
    rounding: str | None = None  # nearest or stochastic; unset by releases that had only nearest
    adapters: list[str] | None = None  # the digest of each adapter that was merged in
    calibration: Json | None = None  # the samples' source, sizes and digest, and the device

    def fine_tune_options(self) -> Json:
        """Return the options that name the recorded model and adapters. Empty without a model."""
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
        """Return whether every input is on the Hub or still at its path, changed or not."""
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
        names = digested_files(folder.root) if folder.root else []
        digest = hashed(folder.commit or {n: sampled_digest(folder.path(n)) for n in names})
        return InputRecord(role=self.role, location=location, commit=folder.commit, digest=digest)

    def key(self) -> str:
        """Return a hash that, unlike the digest, changes with any edit to a file that is read."""
        # A manifest gets a new date each time it is written.
        names = self.stamps.keys() - {MANIFEST}
        return hashed([self.folder.commit, {n: fingerprint(self.folder.path(n)) for n in names}])

    def check_unchanged(self) -> None:
        if changed := self.stamps.items() ^ _stamps(self.folder).items():
            raise changed_midway(self.folder.describe(min(changed)[0]))


@contextmanager
def unchanged(*snapshots: InputSnapshot) -> Iterator[None]:
    """Raise if a folder changed during the block. This replaces any error that the block raised."""
    try:
        yield
    finally:
        for snapshot in snapshots:
            snapshot.check_unchanged()


@dataclass(frozen=True)
class Provenance:
    """The inputs and options of a job. Two jobs with the same `key` write the same output."""

    kind: str
    inputs: tuple[InputSnapshot, ...]
    options: Json

    @property
    def key(self) -> str:
        return hashed([self.kind, __version__, [item.key() for item in self.inputs], self.options])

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
    """Return the folder's manifest, or None. A bad one only warns, since a manifest is optional."""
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


def lost_files(folder: Folder, manifest: Manifest | None) -> list[str]:
    """Return the files that the manifest lists and the folder lacks. Logs may be deleted."""
    listed = manifest.files if manifest else ()
    return [name for name in listed if not (folder.has(name) or name.endswith(".log"))]


def refuse_lost_files(folder: Folder, manifest: Manifest | None) -> None:
    """Refuse an input that lacks files of its manifest. Its output would not show the loss."""
    if lost := lost_files(folder, manifest):
        raise InputError(
            f"{folder.label} has lost files since it was written",
            found=f"its manifest lists {listing(lost, 5)}",
            fix="copy the whole folder again, or write it again with --force; if you removed them "
            f"on purpose, remove them from `files` in {folder.describe(MANIFEST)} too",
        )


def _stamps(folder: Folder) -> dict[str, Stamp]:
    if (root := folder.root) is None:
        return {}  # a commit cannot change
    return {name: stamp(root / name) for name in (*read_files(root), MANIFEST)}
