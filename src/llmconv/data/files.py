"""Draws rows at random from a data file, in memory that does not grow with the file."""

import codecs
import heapq
import io
import os
import random
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from llmconv.errors import InputError
from llmconv.files.documents import not_utf8, parse_json, refuse_lfs_pointer, unreadable
from llmconv.text import byte_size, counted, listing

T = TypeVar("T")

MOST_BYTES, LONGEST_LINE = 4_000_000_000, 500_000_000
# The rows that are drawn. Either limit leaves far more text than a calibration uses.
_POOL_ROWS, _POOL_BYTES = 1 << 14, 1 << 24
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow")
_JSON = (".json", ".jsonl", ".ndjson")
# How a file starts. Any other is plain text, unless its name says JSON.
_JSON_LINE = re.compile(rb'\s*(\{\s*"|\[\s*\d[\d\s,]*(\]\s*?(\n|$)|$))')  # an object, or token ids
_JSON_ARRAY = re.compile(rb'\s*\[\s*[{\["]')
_FORMATS = (
    "use UTF-8 text, JSON, JSON Lines, .csv, .tsv, .parquet or .arrow, "
    "or a folder from save_to_disk()"
)


@dataclass(frozen=True)
class Row:
    where: str  # its place in the file, for errors
    columns: Any  # a dict, unless the file is malformed


@dataclass(frozen=True)
class Drawn:
    rows: list[Row]  # in the file's order
    total: int  # the number of rows in the file


def draw_rows(path: Path) -> Drawn:
    """Return all rows of a small file, and a seeded random choice of those of a large one."""
    try:
        if path.is_dir():
            return _from_table(path, "folder")
        if path.stat().st_size > MOST_BYTES:
            raise _too_large(path)
        suffix = Path(_unpacked_name(path)).suffix.lower()
        return _from_table(path, suffix) if suffix in _TABLES else _from_text(path, suffix)
    except (InputError, ImportError):
        raise
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from error
    except Exception as error:  # each format and each compression has its own errors
        if isinstance(error, OSError) and error.strerror:
            raise unreadable(path, error) from error
        raise InputError(
            f"{path} cannot be read as a data set",
            found=" ".join(str(error.__cause__ or error).split())[:200],
            cause="the file is damaged, or its name does not tell its format and compression",
            fix=_FORMATS,
        ) from error


def _unpacked_name(path: Path) -> str:
    """Return the name that tells the format. A zip file states the name of what it holds."""
    if path.suffix.lower() != ".zip":
        return path.stem if path.suffix.lower() in _COMPRESSED else path.name
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
    if len(names) != 1:
        raise InputError(
            f"{path} holds {counted(len(names), 'file')}",
            found=listing(names, 3),
            fix="unpack it, and pass the one that the model was trained on",
        )
    return names[0]


def _from_text(path: Path, suffix: str) -> Drawn:
    """Read plain text, JSON Lines or a JSON array in one pass, so that a pipe works too.

    JSON does not go through `datasets`. That library loads an array whole, and needs one type for
    each column, where real files mix text with lists of parts.
    """
    with _opened(path) as file:
        if file.peek(3).startswith(codecs.BOM_UTF8):
            file.read(3)
        refuse_lfs_pointer(start := file.peek(200)[:200], path)
        if _JSON_ARRAY.match(start):
            import ijson

            items = enumerate(ijson.items(file, "item", use_float=True), 1)
            drawn, total = _draw(items, lambda item: len(repr(item)))
            return Drawn([Row(f"{path} item {number}", item) for number, item in drawn], total)
        drawn, total = _draw(_lines(file, path), len)
    is_json = suffix in _JSON or _JSON_LINE.match(start)
    places = [(f"{path} line {number}", line) for number, line in drawn]
    rows = [Row(at, parse_json(line, at) if is_json else {"text": line}) for at, line in places]
    return Drawn(rows, total)


