"""Reads a recipe file, and points at the line of whatever is wrong in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from llmconv.documents import Json, read_text
from llmconv.errors import InputError
from llmconv.recipe.schema import Recipe, Section
from llmconv.text import nearest

Lines = dict[tuple[str, ...], int]


def load_recipe(path: Path, overrides: Mapping[str, object]) -> Recipe:
    lines: Lines = {}
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(
                f"{path} is not a recipe", fix="start it with a line such as `model_dir: ...`"
            )
        values = _mapping(root, (), lines, path)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path}{f' line {mark.line + 1}' if mark else ''} is not valid YAML",
            found=str(getattr(error, "problem", None) or error)[:200],
            fix="indent with spaces, and put single quotes around values with : or \\ in them",
        ) from error
    for dotted, value in overrides.items():
        *sections, key = keys = tuple(dotted.replace("-", "_").split("."))
        target = values
        for section in sections:
            if not isinstance(target.get(section), dict):
                target[section] = {}
            target = target[section]
        target[key] = str(value) if isinstance(value, Path) else value
        if value is None:
            del target[key]
        lines.pop(keys, None)
    try:
        recipe = Recipe.model_validate(values)
    except ValidationError as error:
        raise _pointed(error.errors()[0], lines, path) from error
    if not recipe.model_dir and not recipe.adapter_dir:
        raise InputError(f"{path} names no model", fix="add model_dir, adapter_dir, or both")
    return recipe


def parse_override(assignment: str) -> tuple[str, object]:
    key, equals, text = assignment.partition("=")
    if not equals or not key:
        raise InputError(
            f"--set {assignment} has no value", fix="write it as --set convert.tp_size=2"
        )
    if text in ("", "null"):
        return key, None
    try:
        value = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        return key, text
    return key, value if isinstance(value, list) else text


def _mapping(node: yaml.MappingNode, at: tuple[str, ...], lines: Lines, path: Path) -> Json:
    """Scalars stay text for the schema to type, so that a revision of 0123 is not a number."""
    values: Json = {}
    for key_node, value in node.value:
        key, line = str(key_node.value).replace("-", "_"), key_node.start_mark.line + 1
        if (*at, key) in lines:
            raise InputError(
                f"{path} line {line}: {key} is set a second time",
                found=f"first on line {lines[(*at, key)]}",
                fix="keep one of them",
            )
        lines[(*at, key)] = line
        if isinstance(value, yaml.MappingNode):
            values[key] = _mapping(value, (*at, key), lines, path) if len(at) < 2 else {}
        elif isinstance(value, yaml.SequenceNode):
            values[key] = [
                item.value if isinstance(item, yaml.ScalarNode) else None for item in value.value
            ]
        elif not value.tag.endswith(":null"):
            values[key] = value.value
        elif key not in _keys_at(at):
            values[key] = None  # so that it is reported
    return values


def _keys_at(at: tuple[str, ...]) -> dict[str, Any]:
    section: Any = Recipe
    keys: dict[str, Any] = {}
    for name in (*at, None):
        if not (isinstance(section, type) and issubclass(section, Section)):
            return {}
        keys = {field.alias or key: field.annotation for key, field in section.model_fields.items()}
        section = keys.get(name or "")
    return keys


def _pointed(problem: Mapping[str, Any], lines: Lines, path: Path) -> InputError:
    keys = tuple(part for part in problem["loc"] if isinstance(part, str))
    name = ".".join(keys)
    where = f"{path} line {lines[keys]}" if keys in lines else "--set"
    if problem["type"] == "extra_forbidden":
        homes = [
            f"{section}.{keys[-1]}" for section in _keys_at(()) if keys[-1] in _keys_at((section,))
        ]
        suggestion = homes[0] if homes else nearest(keys[-1], _keys_at(keys[:-1]))
        return InputError(f"{where}: unknown key {name}", fix=f"did you mean {suggestion}?")
    fix = "upgrade llmconv" if name == "format" else problem["msg"].replace("Input", "it")
    if problem["type"] == "model_type":
        fix = f"give it keys of its own, such as {next(iter(_keys_at(keys)))}"
    return InputError(f"{where}: {name} cannot be {problem['input']!r:.80}", fix=fix)
