"""Keep a recipe's reports from saying "verified" about outputs that a run is replacing."""

import glob
import html
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from llmconv.files.documents import read_bytes
from llmconv.store.fingerprints import fingerprint
from llmconv.store.output import write_whole_file
from llmconv.validate.reports import is_report, mark_unfinished

EXPORTS = "trt_lora"


class HeldReports:
    """Marks the earlier reports as unfinished at once, since a killed run could not do so later.

    Their contents are kept in memory, and restored for each stage that turns out to be up to date.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        # A path is listed once for each stage that writes it.
        self.unsettled = list(with_those_of_adapters(paths))
        self.settled: list[Path] = []
        earlier = list(filter(is_report, self.unsettled))
        self.fingerprints = {path: fingerprint(path) for path in earlier}
        self._contents = {path: read_bytes(path) for path in earlier}
        mark_unfinished(earlier)

    def restore(self, paths: Iterable[Path]) -> None:
        for path in self._contents.keys() & paths:
            write_whole_file(path, self._contents[path])

    def settle(self, paths: Iterable[Path]) -> None:
        """Mark these reports as final, so that a later stage's failure does not overwrite them."""
        for path in paths:
            self.settled.append(path)
            if path in self.unsettled:
                self.unsettled.remove(path)


def report_of_adapter(path: Path, name: str) -> Path:
    return path.with_stem(f"{path.stem}-{name}")


def with_those_of_adapters(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each report's path, and the adapters' reports that earlier runs left beside it."""
    for path in paths:
        yield path
        start, end = f"{path.stem}-", path.suffix
        for name in glob.glob(f"{glob.escape(start)}*{glob.escape(end)}", root_dir=path.parent):
            if _is_about(path.parent / name, name.removeprefix(start).removesuffix(end)):
                yield path.parent / name


def _is_about(path: Path, adapter: str) -> bool:
    """Return whether a file is a report on this adapter's export.

    The name is not enough: report-old.html may be a copy that the user keeps.
    """
    if not is_report(path):
        return False
    text, export = html.unescape(read_bytes(path).decode(errors="replace")), f"{EXPORTS}/{adapter}"
    return export in text or json.dumps(export).strip('"') in text