def _draw(
    numbered: Iterable[tuple[int, T]], size_of: Callable[[T], int]
) -> tuple[list[tuple[int, T]], int]:
    """Return a uniform random choice of the items that fits the pool, and the number of items."""
    chance, size, total, lowest = random.Random(0), 0, 0, 0.0
    pool: list[tuple[float, int, int, T]] = []  # a heap, from which the lowest draw leaves first
    for number, item in numbered:
        total += 1
        if (draw := chance.random()) > lowest:
            heapq.heappush(pool, (draw, number, own_size := size_of(item), item))
            size += own_size
            while len(pool) > _POOL_ROWS or size - pool[0][2] > _POOL_BYTES:
                lowest, _, own_size, _ = heapq.heappop(pool)
                size -= own_size
    return [(number, item) for _, number, _, item in sorted(pool, key=itemgetter(1))], total


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, and decompress it if its name says so."""
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    kind = infer_compression(path.name)
    member = {"filename": _unpacked_name(path)} if kind == "zip" else {}
    with path.open("rb") as file, compr[kind](file, mode="rb", **member) as plain:
        yield io.BufferedReader(plain)


def _lines(file: io.BufferedReader, path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    text, size = io.TextIOWrapper(file, "utf-8"), 0
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
        size += len(line)  # a pipe or a compressed file does not state its size
        if size > MOST_BYTES or len(line) == LONGEST_LINE:
            raise _too_large(path)
        if number == 1 and "\0" in line:
            raise ValueError("it is binary, as a tar archive is, and not text")
        if not line.isspace():  # files that were joined with `cat` have a BOM on several lines
            yield number, line.removesuffix("\n").removeprefix("\ufeff")


def _from_table(path: Path, kind: str) -> Drawn:
    """Read the rows with the `datasets` library, which keeps its table on disk."""
    import datasets

    was_showing_progress = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bar()
    try:
        with tempfile.TemporaryDirectory(prefix="llmconv-") as scratch:
            table = _load_table(path, kind, Path(scratch))
            total = len(table)
            count = min(total, _POOL_ROWS, 1 + total * _POOL_BYTES // (1 + table.data.nbytes))
            numbers = sorted(random.Random(0).sample(range(total), count))
            plain = table.with_format("arrow")  # so that no image or sound is decoded
            values = plain[numbers].to_pylist() if numbers else []
    finally:
        if was_showing_progress:
            datasets.enable_progress_bar()
    rows = [Row(f"{path} row {n + 1}", row) for n, row in zip(numbers, values, strict=True)]
    return Drawn(rows, total)


def _load_table(path: Path, kind: str, scratch: Path) -> Any:
    import datasets

    if kind == "folder":
        saved = datasets.load_from_disk(str(path.absolute()))
        if isinstance(saved, dict) and len(saved) > 1 and "train" not in saved:
            raise InputError(
                f"{path} holds several splits, and none is called train",
                fix=f"pass one of them, such as {path / next(iter(saved))}",
            )
        return saved.get("train", next(iter(saved.values()))) if isinstance(saved, dict) else saved
    # datasets takes a name for a pattern, and one with brackets would then match nothing.
    link = (
        scratch / f"data{kind}{path.suffix.lower() if path.suffix.lower() in _COMPRESSED else ''}"
    )
    os.symlink(path.resolve(), link)
    if kind == ".arrow":
        return datasets.Dataset.from_file(str(link))
    if kind == ".parquet":
        return datasets.Dataset.from_parquet(str(link), cache_dir=str(scratch))
    with _opened(path) as file:
        header = next(_lines(file, path))[1]
    separator = max(",;\t", key=header.count) if kind == ".csv" else "\t"
    # Every cell stays text. Otherwise "NA" would become a missing value, and "007" a number.
    as_text = dict.fromkeys(range(header.count(separator) + 1), str)
    with warnings.catch_warnings():
        # pandas would only warn, and drop the cells of a row that are beyond the header's.
        warnings.filterwarnings("error", "Length of header")
        return datasets.Dataset.from_csv(
            str(link),
            cache_dir=str(scratch),
            sep=separator,
            converters=as_text,
            index_col=False,
            skipinitialspace=f"{separator} " in header,
            na_filter=False,
        )


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is larger than the limit of {byte_size(MOST_BYTES)} for a data file, "
        f"or {byte_size(LONGEST_LINE)} for one line",
        fix="pass a part of it, such as one shard; a few thousand rows are enough",
    )
