"""An input folder: on disk, or a Hub repository whose files are fetched when first needed."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from llmconv.errors import InputError, RunError
from llmconv.events import note, warn
from llmconv.files.documents import Json, read_json, unreadable
from llmconv.files.hub import ask_hub
from llmconv.text import natural_order

_CONFIGS = ("config.json", "adapter_config.json")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Folder:
    label: str  # as the user wrote it
    names: frozenset[str]  # for a folder on disk, its top level only
    root: Path | None = None  # None for a Hub repository
    commit: str | None = None

    def describe(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}"

    def has(self, name: str) -> bool:
        return name in self.names or (self.root is not None and os.path.lexists(self.root / name))

    def has_file(self, name: str) -> bool:
        return self.has(name) and not (self.root and os.path.isdir(self.root / name))

    def subfolders_with(self, name: str) -> list[str]:
        """Return the subfolders, one or two levels down, that hold a file of this name."""
        found = [other for other in self.names if other.endswith(f"/{name}")]
        if self.root is not None:
            found = [p for depth in (1, 2) for p in glob("*/" * depth + name, root_dir=self.root)]
        return sorted((path.rpartition("/")[0] for path in found), key=natural_order)

    def path(self, name: str) -> Path:
        """Return a file's local path, downloading it first if necessary."""
        if path := self.cached(name):
            return path
        from huggingface_hub import hf_hub_download

        note(f"downloading {self.describe(name)}")
        return Path(
            ask_hub(lambda: hf_hub_download(self.label, name, revision=self.commit), self.label)
        )

    def cached(self, name: str) -> Path | None:
        """Return a file's local path, or None if it would have to be downloaded."""
        if self.root is not None:
            return self.root / name
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.label, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def json(self, name: str) -> Json:
        return read_json(self.path(name))

    def optional_json(self, name: str) -> Json:
        return self.json(name) if name in self.names else {}


def local_folder(location: str | os.PathLike[str]) -> Folder:
    root = Path(os.path.expanduser(location))
    if os.path.isfile(root):
        if root.suffix == ".nemo":
            raise InputError(
                f"{location} is a NeMo checkpoint, in Megatron's layout",
                fix="export it to the Hugging Face format with NeMo, and pass that folder",
            )
        raise InputError(f"{location} is a file, not a folder", fix=f"pass {root.parent}")
    try:
        # macOS leaves a ._name file beside each real one on foreign file systems.
        names = frozenset(name for name in os.listdir(root) if not name.startswith("."))
    except FileNotFoundError as error:
        raise InputError(f"the folder {location} does not exist", fix="check the path") from error
    except OSError as error:
        raise unreadable(root, error) from error
    return Folder(str(location), names, root)


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and not os.path.exists(text)


def open_folder(location: str | os.PathLike[str], revision: str | None = None) -> Folder:
    """Open a local folder if it exists, and otherwise the Hub repository with that id."""
    text = str(location)
    if isinstance(location, str) and is_hub_id(text):
        return _hub_folder(text, revision)
    if revision is not None:
        warn(f"the revision {revision} is ignored, because {text} is a folder and not a Hub id")
    return local_folder(location)


def _hub_folder(repo: str, revision: str | None) -> Folder:
    from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

    try:
        info = ask_hub(lambda: model_info(repo, revision=revision, timeout=30), repo, revision)
    except RunError as error:
        for config in _CONFIGS:
            if isinstance(found := try_to_load_from_cache(repo, config, revision=revision), str):
                return _cached_folder(repo, Path(found).parent)
        if "/" not in repo or os.path.isdir(repo.split("/")[0]):
            raise InputError(
                f"the folder {repo} does not exist",
                cause="it could be a Hub id, but the Hub cannot be reached",
                fix="check the path",
            ) from error
        raise
    names = frozenset(file.rfilename for file in info.siblings or ())
    if config_name := next((name for name in _CONFIGS if name in names), None):
        # Ask by revision and not by commit, so that the cache can resolve the revision offline.
        config_path = ask_hub(
            lambda: hf_hub_download(repo, config_name, revision=revision), repo, revision
        )
        with suppress(OSError):  # if the cache is read-only, llmconv adds no partial snapshot
            _listing_of(Path(config_path).parent).write_text(json.dumps({"files": sorted(names)}))
    return Folder(repo, names, commit=info.sha)


def _cached_folder(repo: str, snapshot: Path) -> Folder:
    """Open a repository's cached snapshot, which may lack files that nothing has asked for.

    If an earlier run saved the repository's file list, use that list. A file that is missing from
    the cache is then an error, instead of being silently left out.
    """
    warn(f"the Hub cannot be reached, so the cached copy of {repo} is used")
    if _listing_of(snapshot).is_file():
        return Folder(
            repo, frozenset(read_json(_listing_of(snapshot))["files"]), None, snapshot.name
        )
    return Folder(repo, local_folder(snapshot).names, snapshot, snapshot.name)


def _listing_of(snapshot: Path) -> Path:
    return snapshot.parent.parent / f".llmconv-{snapshot.name}.json"
