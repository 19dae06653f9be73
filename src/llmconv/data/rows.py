"""Turns a row of a data set into a sample: text, a chat, or token ids.

The column names are those that TRL, Axolotl, Unsloth and LLaMA-Factory train on.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from llmconv.data.files import Row
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.text import in_words

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question")
_CONTEXTS = ("input", "context")
_ANSWERS = ("completion", "chosen", "output", "response", "answer")
_SPELLINGS = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"),
    "tool": ("tool", "observation"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_CHARACTERS_PER_TOKEN = 4
_FORMS = (
    'write {"text": "..."}, {"messages": [{"role": "user", "content": "..."}]} '
    'or {"input_ids": [1, 2, 3]} in each row'
)


@dataclass(frozen=True)
class Sample:
    """One row, as text, messages or token ids."""

    where: str  # its place in the file, for errors
    columns: tuple[str, ...] = ()  # those that it was made from
    text: str | None = None
    messages: list[Json] | None = None
    tools: list[Any] | None = None  # for the chat template
    ids: list[int] | None = None

    @property
    def characters(self) -> int:
        """About how long it is as text."""
        if self.ids:
            return len(self.ids) * _CHARACTERS_PER_TOKEN
        return len(self.text or "") + sum(len(m["content"]) + 1 for m in self.messages or ())


def sample_of(row: Row, chosen: Sequence[str], flag: str) -> Sample | None:
    """Return the row's sample, or None if it is empty. `flag` is how a user chooses columns."""
    columns = row.columns
    if isinstance(columns, str | list):  # a row may be just its text, its messages or its ids
        of_list = "messages" if _is_chat(columns) else "input_ids"
        columns = {"text" if isinstance(columns, str) else of_list: columns}
    if not isinstance(columns, dict):
        raise _malformed(row, "it is not a JSON object")
    names = {str(name).strip().lower(): name for name in columns}
    filled = {key: columns[name] for key, name in names.items() if _is_filled(columns[name])}
    if chosen:
        if lacking := [name for name in chosen if name.lower() not in names]:
            raise InputError(
                f"{row.where} has no column {lacking[0]}",
                found=f"its columns are {in_words(list(columns)[:40])}",
                fix=f"name some of those with {flag}",
            )
        filled = {name.lower(): filled[name.lower()] for name in chosen if name.lower() in filled}
    try:
        sample = _by_name(row.where, filled)
        if chosen and (sample is None or set(sample.columns) != set(filled)):
            return _by_value(row.where, filled)
    except (ValueError, TypeError) as error:
        raise _malformed(row, str(error)) from error
    has_whole_text = not names.keys().isdisjoint(("text", "input_ids", *_CHATS))
    has_prose = any(map(_is_prose, filled.values()))
    is_blank = has_whole_text or (not has_prose and not names.keys().isdisjoint(_PROMPTS))
    if sample is None and filled and not is_blank:
        raise InputError(
            f"llmconv cannot tell which columns of {row.where} the model was trained on",
            found=f"its columns are {in_words(list(columns)[:40])}",
            fix=f"name them in order with {flag}, such as {flag} {','.join(list(filled)[-2:])}",
        )
    return sample if sample and sample.characters else None


def _by_name(where: str, row: Json) -> Sample | None:
    """Return the sample of a row whose columns have the usual names, and None for any other."""

    def first(names: Sequence[str]) -> list[str]:
        return [name for name in names if name in row][:1]

    if "input_ids" in row:
        ids, names = _ids(row["input_ids"]), ("input_ids", *first(["attention_mask"]))
        mask = _ids(row["attention_mask"]) if "attention_mask" in row else [1] * len(ids)
        if len(mask) != len(ids):
            raise ValueError("input_ids and attention_mask differ in length")
        return Sample(where, names, ids=[token for token, on in zip(ids, mask, strict=True) if on])
    prompt, answer = first(_PROMPTS), first(_ANSWERS)
    if chat := first(_CHATS):
        is_open = _messages(row[chat[0]], chat[0])[-1]["role"] != "assistant"
        return _as_chat(where, row, chat + (answer if is_open else []))
    if "text" in row:
        return Sample(where, ("text",), text=_text(row["text"], "text"))
    context = first(_CONTEXTS)
    used = prompt + context + answer
    # Where the prompt or the answer is missing, another column of prose may hold it.
    others = row.keys() - {*used, "system", "rejected"}
    if not (prompt and answer) and (not used or any(_is_prose(row[name]) for name in others)):
        return None
    if answer and _is_chat(row[answer[0]]):
        # A chosen answer often repeats its prompt.
        is_whole = _messages(row[answer[0]], answer[0])[0]["role"] != "assistant"
        return _as_chat(where, row, answer if is_whole else (prompt or context) + answer)
    if _is_chat(row[used[0]]):
        return _as_chat(where, row, (prompt or context) + answer)
    if used in (["prompt", "completion"], ["prompt", "chosen"]) and "system" not in row:
        return _as_text(where, row, used, joint="")  # TRL puts nothing between the two
    text = "".join(str(row[name]) for name in used)
    if any(str(row[name]) not in text for name in others & {*_PROMPTS, *_CONTEXTS}):
        return None  # such as an instruction and a question, of which training may have used both
    return _as_text(where, row, first(["system"]) + used)


