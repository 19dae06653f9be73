"""What a golden file keeps of the tokenizer, the chat template and the ids that end an answer."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from llmconv.files.documents import Document
from llmconv.files.folders import Folder
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.validate.golden.passages import CONVERSATIONS, PASSAGES
from llmconv.validate.golden.trace import shared_length

_SPACES_AND_DIGITS = "  Two spaces,\ta tab and 12345.\n\n"
_SAMPLE_CHARACTERS = 280
_SAMPLED_ADDED_TOKENS = 8  # from each end: a model's own come first, and a fine-tune's last
_UNLIKE_DATES = (datetime(1999, 12, 31, 23, 59, 59), datetime(2111, 1, 5, 1, 1, 1))


class TokenizerRecord(Document):
    """A tokenizer's identity, mostly as digests, since only equality matters."""

    vocabulary: str  # of every token with its id
    encoding: str  # of the ids that sample texts and every added token are split into
    special_tokens: dict[str, str | None]  # those that a chat template may print
    chat_template: str | None


class StopIds(Document):
    required: list[int]  # the ids that the model was last trained to end with
    allowed: list[int]  # every id that the base or an adapter names as an end
    in_generation_config: bool = False  # and not only in config.json
    covers_template: bool = False  # whether the token that ends a turn is among these


class TextSample(Document):
    text: str
    ids: list[int]


class ChatSample(Document):
    messages: list[dict[str, str]]
    ids: list[int]  # after the chat template
    # If the template prints the date: how many ids before it and after it never change.
    around_date: tuple[int, int] | None = None


class Ending(Document):
    """A chat with its answer, up to where the reference stops."""

    ids: list[int]
    stop_id: int | None = None  # None if it did not stop within the recorded tokens
    margin: float = 0  # the stop id's logit, minus that of the best token that would go on


class ServingSamples(Document):
    """Samples for testing a server, whose tokenizer can be queried but not read."""

    texts: list[TextSample]
    chats: list[ChatSample]
    endings: list[Ending]
    special_ids: list[int]


def files_digest(folders: Sequence[Folder]) -> str | None:
    """Return a digest of the tokenizer files, or None. Equal digests need no loading."""
    files = tokenizer_files(folders)
    if not files.owners:
        return None
    contents = files.contents().items()
    return _digest({name: hashlib.sha256(data).hexdigest() for name, data in contents})


def describe_tokenizer(tokenizer: Any) -> TokenizerRecord:
    added = sorted(tokenizer.get_added_vocab())
    texts = [*PASSAGES, " ".join(added), "".join(added), _SPACES_AND_DIGITS]
    template = tokenizer.chat_template
    unnamed = {"default": template} if template else {}
    named = template if isinstance(template, dict) else unnamed
    templates = {
        name: str(text).replace("\r\n", "\n").removesuffix("\n") for name, text in named.items()
    }
    return TokenizerRecord(
        vocabulary=_digest(tokenizer.get_vocab()),
        encoding=_digest([tokenizer.encode(text) for text in texts]),
        special_tokens={role: getattr(tokenizer, role) for role in ("bos_token", "eos_token")},
        chat_template=_digest(templates) if templates else None,
    )


def serving_samples(tokenizer: Any, vocab_size: int, longest: int) -> ServingSamples:
    """Return the samples that fit the model. The reference continues the endings later."""

    def fits(ids: list[int]) -> bool:
        return 0 < len(ids) <= longest and max(ids) < vocab_size

    added = {n: t for n, t in sorted(tokenizer.added_tokens_decoder.items()) if n < vocab_size}
    names = [token.content for token in added.values()]
    names = [*dict.fromkeys(names[:_SAMPLED_ADDED_TOKENS] + names[-_SAMPLED_ADDED_TOKENS:])]
    texts = [passage[:_SAMPLE_CHARACTERS] for passage in PASSAGES]
    texts += [_SPACES_AND_DIGITS, f"Added:{''.join(names)}"]
    samples = [TextSample(text=text, ids=tokenizer.encode(text)) for text in texts]
    chats, endings = [], []
    for messages, answer in CONVERSATIONS if tokenizer.chat_template else ():
        # Some templates refuse a system message.
        without_system = [message for message in messages if message["role"] != "system"]
        if chat := _chat_sample(tokenizer, messages) or _chat_sample(tokenizer, without_system):
            chats.append(chat)
            endings.append(chat.ids + tokenizer.encode(answer, add_special_tokens=False))
    special = {*tokenizer.all_special_ids, *(n for n, token in added.items() if token.special)}
    return ServingSamples(
        texts=[sample for sample in samples if fits(sample.ids)],
        chats=[chat for chat in chats if fits(chat.ids)],
        endings=[Ending(ids=ids) for ids in endings if fits(ids)],
        special_ids=sorted(special),
    )


