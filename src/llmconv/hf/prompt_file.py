"""Prompts or samples: lines of text, or JSON Lines of text, chat messages or token ids."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmconv.errors import InputError
from llmconv.files.documents import parse_json, read_text
from llmconv.store.fingerprints import hashed

_KEYS = ("input_ids", "token_ids", "ids", "tokens", "messages", "text", "prompt")
_FORMS = (
    'write {"text": "..."}, {"messages": [{"role": "user", "content": "..."}]} '
    'or {"input_ids": [1, 2, 3]} on each line'
)


@dataclass(frozen=True)
class PromptEntry:
    where: str
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[Any] | None = None  # for the chat template
    ids: list[int] | None = None


def read_prompts(path: Path) -> list[PromptEntry]:
    content = read_text(path)
    # Not splitlines(): a prompt may hold a form feed or a Unicode line separator.
    lines = [
        (f"{path} line {number}", line.removeprefix("\ufeff"))
        for number, line in enumerate(content.split("\n"), 1)
        if line.strip()
    ]
    if not lines:
        raise InputError(f"{path} holds no prompts", fix="put one prompt on each line")
    suffix = path.suffix.lower()
    if suffix not in (".json", ".jsonl", ".ndjson") and not _looks_like_json(lines[0][1]):
        return [PromptEntry(where, text=line) for where, line in lines]
    whole = _json_or_none(content)
    if isinstance(whole, list) and whole and not _is_one_prompt(whole):
        return [_entry(f"{path} item {number}", item) for number, item in enumerate(whole, 1)]
    if whole is not None:
        return [_entry(str(path), whole)]
    return [_entry(where, parse_json(line, where)) for where, line in lines]


def digest_of(entries: Iterable[PromptEntry]) -> str:
    """Of what was read. The file may have been edited since, or have been a pipe."""
    # As text, since a chat template may print a message's keys in their order.
    return hashed([repr((entry.text, entry.messages, entry.tools, entry.ids)) for entry in entries])


def token_ids(entry: PromptEntry, tokenizer: Any) -> list[int]:
    """Messages go through the chat template."""
    if entry.ids:
        return entry.ids
    if tokenizer is None:
        raise InputError(
            f"{entry.where} is text, but the model has no tokenizer that loads",
            fix='put its tokenizer files beside it, or write {"input_ids": [...]} on each line',
        )
    try:
        if entry.messages is None:
            return list(tokenizer.encode(entry.text))
        wants_answer = entry.messages[-1]["role"] != "assistant"
        text = tokenizer.apply_chat_template(
            entry.messages, tools=entry.tools, tokenize=False, add_generation_prompt=wants_answer
        )
        return list(tokenizer.encode(text, add_special_tokens=False))
    except Exception as error:  # a chat template can raise anything
        raise InputError(
            f"{entry.where} cannot be tokenized",
            found=str(error)[:200],
            fix="give the prompt as plain text, or as token ids",
        ) from error


def _looks_like_json(line: str) -> bool:
    value = _json_or_none(line)
    has_known_key = isinstance(value, dict) and not value.keys().isdisjoint(_KEYS)
    return has_known_key or _is_one_prompt(value)


def _json_or_none(text: str) -> object:
    try:
        return parse_json(text, "")
    except InputError:
        return None


def _is_one_prompt(value: object) -> bool:
    return _is_ids(value) or _is_chat(value)


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(_is_message(item) for item in value)


def _is_message(item: object) -> bool:
    return isinstance(item, dict) and "role" in item and bool({"content", "tool_calls"} & set(item))


def _entry(where: str, record: Any) -> PromptEntry:
    value = record
    if isinstance(record, dict):
        value = next((record[key] for key in _KEYS if record.get(key) is not None), None)
    if isinstance(value, str) and value:
        return PromptEntry(where, text=value)
    if _is_ids(value):
        return PromptEntry(where, ids=value)
    if _is_chat(value):
        return PromptEntry(where, messages=value, tools=_tools(where, record))
    raise InputError(f"{where} is not a prompt", found=f"{record!r:.100}", fix=_FORMS)


def _tools(where: str, record: Any) -> list[Any] | None:
    tools = record.get("tools") if isinstance(record, dict) else None
    if isinstance(tools, str) and tools:  # data sets often keep them as one JSON string
        tools = parse_json(tools, f"the tools on {where}")
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError(
            f"the tools on {where} are not a list of JSON objects",
            found=f"{tools!r:.100}",
            fix='write "tools": [{"type": "function", "function": {...}}]',
        )
    return tools or None
