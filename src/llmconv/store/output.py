"""Outputs that appear whole or not at all.

A folder is written under a hidden name beside its destination, synced, and renamed. If the
destination cannot be renamed, as with a mount point, the hidden folder goes inside it. A lock keeps
two runs apart. If a run dies, the kernel releases its lock and the next run cleans up after it.
"""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from llmconv.errors import InputError, MachineError, RunError, too_many_files
from llmconv.files.documents import json_bytes, parse_as, read_json
from llmconv.store.manifest import MANIFEST, InputSnapshot, Manifest
from llmconv.text import byte_size, listing
from llmconv.weights.files import leaves_folder

_HIDDEN = ".llmconv-"
_NOT_CONTENT = ("lost+found", ".DS_Store")
# When files move in one by one, these go last, so that no tool loads a half-replaced folder.
_MOVED_LAST = ("config.json", MANIFEST)


@dataclass(frozen=True)
class Destination:
    label: Path  # as the user wrote it
    force: bool
    inputs: tuple[InputSnapshot, ...]

    @property
    def path(self) -> Path:
        return Path(os.path.realpath(os.path.expanduser(self.label)))

    def check(self) -> None:
        """Refuse a destination that must not be written or replaced."""
        path = self.path
        if not _nearest_existing(path).is_dir():
            raise InputError(
                f"{_nearest_existing(path)} is a file, so the folder {self.label} cannot be made",
                fix="choose another --output-dir",
            )
        self._check_holds_no_input()
        if not _contents(path) or (path / f"{_HIDDEN}whole").is_dir():
            return
        if foreign := list(_foreign(path, _written_by_us(path))):
            raise InputError(
                f"{self.label} holds files that llmconv did not write, so it is never replaced",
                found=listing(foreign, 3),
                fix="choose another --output-dir, or move them away",
            )
        if not self.force:
            raise InputError(
                f"{self.label} already exists",
                fix="pass --force to replace it, or choose another --output-dir",
            )

    def remove(self) -> None:
        """Delete the files that llmconv wrote. The folder stays if it holds any others."""
        self._check_holds_no_input()
        path = self.path
        with disk_errors(self.label), _unwritable(self.label):
            _remove_files(path, _written_by_us(path) - {MANIFEST})
            (path / MANIFEST).unlink()  # last, so that a killed run can be repeated
        with suppress(OSError):
            path.rmdir()

    def _check_holds_no_input(self) -> None:
        for item in self.inputs:
            if _holds(self.path, item):
                raise InputError(
                    f"{self.label} holds the input {item.folder.label}, so it cannot be the output",
                    fix="choose another --output-dir",
                )


@dataclass(frozen=True)
class Staging:
    """The hidden folder in which an output is written: beside its destination, or `inside` it."""

    destination: Destination
    inside: bool

    def hidden(self, purpose: str) -> Path:
        path = self.destination.path
        if self.inside:
            return path / f"{_HIDDEN}{purpose}"
        return path.with_name(f".{path.name}{_HIDDEN}{purpose}")

    @property
    def path(self) -> Path:
        return self.hidden("partial")

    def write(self, name: str, data: bytes) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(data)

    def publish(self, manifest: Manifest) -> None:
        for item in self.destination.inputs:
            item.check_unchanged()
        for name in manifest.files:
            _sync(self.path / name)
        self.write(MANIFEST, json_bytes(manifest.model_dump(exclude_none=True)))
        _sync(self.path / MANIFEST)
        _sync(self.path)
        self.destination.check()  # files may have arrived there in the meantime
        final = self.destination.path
        if self.inside:
            self.path.rename(self.hidden("whole"))
            self._move_in()
        else:
            if final.exists():
                final.rename(self.hidden("old"))
            self.path.rename(final)
        _sync(final if self.inside else final.parent)

    def clear_up(self) -> None:
        """Recover from an interrupted run: finish its move or restore the old output, then tidy."""
        old, final = self.hidden("old"), self.destination.path
        if self.hidden("whole").is_dir():
            self._move_in()
        if old.exists() and not final.exists():
            old.rename(final)
        for leftover in (old, self.path):
            shutil.rmtree(leftover, ignore_errors=True)

    def _move_in(self) -> None:
        """Replace the destination's files one by one. Repeating this after a crash is safe."""
        whole, old, final = self.hidden("whole"), self.hidden("old"), self.destination.path
        if (whole / MANIFEST).exists():
            if (final / MANIFEST).exists():  # remove it first, but keep it as the list of old files
                old.mkdir(exist_ok=True)
                (final / MANIFEST).rename(old / MANIFEST)
            new = _written_by_us(whole)
            arrived = {name for name in new if not (whole / name).exists()}
            _remove_files(final, _written_by_us(old) - arrived)
            for name in sorted(new - arrived, key=_arrival_order):
                (final / name).parent.mkdir(parents=True, exist_ok=True)
                (whole / name).rename(final / name)
        shutil.rmtree(whole)


@contextmanager
def staged(destination: Destination, nbytes: int) -> Iterator[Staging]:
    """Yield an empty hidden folder to fill and publish. Remove it if it is not published."""
    destination.check()
    staging = Staging(destination, inside=_cannot_be_renamed(destination.path))
    with ExitStack() as stack:
        with _unwritable(destination.label):
            stack.enter_context(_parents_of(staging.path))
            stack.enter_context(_locked(staging.hidden("lock"), destination.label))
            staging.clear_up()
            destination.check()
            stack.callback(staging.clear_up)
            staging.path.mkdir()
        free = shutil.disk_usage(staging.path).free
        if free < nbytes:
            raise MachineError(
                f"there is not enough disk space for {destination.label}",
                found=f"{byte_size(free)} free, {byte_size(nbytes)} needed",
                fix="free some space, or choose an --output-dir on another disk",
            )
        with disk_errors(destination.label):
            yield staging