def _chat_sample(tokenizer: Any, messages: list[dict[str, str]]) -> ChatSample | None:
    def rendered(preamble: str = "") -> list[int]:
        template = preamble + tokenizer.get_chat_template()
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )
        return list(tokenizer.encode(text, add_special_tokens=False))

    try:
        ids, others = rendered(), [rendered(_clock_stopped_at(date)) for date in _UNLIKE_DATES]
    except Exception:  # a chat template can raise anything
        return None
    before = min(shared_length(ids, other) for other in others)
    after = min(shared_length(ids[::-1], other[::-1]) for other in others)
    around_date = None if all(other == ids for other in others) else (before, after)
    return ChatSample(messages=messages, ids=ids, around_date=around_date)


def _clock_stopped_at(date: datetime) -> str:
    """Return a Jinja macro that replaces strftime_now, so that a template prints this date."""
    filters = "".join(f" | replace('%{code}', '{date:%{code}}')" for code in "aAbBdmyYHIMS")
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"


def stated_stop_ids(folder: Folder, strict: bool = False) -> list[int] | None:
    """Return the folder's stop ids. If `strict`, a generation config hides config.json's.

    transformers' generate() is strict in that way.
    """
    if strict and "generation_config.json" in folder.names:
        return _ids_in(folder, "generation_config.json")
    found = (_ids_in(folder, name) for name in ("generation_config.json", "config.json"))
    return next(filter(None, found), None)


def reference_stop_ids(folders: Sequence[Folder], tokenizer: Any) -> StopIds | None:
    """Return the reference's stop ids.

    `folders` are the base's and then the adapters'. `tokenizer` is loaded from the last of them.
    """
    base = stated_stop_ids(folders[0]) or []
    by_adapters = [_ids_in(folder, "generation_config.json") for folder in folders[1:]]
    eos = [] if tokenizer is None or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    before, after = (tokenizer_files(f).special_token("eos_token") for f in (folders[:1], folders))
    changed = [ids for ids in by_adapters if ids and ids != base]
    if changed:
        required = changed[-1]
    elif eos and before != after:  # an adapter's tokenizer has another EOS than the base's
        required = eos
    else:
        required = base
    # Some templates close a turn only when another follows.
    turn_ends = _after_an_answer(tokenizer) or _after_an_answer(tokenizer, then="Go on")
    if len(folders) > 1:  # an adapter was trained with this template; a base may never have been
        required = list(dict.fromkeys(required + turn_ends[:1]))
    configs = [folder.optional_json("config.json") for folder in folders]
    configs += [config["text_config"] for config in configs if config.get("text_config")]
    in_configs = (_as_list(config.get("eos_token_id")) for config in configs)
    allowed = {*base, *eos, *turn_ends}.union(*by_adapters, *in_configs)
    stated = any(_ids_in(folder, "generation_config.json") for folder in folders)
    stops = StopIds(
        required=required,
        allowed=sorted(allowed),
        in_generation_config=stated,
        covers_template=True,
    )
    return stops if required else None


def _after_an_answer(tokenizer: Any, then: str = "") -> list[int]:
    """Return the ids that the chat template puts after the last answer, special tokens first.

    With `then`, the user says that next, and the ids are those between the two.
    """
    if tokenizer is None or not tokenizer.chat_template:
        return []
    answer, added = "That is all", tokenizer.added_tokens_decoder
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]
    chat += [{"role": "user", "content": then}] if then else []
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    for messages in (chat, in_parts, [{"role": "system", "content": "Be brief"}, *chat]):
        with suppress(Exception):  # a chat template can raise anything
            after = tokenizer.apply_chat_template(messages, tokenize=False).split(answer)[1]
            after = after.split(then)[0] if then else after
            ids = tokenizer.encode(after, add_special_tokens=False)
            texts = {n: tokenizer.convert_ids_to_tokens(n) for n in ids}
            bracketed = [n for n in ids if texts[n][0] + texts[n][-1] in ("<>", "[]")]
            markers = [n for n in ids if (n in added or n in bracketed) and texts[n] in after]
            markers = [n for n in markers if texts[n].strip()]
            return sorted(markers, key=lambda n: not (n in added and added[n].special))
    return []


def _ids_in(folder: Folder, name: str) -> list[int]:
    """Return the eos_token_id values in a file. Multimodal models may use text_config for them."""
    settings = folder.optional_json(name)
    stated = settings.get("eos_token_id")
    if stated is None and isinstance(settings.get("text_config"), dict):
        stated = settings["text_config"].get("eos_token_id")
    return _as_list(stated)


def _as_list(stated: object) -> list[int]:
    return [
        item for item in (stated if isinstance(stated, list) else [stated]) if type(item) is int
    ]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
