"""List the strings in a torch pickle without importing torch or unpickling anything."""

import pickletools
import zipfile
from pathlib import Path

_OLD_FORMAT_PICKLES = 4  # a magic number, a version and the system's sizes come before the object


def pickled_strings(path: Path) -> set[str]:
    """Return the file's strings, such as tensor and class names. Empty if it is not a pickle."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                member = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                with archive.open(member) as file:
                    return {v for _, v, _ in pickletools.genops(file) if isinstance(v, str)}
        with path.open("rb") as file:
            steps = (step for _ in range(_OLD_FORMAT_PICKLES) for step in pickletools.genops(file))
            return {value for _, value, _ in steps if isinstance(value, str)}
    except Exception:  # a damaged archive or pickle can raise anything
        return set()
