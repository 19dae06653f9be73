"""Collect the processor settings and remote code that a merged folder needs.

Code is copied, and never run.
"""

import re
from collections.abc import Iterator, Sequence

from llmconv.events import warn
from llmconv.files.documents import Json, read_bytes
from llmconv.files.folders import Folder
from llmconv.hf.tokenizer import TokenizerFiles

_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_IMPORTED = re.compile(rb"^\s*from\s+\.(\w*)\s+import\s+(\w*)", re.MULTILINE)
_QUOTED_FILE = re.compile(rb"""["']([\w-]+(?:\.\w+)+)["']""")
# Files not to copy even if code names them: merge writes its own, or no tokenizer needs them.
_NOT_DATA = re.compile(
    r".*\.(safetensors|bin|pth?|md)|.*\.index\.json|(|adapter_|generation_)config\.json|llmconv\.json"
)


def carried_files(
    folders: Sequence[Folder], config: Json, tokenizer: TokenizerFiles
) -> dict[str, bytes]:
    """Return the files to copy. `folders` are the base and its adapters; the last copy wins."""
    owners = {name: f for f in folders for name in _PROCESSOR_FILES if name in f.names}
    settings = [tokenizer.json("tokenizer_config.json"), *(f.json(n) for n, f in owners.items())]
    wanted = [module for values in settings for module in _modules(values)]
    if "auto_map" in config:
        base = folders[0]
        owners |= {name: base for name in base.names if name.endswith(".py") and "/" not in name}
        wanted += [module for module in _modules(config) if module not in owners]
    files = {name: read_bytes(folder.path(name)) for name, folder in sorted(owners.items())}
    seen = set()
    while wanted:
        if (name := wanted.pop()) in seen:
            continue
        seen.add(name)
        owner = next((folder for folder in reversed(folders) if name in folder.names), None)
        if owner is None:
            warn(f"the model's own code needs {name}, which {folders[0].label} lacks")
            continue
        files[name] = read_bytes(owner.path(name))
        if name.endswith(".py"):
            wanted += _needed_by(files[name], owner)
    return files


def _modules(settings: Json) -> Iterator[str]:
    """Yield the local files that an auto_map names. `org/repo--module.Class` is not local."""
    classes = settings.get("auto_map")
    for entry in classes.values() if isinstance(classes, dict) else [classes]:
        for name in entry if isinstance(entry, list) else [entry]:
            if isinstance(name, str) and re.fullmatch(r"[\w-]+\.\w+", name):
                yield f"{name.partition('.')[0]}.py"


def _needed_by(code: bytes, folder: Folder) -> list[str]:
    """Return the sibling modules that this code imports, and the folder's files that it names."""
    modules = [f"{(module or name).decode()}.py" for module, name in _IMPORTED.findall(code)]
    quoted = (name.decode() for name in _QUOTED_FILE.findall(code))
    return modules + [
        name for name in quoted if folder.has_file(name) and not _NOT_DATA.fullmatch(name)
    ]