def clear_leftovers(destination: Destination) -> None:
    """Clean up after a killed run, even if the output will not be written again."""
    staging = Staging(destination, inside=_cannot_be_renamed(destination.path))
    if any(os.path.lexists(staging.hidden(name)) for name in ("old", "partial", "whole", "lock")):
        with _unwritable(destination.label), _locked(staging.hidden("lock"), destination.label):
            staging.clear_up()


@contextmanager
def claimed_file(label: Path) -> Iterator[Callable[[bytes], None]]:
    """Lock a file against other runs, and yield a function that replaces it atomically."""
    path = Path(os.path.realpath(label)) if label.is_symlink() else label  # a link stays a link
    partial, lock = (path.with_name(f".{path.name}{_HIDDEN}{end}") for end in ("partial", "lock"))

    def write(data: bytes) -> None:
        with disk_errors(label), _unwritable(label):
            partial.write_bytes(data)
            _sync(partial)
            partial.replace(path)

    with ExitStack() as stack:
        with disk_errors(label), _unwritable(label):
            stack.enter_context(_parents_of(path))
            stack.enter_context(_locked(lock, label))
        stack.callback(partial.unlink, missing_ok=True)
        yield write


def write_whole_file(path: Path, data: bytes) -> None:
    with claimed_file(path) as write:
        write(data)


def check_file_destination(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse to overwrite anything but an empty file, or an earlier file of the same kind."""
    is_special = os.path.exists(path) and not path.is_file()  # a folder, pipe or device
    if is_special or not _nearest_existing(path.absolute().parent).is_dir():
        raise InputError(f"{path} cannot be written as a file", fix="choose another name")
    if os.path.exists(path) and path.stat().st_size and not is_of_kind(path):
        raise InputError(
            f"{path} exists and is not {kind}, so it is never replaced",
            fix="choose another name, or remove it yourself",
        )


@contextmanager
def disk_errors(label: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise too_many_files(error) from error
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise RunError(
            f"{label} could not be written, and was left as it was",
            found=str(error),
            fix="free some space, then run this again" if full else "check the disks, and retry",
        ) from error


@contextmanager
def _unwritable(label: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise too_many_files(error) from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise MachineError(
                f"the disk that holds {label} is full", fix="free some space"
            ) from error
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG):
            raise
        raise InputError(
            f"{label} cannot be written",
            found=str(error),
            fix="choose a place that you can write to",
        ) from error


@contextmanager
def _parents_of(path: Path) -> Iterator[None]:
    missing = [parent for parent in path.parents if not parent.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for parent in missing:
            with suppress(OSError):  # a parent that holds the published output stays
                parent.rmdir()


@contextmanager
def _locked(lock: Path, label: Path) -> Iterator[None]:
    while True:
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another llmconv is writing {label}",
                    fix="wait for it, or choose another output; under mpirun, convert needs --mpi",
                ) from None
            except OSError as error:  # some cluster file systems are mounted without locks
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            if os.fstat(file.fileno()).st_nlink == 0:
                continue  # the previous holder removed the file between our open and our lock
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


def _cannot_be_renamed(path: Path) -> bool:
    if not path.is_dir():
        return False
    # Renaming the working directory would leave the user's shell in a folder that is gone.
    pinned = path == Path.cwd().resolve() or not os.access(path.parent, os.W_OK)
    resumed = any(name.startswith(_HIDDEN) for name in os.listdir(path))
    return pinned or resumed or os.path.ismount(path) or str(path) in _mount_points()


def _mount_points() -> set[str]:
    """os.path.ismount misses a bind mount within one file system."""
    try:
        lines = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return set()
    return {re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), line.split()[4]) for line in lines}


def _holds(path: Path, item: InputSnapshot) -> bool:
    root = item.folder.root
    places = [] if root is None else [root, *(root / name for name in item.stamps)]
    return any(place.resolve().is_relative_to(path) for place in places)


def _written_by_us(folder: Path) -> set[str]:
    """Return the files that the folder's manifest lists, and the manifest itself."""
    try:
        files = parse_as(Manifest, read_json(folder / MANIFEST), MANIFEST).files
    except InputError:
        return set()
    return {MANIFEST, *(name for name in files if not leaves_folder(name))}


def _foreign(root: Path, ours: Collection[str], prefix: str = "") -> Iterator[str]:
    """Yield the entries that llmconv did not write, at any depth."""
    for name in _contents(root / prefix):
        entry = prefix + name
        is_folder = (root / entry).is_dir() and not (root / entry).is_symlink()
        if is_folder and any(own.startswith(f"{entry}/") for own in ours):
            yield from _foreign(root, ours, f"{entry}/")
        elif (is_folder or entry not in ours) and not name.startswith("._"):
            yield entry


def _remove_files(root: Path, names: Iterable[str]) -> None:
    """Delete the named files, and any subfolders that this leaves empty."""
    for name in sorted(names, key=_arrival_order, reverse=True):
        (root / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()


def _contents(path: Path) -> list[str]:
    names = os.listdir(path) if path.is_dir() else []
    return sorted(
        name for name in names if name not in _NOT_CONTENT and not name.startswith(_HIDDEN)
    )


def _arrival_order(name: str) -> int:
    return _MOVED_LAST.index(name) if name in _MOVED_LAST else -1


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # not every file system can sync a folder
            raise
    finally:
        os.close(descriptor)
