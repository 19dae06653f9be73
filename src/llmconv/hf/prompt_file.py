"""Read prompts or calibration samples: plain text, or JSON Lines of text, chats or token ids."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Json, StrictInt, ValidationError, field_validator

from llmconv.errors import InputError
from llmconv.files.documents import Document, parse_json, read_text
from llmconv.store.fingerprints import hashed

_Objects = list[dict[str, Any]]
_FORMS = (
    'write {"text": "..."}, {"messages": [{"role": "user", "content": "..."}]} '
    'or {"input_ids": [1, 2, 3]} on each line'
)


class _Record(Document):
    """One line of JSON Lines. Other keys, such as a data set's own columns, are ignored."""

    input_ids: list[StrictInt] | None = None
    messages: _Objects | None = None
    text: str | None = None
    tools: _Objects | Json[_Objects | None] | Literal[""] | None = None  # some are a JSON string

    @field_validator("messages")
    @classmethod
    def _have_roles_and_content(cls, messages: _Objects | None) -> _Objects | None:
        for message in messages or ():
            if "role" not in message or message.keys().isdisjoint({"content", "tool_calls"}):
                raise ValueError("each message needs a role, and content or tool_calls")
        return messages


@dataclass(frozen=True)
class PromptEntry:
    """One prompt, as text, messages or token ids. `where` names its line, for errors."""

    where: str
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[Any] | None = None  # for the chat template
    ids: list[int] | None = None


def read_prompts(path: Path) -> list[PromptEntry]:
    """Return one prompt for each line. The file is JSON Lines if its first line is a record."""
    # Not splitlines(): a prompt may hold a form feed or a Unicode line separator.
    lines = [
        (f"{path} line {number}", line.removeprefix("\ufeff"))
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if line.strip()
    ]
    if not lines:
        raise InputError(f"{path} holds no prompts", fix="put one prompt on each line")
    # A file that is named as JSON gets an error for a bad first line, and is not taken for text.
    if _is_record(lines[0][1]) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return [_entry(where, line) for where, line in lines]
    return [PromptEntry(where, text=line) for where, line in lines]


def digest_of(entries: Iterable[PromptEntry]) -> str:
    """Hash the prompts as they were read. Their file may be a pipe, or may have changed since."""
    # repr() keeps the order of a message's keys, which a chat template may print.
    return hashed([repr((entry.text, entry.messages, entry.tools, entry.ids)) for entry in entries])


def token_ids(entry: PromptEntry, tokenizer: Any) -> list[int]:
    """Return a prompt's token ids. Chat messages go through the tokenizer's chat template."""
    if entry.ids:
        return entry.ids
    if tokenizer is None:
        raise InputError(
            f"{entry.where} is text, but the model has no tokenizer that loads",
            fix='add tokenizer files to the model, or write {"input_ids": [...]} on each line',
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


def _parsed(line: str, where: str) -> Any:
    """Parse a line of JSON. A bare list of token ids is short for {"input_ids": [...]}."""
    try:
        value = parse_json(line, where)
    except InputError as error:
        raise InputError(error.message, found=error.found, fix=_FORMS) from error
    is_ids = isinstance(value, list) and set(map(type, value)) == {int}
    return {"input_ids": value} if is_ids else value


def _is_record(line: str) -> bool:
    try:
        value = _parsed(line, "")
    except InputError:
        return False
    return isinstance(value, dict) and not value.keys().isdisjoint(_Record.model_fields)


def _entry(where: str, line: str) -> PromptEntry:
    """Return the prompt on a line of JSON Lines. Token ids go before messages, then text."""
    found = f"{line:.100}"
    try:
        record = _Record.model_validate(_parsed(line, where))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{problem['loc'][0]}: {problem['msg']}" if problem["loc"] else "not a JSON object"
        raise InputError(
            f"{where} is not a prompt", found=found, cause=cause, fix=_FORMS
        ) from error
    if record.input_ids:
        return PromptEntry(where, ids=record.input_ids)
    if record.messages:
        return PromptEntry(where, messages=record.messages, tools=record.tools or None)
    if record.text:
        return PromptEntry(where, text=record.text)
    raise InputError(f"{where} is not a prompt", found=found, fix=_FORMS)
