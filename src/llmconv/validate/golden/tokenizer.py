"""What a golden file keeps of the tokenizer, the chat template and the ids that end an answer."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from llmconv.files.documents import Document
from llmconv.files.folders import Folder
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.validate.golden.passages import PASSAGES


class TokenizerRecord(Document):
    """Digests, since only equality matters."""

    vocabulary: str  # of every token with its id
    encoding: str  # of the ids that sample texts and every added token are split into
    special_tokens: dict[str, str | None]  # those that a chat template may print
    chat_template: str | None


class StopIds(Document):
    required: list[int]  # the ids that the model was last trained to end with
    allowed: list[int]  # every id that the base or an adapter names as an end
    in_generation_config: bool = False  # and not only in config.json


def files_digest(folders: Sequence[Folder]) -> str | None:
    """Tokenizers with the same digest are the same, without being loaded. None if there is none."""
    files = tokenizer_files(folders)
    if not files.owners:
        return None
    contents = files.contents().items()
    return _digest({name: hashlib.sha256(data).hexdigest() for name, data in contents})


def describe_tokenizer(tokenizer: Any) -> TokenizerRecord:
    added = sorted(tokenizer.get_added_vocab())
    texts = [*PASSAGES, " ".join(added), "".join(added), "  Two spaces,\ta tab and 12345.\n\n"]
    template = tokenizer.chat_template
    named = template if isinstance(template, dict) else {"default": template} if template else {}
    templates = {
        name: str(text).replace("\r\n", "\n").removesuffix("\n") for name, text in named.items()
    }
    return TokenizerRecord(
        vocabulary=_digest(tokenizer.get_vocab()),
        encoding=_digest([tokenizer.encode(text) for text in texts]),
        special_tokens={role: getattr(tokenizer, role) for role in ("bos_token", "eos_token")},
        chat_template=_digest(templates) if templates else None,
    )


def stated_stop_ids(folder: Folder, strict: bool = False) -> list[int] | None:
    """The ids that end an answer. generate() is `strict`: a generation config hides the config."""
    if strict and "generation_config.json" in folder.names:
        return _ids_in(folder, "generation_config.json")
    found = (_ids_in(folder, name) for name in ("generation_config.json", "config.json"))
    return next(filter(None, found), None)


def reference_stop_ids(folders: Sequence[Folder], tokenizer: Any) -> StopIds | None:
    """`folders` are the base's and then the adapters'; `tokenizer` is the last one's, loaded."""
    base = stated_stop_ids(folders[0]) or []
    by_adapters = [_ids_in(folder, "generation_config.json") for folder in folders[1:]]
    eos = [] if tokenizer is None or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    before, after = (tokenizer_files(f).special_token("eos_token") for f in (folders[:1], folders))
    changed = [ids for ids in by_adapters if ids and ids != base]
    required = changed[-1] if changed else eos if eos and before != after else base
    allowed = {*base, *_ids_in(folders[0], "config.json"), *eos}.union(*by_adapters)
    stated = any(_ids_in(folder, "generation_config.json") for folder in folders)
    stops = StopIds(required=required, allowed=sorted(allowed), in_generation_config=stated)
    return stops if required else None


def _ids_in(folder: Folder, name: str) -> list[int]:
    stated = folder.optional_json(name).get("eos_token_id")
    return [
        item for item in (stated if isinstance(stated, list) else [stated]) if type(item) is int
    ]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