def _by_value(where: str, row: Json) -> Sample | None:
    """Return the sample of columns that the user chose, whatever their names."""
    values = [_parsed(value) for value in row.values()]
    if len(values) == 1 and isinstance(values[0], list) and not _is_chat(values[0]):
        return Sample(where, tuple(row), ids=_ids(values[0]))
    if any(map(_is_chat, values)):
        return _as_chat(where, row, [name for name in row if name not in ("system", "tools")])
    return _as_text(where, row, list(row)) if row else None


def _as_text(where: str, row: Json, names: list[str], joint: str = "\n\n") -> Sample:
    return Sample(where, tuple(names), text=joint.join(_text(row[name], name) for name in names))


def _as_chat(where: str, row: Json, names: list[str]) -> Sample:
    """Join these columns into one chat. A column of plain text is the next turn."""
    messages: list[Json] = []
    for name in names:
        if _is_chat(row[name]) or name in _CHATS:
            messages += _messages(row[name], name)
        else:
            role = "assistant" if messages and messages[-1]["role"] == "user" else "user"
            messages.append({"role": role, "content": _text(row[name], name)})
    sample = Sample(where, tuple(names), messages=messages)
    if "system" in row and messages[0]["role"] != "system":
        system = {"role": "system", "content": _text(row["system"], "system")}
        sample = replace(sample, columns=("system", *names), messages=[system, *messages])
    if "tools" in row and (tools := _parsed(row["tools"])):
        if not isinstance(tools, list):
            raise ValueError("tools is not a list")
        tools = _without_nulls(list(map(_parsed, tools)))
        sample = replace(sample, columns=(*sample.columns, "tools"), tools=tools)
    return sample


def _messages(value: Any, name: str) -> list[Json]:
    """Return a chat in the form that chat templates take. ShareGPT's is translated."""
    if not _is_chat(value):
        raise ValueError(f"{name} is not a list of messages that each have a role")
    messages, value = [], _parsed(value)
    for message in map(_parsed, value if isinstance(value, list) else [value]):
        others = _without_nulls(message)
        role = others.pop("role", None) or others.pop("from", None)
        content = others.pop("content" if "content" in others else "value", None)
        if not isinstance(role, str) or (content is None and "tool_calls" not in others):
            raise ValueError(f"each message in {name} needs a role, and content or tool_calls")
        if isinstance(content, list):  # in parts, of which images and sound are left out
            content = "".join(map(_text_of_part, content))
        role = _ROLES.get(role.lower(), role)
        messages.append({"role": role, "content": _text(content or "", name)} | others)
    return messages


def _text_of_part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    if part.get("type") == "text" and "text" not in part:
        raise ValueError('a part of the type text needs the key "text"')
    return part.get("text", "")


def _is_chat(value: Any) -> bool:
    value = _parsed(value)
    first = _parsed(value[0]) if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _ids(value: Any) -> list[int]:
    ids = _parsed(value)
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, bool}:
        raise ValueError("token ids must be a list of whole numbers")
    return list(map(int, ids))  # a mask may hold booleans


def _text(value: Any, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{name} is not text")
    return str(value).encode().decode()  # JSON can hold half a character, which no tokenizer takes


def _parsed(value: Any) -> Any:
    """CSV files and some data sets hold a list or an object as a string of JSON."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _without_nulls(value: Any) -> Any:
    """A table gives each object the others' keys, as nulls that a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_filled(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)  # pandas' mark for an empty cell
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def _is_prose(value: Any) -> bool:
    """Tell text from an id or a label. Chinese and some other scripts have no spaces."""
    if isinstance(value, str):
        return " " in value.strip() or not value.isascii() or _is_chat(value)
    return _is_chat(value) or (isinstance(value, list) and any(map(_is_prose, value)))


def _malformed(row: Row, cause: str) -> InputError:
    return InputError(
        f"{row.where} is not a prompt", found=f"{row.columns!s:.100}", cause=cause, fix=_FORMS
    )
