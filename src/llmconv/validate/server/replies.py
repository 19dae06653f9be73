"""Parses the servers' reply formats into one Reply. Every field is checked; most may be absent."""

import math
import re
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

PART_OF_A_CHARACTER = "\ufffd"
_SPELLED_ID = re.compile(r"token_id:([0-9]{1,9})")
_ALL_OF_IT = 0.9999
_IMPOSSIBLE = -9999  # what servers write for the logarithm of zero
_ROUNDING = 1e-3  # how far above zero a log-probability may be

_Count = Annotated[int, Field(ge=0, lt=2**31)]
Name = int | str  # a token's id where the server gives it, and otherwise its text


@dataclass(frozen=True)
class Token:
    name: Name
    logprob: float | None = None  # NaN where the server gave something that is no log-probability
    rivals: dict[Name, float] = field(default_factory=dict)  # the likeliest tokens at this step

    @property
    def shows_spaces(self) -> bool:
        names = (name for name in (self.name, *self.rivals) if isinstance(name, str))
        return any(name[:1] == " " and name[1:2].isalnum() for name in names)


@dataclass(frozen=True)
class Reply:
    tokens: list[Token] | None  # None where the server gave only text
    text: str
    stopped: bool = False  # before max_tokens ran out
    stop_id: int | None = None
    length: int | None = None  # in tokens, by the server's count
    prompt_length: int | None = None
    prompt_ids: list[int] | None = None
    may_lack_end: bool = False  # its tokens are texts, and the one that ended it may be left out


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Meta(_Shape):
    n_ctx: _Count | None = None


class ModelCard(_Shape):
    id: str
    owned_by: str | None = None
    root: Any = None  # in vLLM, the folder or Hub id that was loaded
    parent: Any = None  # in vLLM, the base of an adapter
    aliases: list[str] | None = None
    max_model_len: _Count | None = None
    meta: _Meta | None = None


class ModelList(_Shape):
    data: list[ModelCard]


class Tokenized(_Shape):
    tokens: list[_Count]


class Rendered(_Shape):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))


class _Rival(_Shape):
    token: str
    id: _Count | None = None
    logprob: float | None = None
    bytes: list[int] | None = None


class _Entry(_Rival):
    top_logprobs: list[_Rival] | None = None


class _Logprobs(_Shape):
    content: list[_Entry] | None = None  # the chat shape
    tokens: list[str] | None = None  # the classic shape
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Message(_Shape):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(_Shape):
    text: str | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[_Count] | None = None
    prompt_token_ids: list[_Count] | None = None
    finish_reason: str | None = None
    stop_reason: _Count | str | None = None


class _Usage(_Shape):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None


class Completion(_Shape):
    choices: Annotated[list[_Choice], Field(min_length=1)]
    usage: _Usage | None = None
    prompt_token_ids: list[_Count] | list[list[_Count]] | None = None

    def reply(self) -> Reply:
        choice, message = self.choices[0], self.choices[0].message or _Message()
        outer = [item for item in self.prompt_token_ids or () if isinstance(item, int)]
        usage = self.usage or _Usage()
        return Reply(
            tokens=_tokens(choice),
            text=choice.text or message.content or message.reasoning_content or "",
            stopped=choice.finish_reason == "stop",
            stop_id=choice.stop_reason if isinstance(choice.stop_reason, int) else None,
            length=usage.completion_tokens,
            prompt_length=usage.prompt_tokens or None,
            prompt_ids=choice.prompt_token_ids or outer or None,
        )


def _tokens(choice: _Choice) -> list[Token] | None:
    logprobs = choice.logprobs or _Logprobs()
    scored = _chat_tokens(logprobs.content) if logprobs.content else _classic_tokens(logprobs)
    if choice.token_ids is None:
        return scored or None
    pairs = zip_longest(choice.token_ids, scored[: len(choice.token_ids)])
    return [Token(n, token.logprob, token.rivals) if token else Token(n) for n, token in pairs]


def _chat_tokens(entries: list[_Entry]) -> list[Token]:
    tokens: list[Token] = []
    for entry in entries:
        rivals = entry.top_logprobs or []
        # llama.cpp joins the tokens of one character, and gives only the last one's numbers.
        if entry.id is not None and any(
            rival.id == entry.id and rival.bytes != entry.bytes for rival in rivals
        ):
            return [*tokens, Token(PART_OF_A_CHARACTER)]
        listed = {_name(rival.token, rival.id): rival.logprob for rival in rivals}
        tokens.append(_token(_name(entry.token, entry.id), entry.logprob, listed))
    return tokens


def _classic_tokens(logprobs: _Logprobs) -> list[Token]:
    tokens, tops = [], logprobs.top_logprobs or []
    steps = zip(logprobs.tokens or (), logprobs.token_logprobs or (), strict=False)
    for step, (text, logprob) in enumerate(steps):
        top = (tops[step] if step < len(tops) else None) or {}
        tokens.append(_token(_name(text), logprob, {_name(key): top[key] for key in top}))
    return tokens


def _name(text: str, stated_id: int | None = None) -> Name:
    if stated_id is not None:
        return stated_id
    spelled = _SPELLED_ID.fullmatch(text)
    return int(spelled[1]) if spelled else text


def _token(name: Name, logprob: float | None, listed: dict[Name, float | None]) -> Token:
    """Return a Token, with NaN for an invalid log-probability. Servers write a NaN as null."""
    rivals = {n: value for n, value in listed.items() if value is not None and value > _IMPOSSIBLE}
    # A token of probability zero is null too. That can be right only if the others take it all.
    has_all = sum(math.exp(min(value, 0)) for value in rivals.values()) > _ALL_OF_IT
    has_nan = any(not has_all if v is None else math.isnan(v) for v in listed.values())
    values = (logprob, *rivals.values())
    if has_nan or not all(v is not None and _IMPOSSIBLE < v <= _ROUNDING for v in values):
        return Token(name, math.nan)
    return Token(name, logprob, rivals)
