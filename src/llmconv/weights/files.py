"""The weight files of a folder, single or sharded, as one source."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath

from llmconv.errors import InputError
from llmconv.files.documents import Document, parse_as
from llmconv.files.folders import Folder
from llmconv.files.hub import ask_hub, within_deadline
from llmconv.files.other_formats import refuse_other_format
from llmconv.text import listing
from llmconv.weights.dtypes import Array
from llmconv.weights.safetensors_file import SafetensorsFile, changed_midway
from llmconv.weights.source import TensorInfo, TensorSource


class _Index(Document):
    weight_map: dict[str, str]


class WeightFiles(TensorSource):
    """A folder's tensors. Hub headers are read remotely, so call `fetch` before reading data."""

    def __init__(self, folder: Folder, entry: str) -> None:
        self._folder, self.entry = folder, entry
        self._open: dict[str, TensorSource] = {}
        self._file_of: dict[str, str] = {}
        listed = _read_index(folder, entry) if entry.endswith(".index.json") else {}
        self._headers = {file: self._header(file) for file in sorted({*listed.values()}) or [entry]}
        for file, header in self._headers.items():
            for name in header:
                if name in self._file_of and name not in listed:
                    raise InputError(
                        f"{name} is in two shards of {folder.label}",
                        found=f"{self._file_of[name]} and {file}",
                        fix="save or fetch the model again, into an empty folder",
                    )
                self._file_of[name] = listed.get(name, file)
        for name, file in listed.items():
            if name not in self._headers[file]:
                raise InputError(
                    f"{folder.describe(file)} lacks {name}, which {entry} places there",
                    cause="the shards come from different saves",
                    fix="save or fetch the model again, into an empty folder",
                )
        self.tensors = {name: self._headers[file][name] for name, file in self._file_of.items()}
        if not self.tensors:
            raise InputError(
                f"{folder.describe(entry)} holds no tensors",
                cause="it was saved while its weights were sharded (DeepSpeed, FSDP) or unwrapped",
                fix="gather the weights and save again, or use a trainer checkpoint",
            )

    @property
    def file_names(self) -> set[str]:
        return set(self._headers)

    def fetch(self) -> None:
        for file, header in self._headers.items():
            if self._opened(file).tensors != header:
                raise changed_midway(self._folder.describe(file))

    def read(self, name: str, rows: range) -> Array:
        return self._open[self._file_of[name]].read(name, rows)

    def _header(self, file: str) -> Mapping[str, TensorInfo]:
        if self._folder.cached(file) or not file.endswith(".safetensors"):
            return self._opened(file).tensors
        from huggingface_hub import HfApi

        repo, commit = self._folder.label, self._folder.commit
        read = partial(HfApi().parse_safetensors_file_metadata, repo, file, revision=commit)
        header = ask_hub(lambda: within_deadline(read), repo)
        return {name: TensorInfo(t.dtype, tuple(t.shape)) for name, t in header.tensors.items()}

    def _opened(self, file: str) -> TensorSource:
        if file not in self._open:
            if file.endswith(".safetensors"):
                self._open[file] = SafetensorsFile(self._folder.path(file))
            else:
                from llmconv.weights.pickle_file import PickleFile

                self._open[file] = PickleFile(self._folder.path(file))
        return self._open[file]


def find_entry(folder: Folder, candidates: Sequence[str]) -> str:
    """Return the first of these weight files or indexes that the folder has."""
    for name in candidates:
        if name in folder.names:
            return name
    refuse_other_format(folder)
    others = sorted(n for n in folder.names if n.endswith((".safetensors", ".bin", ".gguf", ".pt")))
    raise InputError(
        f"{folder.label} has no weights file or index",
        found=listing(others, 3),
        cause=f"expected one of {listing(candidates)}",
        fix="fetch or copy the whole folder again, in the Hugging Face format",
    )


def leaves_folder(name: str) -> bool:
    return name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name


def _read_index(folder: Folder, entry: str) -> dict[str, str]:
    where = folder.describe(entry)
    listed = parse_as(_Index, folder.json(entry), where).weight_map
    if not listed:
        raise InputError(f"{where} lists no tensors", fix="save or fetch the model again")
    files = sorted(set(listed.values()))
    for file in files:
        if leaves_folder(file):
            raise InputError(
                f"{where} names a shard outside its folder",
                found=file,
                fix="put the shards beside the index, and name them without a path",
            )
    if missing := [file for file in files if not folder.has(file)]:
        raise InputError(
            f"{folder.label} is missing a shard that {entry} lists",
            found=f"no {listing(missing, 3)}",
            cause="a download or copy was interrupted",
            fix="fetch or copy the folder again",
        )
    return listed
