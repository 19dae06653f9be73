"""Find the token with which a chat template ends the assistant's turn."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from itertools import product

from llmconv.hf.tokenizer import TokenizerFiles

_ANSWER = "The answer ends here"
_SPEAKERS = (("user", "assistant"), ("system", "user", "assistant"))
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# transformers' own tag, which marks the part of a chat that is trained on.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


def turn_end_id(tokenizer: TokenizerFiles) -> int | None:
    """Return the id of the first special token that the template puts after the last answer.

    Some templates close a turn only when another follows, so the text between turns comes second.
    """
    if not (template := tokenizer.default_chat_template):
        return None
    texts = (_after_the_answer(template, tokenizer, more) for more in ((), ("user",)))
    found = (_first_marker(text, tokenizer) for text in texts)
    return next((marker for marker in found if marker is not None), None)


def _first_marker(after: str, tokenizer: TokenizerFiles) -> int | None:
    """Return the first special token, or else the first added token or marker, such as <end>."""
    markers = {*tokenizer.added_tokens, *_MARKER.findall(after)}
    found = [
        token for token in markers if token.strip() and token in after and token in tokenizer.ids
    ]
    special = [token for token in found if tokenizer.added_tokens.get(token)]
    first = min(special or found, key=lambda token: (after.index(token), -len(token)), default=None)
    return None if first is None else tokenizer.ids[first]


def _after_the_answer(template: str, tokenizer: TokenizerFiles, more: tuple[str, ...]) -> str:
    """Render a short chat, and return the text that follows the answer, up to `more` turns.

    Try several forms, since some templates need a system message, or content as a list of parts.
    """
    tokens = tokenizer.special_tokens
    for speakers, in_parts in product(_SPEAKERS, (False, True)):
        speakers += more
        texts = [_ANSWER if role == "assistant" else "Hello" for role in speakers]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in zip(speakers, texts, strict=True)
        ]
        with suppress(Exception):  # a chat template can raise anything
            _, answer, after = _render(template, tokens | {"messages": messages}).partition(_ANSWER)
            if answer:
                return after.partition("Hello")[0]
    return ""  # no server could render a chat with it either


def _render(template: str, values: Mapping[str, object]) -> str:
    """Render a template in Jinja's sandbox, with transformers' settings and helper functions."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = json.dumps
    jinja.globals |= {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    compiled = jinja.from_string(_GENERATION_TAG.sub(r"\1with", template))
    return compiled.render(add_generation_prompt=False, tools=None, documents=None, **values)
