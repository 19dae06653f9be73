"""Read a recipe file into the commands' options. An error gives the line number."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from llmconv import options
from llmconv.data.samples import DataSet, read_data
from llmconv.errors import InputError
from llmconv.files.documents import Json, document_text, read_document
from llmconv.option_types import (
    FOLDER,
    FOLDER_OR_ID,
    SWITCH,
    Option,
    Options,
    Scope,
    number,
    option,
    repeated,
)
from llmconv.text import nearest

Lines = dict[tuple[str, ...], int]  # the line on which each key is set


@dataclass(frozen=True, kw_only=True)
class _TopLevel(options.FineTuneOptions):
    format: int = option(1, number("N", "upgrade llmconv", ge=1, le=1), "")
    output_dir: Path | None = option(None, FOLDER, "By default out/NAME, for NAME.yaml.")
    serve_adapters: tuple[str | Path, ...] = option(
        None, repeated(FOLDER_OR_ID), "Adapters that the one engine applies at run time."
    )


@dataclass(frozen=True, kw_only=True)
class _Build(options.BuildOptions):
    optional: bool = option(False, SWITCH, "Skip the stage on a machine that cannot build.")


def _keys(declarations: type[Options]) -> dict[str, Option]:
    return {option.name: option for option in declarations.declared(Scope.MANIFEST, Scope.RECIPE)}


_SECTIONS = {
    "merge": _keys(options.MergeOptions),
    "convert": _keys(options.ConvertOptions),
    "export_lora": _keys(options.ExportLoraOptions),
    "validate": _keys(options.ValidateOptions),
    "build": _keys(_Build),
    "validate_engine": _keys(options.ValidateOptions),
    "export_triton": _keys(options.ExportTritonOptions),
}
_TOP_LEVEL = {option.name: option for option in _TopLevel.declared()}


@dataclass(frozen=True)
class Recipe:
    """Checked values, with their paths resolved. Keys that the file leaves out are absent."""

    fine_tune: Json  # the values of FineTuneOptions
    output_dir: Path
    sections: dict[str, Json]
    build_is_optional: bool
    exports_triton: bool  # whether it has that section, with keys or without
    serve_adapters: tuple[str | Path, ...]
    # Several validations may name one file, and a pipe can be read only once.
    read_data: Callable[[Path, tuple[str, ...]], DataSet]

    @property
    def ends_in_folder(self) -> bool:
        """Whether it makes a quantized folder for a server, and no engine."""
        return "quantize" in self.sections["merge"]

    def reports(self, stage: str) -> tuple[Path, ...]:
        return tuple(self.sections[stage.replace("-", "_")].get("report", ()))


def load_recipe(path: Path, overrides: Iterable[tuple[str, object]]) -> Recipe:
    values, lines = _read(path, overrides)

    def checked(given: Json, known: dict[str, Option], *section: str) -> Json:
        result = {}
        for key, value in given.items():
            at = (*section, key)
            where, name = f"{path} line {lines[at]}" if at in lines else "--set", ".".join(at)
            if not section and key in _SECTIONS:
                if not isinstance(value, dict | None):
                    fix = f"give it keys of its own, such as {next(iter(_SECTIONS[key]))}"
                    raise InputError(f"{where}: {name} cannot be {value!r:.80}", fix=fix)
            elif key not in known:
                fix = f"did you mean {_suggestion(key, known if section else known | _SECTIONS)}?"
                raise InputError(f"{where}: unknown key {name}", fix=fix)
            elif value not in (None, ""):
                parsed = known[key].parse(value, f"{where}: {name}")
                result[key] = _relative_to(path.parent, known[key], parsed)
        return result

    top = checked(values, _TOP_LEVEL)
    sections = {name: checked(values.get(name) or {}, _SECTIONS[name], name) for name in _SECTIONS}
    if not top.get("model_dir") and not top.get("adapter_dir"):
        raise InputError(f"{path} names no model", fix="add model_dir, adapter_dir, or both")
    top.pop("format", None)
    output = top.pop("output_dir", None) or _beside(path.parent, f"out/{path.stem}")
    served = top.pop("serve_adapters", ())
    optional = sections["build"].pop("optional", False)
    triton = ("export_triton",) in lines or values.get("export_triton") is not None
    recipe = Recipe(top, output, sections, optional, triton, served, cache(read_data))
    for_engines = [
        name for name in sections if sections[name] and name not in ("merge", "validate")
    ]
    for_engines += ["export_triton"] * triton + ["serve_adapters"] * bool(served)
    if recipe.ends_in_folder and for_engines:
        raise InputError(
            f"{path} has both merge.quantize and {for_engines[0]}",
            cause="a quantized folder is served as it is, and no engine can be built from it",
            fix=f"remove {for_engines[0]}; or, for an engine, move quantize to the convert section",
        )
    return recipe


def files_named_in(path: Path, overrides: Iterable[tuple[str, object]]) -> Iterator[Path]:
    """Yield every value in a refused recipe as a path, so that its reports can be found.

    Each line is parsed separately, since the file may not be valid YAML.
    """
    given: Json = {}
    for index, (_, value) in enumerate(overrides):
        _override(given, {}, (str(index),), value)
    values = list(given.values())
    with suppress(InputError):
        for line in document_text(path).split("\n") if os.path.isfile(path) else ():
            with suppress(yaml.YAMLError):
                for token in yaml.scan(line.strip()):
                    if isinstance(token, yaml.ScalarToken):
                        values.append(token.value.rstrip(",]}"))  # a list may span lines
    declared = _SECTIONS["validate"]["report"]
    for value in filter(None, values):
        with suppress(InputError):
            yield from _relative_to(path.parent, declared, declared.parse(value))


def _read(path: Path, overrides: Iterable[tuple[str, object]]) -> tuple[Json, Lines]:
    lines: Lines = {}
    values = _read_yaml(path, lines)
    for key, value in overrides:
        _override(values, lines, tuple(key.replace("-", "_").split(".")), value)
    return values, lines


def _read_yaml(path: Path, lines: Lines) -> Json:
    def mapping(node: yaml.MappingNode, *at: str) -> Json:
        values: Json = {}
        for key_node, value in node.value:
            key = key_node.value.replace("-", "_") if isinstance(key_node.value, str) else "?"
            line = key_node.start_mark.line + 1
            if (*at, key) in lines:
                raise InputError(
                    f"{path} line {line}: {key} is set a second time",
                    found=f"first on line {lines[(*at, key)]}",
                    fix="keep one of them",
                )
            lines[(*at, key)] = line
            is_section = isinstance(value, yaml.MappingNode) and not at
            values[key] = mapping(value, key) if is_section else _scalars(value)
        return values

    try:
        root = yaml.compose(read_document(path), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path}{f' line {mark.line + 1}' if mark else ''} is not valid YAML",
            found=str(getattr(error, "problem", None) or error)[:200],
            fix="save as UTF-8, indent with spaces, and single-quote values with : or \\ in them",
        ) from error
    if not isinstance(root, yaml.MappingNode):
        raise InputError(
            f"{path} is not a recipe", fix="start it with a line such as `model_dir: ...`"
        )
    return mapping(root)


def _scalars(node: yaml.Node | None) -> object:
    """Return a scalar or a list of scalars as text, so that a revision of 0123 stays 0123.

    Deeper nesting becomes `...`. No option takes it, and YAML aliases could make it huge.
    """
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else ... for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    return ...


def _override(values: Json, lines: Lines, keys: tuple[str, ...], value: object) -> None:
    if value == "null":
        value = None
    elif isinstance(value, str) and value.startswith("["):
        with suppress(yaml.YAMLError, RecursionError):  # a name may start with a bracket too
            value = _scalars(yaml.compose(value, yaml.SafeLoader))
    for section in keys[:-1]:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[keys[-1]] = None if value == "" else str(value) if isinstance(value, Path) else value
    lines.pop(keys, None)


def _suggestion(key: str, known: Iterable[str]) -> str:
    homes = (f"{section}.{key}" for section, keys in _SECTIONS.items() if key in keys)
    return next(homes, None) or nearest(key, known)


def _relative_to(folder: Path, declared: Option, value: Any) -> Any:
    """Resolve paths against the recipe's folder. Hub ids stay as they are."""
    if isinstance(value, tuple):
        return tuple(_relative_to(folder, declared, item) for item in value)
    is_path = isinstance(value, Path)
    if declared.type.parse is FOLDER_OR_ID.parse and isinstance(value, str):
        # A folder of this name in the working directory must not stand in for a missing one.
        exists = os.path.exists(folder / value) or os.path.exists(value)
        is_path = exists or value.startswith((".", "/"))
    return _beside(folder, value) if is_path else value


def _beside(folder: Path, name: str | Path) -> Path:
    path = folder / name
    tidy = Path(os.path.normpath(path))
    return tidy if tidy.resolve() == path.resolve() else path  # they differ behind a symlink
