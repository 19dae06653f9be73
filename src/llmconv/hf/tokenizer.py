"""The tokenizer files that go with a base model and its adapters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llmconv.errors import InputError
from llmconv.files.documents import (
    Json,
    document_text,
    json_bytes,
    read_bytes,
    read_text,
    refuse_lfs_pointer,
)
from llmconv.files.folders import Folder

_VOCABULARY = re.compile(r"tokenizer\.json|vocab\.(json|txt)|[\w.-]+\.(model|tiktoken|tokenizer)")
_COMPANION = re.compile(
    r"merges\.txt|(added_tokens|special_tokens_map|tekken|normalizer|emoji|byte_maps)\.json|"
    r"word_(shape|pronunciation)\.json|bpe\.codes|dict\.txt|\w+\.spm|tokenizer\.model\.v\w+|"
    r"[\w-]*vocab[\w-]*\.(json|txt|bpe)"
)
_CONFIG = "tokenizer_config.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_BATCH_SETTINGS = ("truncation", "padding")
_MORE_TEMPLATES = "additional_chat_templates"
# In transformers 4, some tokenizer classes rebuild the post-processor from these two flags. Each
# value is the place in the post-processor's template that the flag describes.
_ADDED_ENDS = {"add_bos_token": 0, "add_eos_token": -1}


@dataclass(frozen=True)
class TokenizerFiles:
    owners: dict[str, Folder]  # which folder each file comes from
    inherited_template: object = None  # from the config of a tokenizer that was replaced

    @property
    def vocabulary_owner(self) -> Folder | None:
        return next(
            (self.owners[name] for name in self.owners if _VOCABULARY.fullmatch(name)), None
        )

    def json(self, name: str) -> Json:
        if name not in self._parsed:  # tokenizer.json may be tens of megabytes
            self._parsed[name] = self.owners[name].json(name) if name in self.owners else {}
        return self._parsed[name]

    @cached_property
    def _parsed(self) -> dict[str, Json]:
        return {}

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token in the JSON files. A SentencePiece model file is not read."""
        try:
            fast = self.json("tokenizer.json")
            vocabulary = fast.get("model", {}).get("vocab") or self.json("vocab.json")
            if isinstance(vocabulary, list):
                vocabulary = {entry[0]: index for index, entry in enumerate(vocabulary)}
            added = self.json(_CONFIG).get("added_tokens_decoder", {})
            ids = vocabulary | self.json("added_tokens.json")
            ids |= {token["content"]: index for index, token in added.items()}
            ids |= {token["content"]: token["id"] for token in fast.get("added_tokens", ())}
            return {token: int(index) for token, index in ids.items()}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            owner = self.vocabulary_owner or self.owners[_CONFIG]
            raise InputError(
                f"the tokenizer files in {owner.label} are malformed",
                found=repr(error),
                fix="save the tokenizer again with save_pretrained()",
            ) from error

    @cached_property
    def added_tokens(self) -> dict[str, bool]:
        """Each added token, and whether it is special."""
        listed = [*self.json(_CONFIG).get("added_tokens_decoder", {}).values()]
        listed += self.json("tokenizer.json").get("added_tokens", ())
        unmarked = dict.fromkeys(self.json("added_tokens.json"), True)
        return unmarked | {token["content"]: bool(token.get("special")) for token in listed}

    @property
    def size(self) -> int:
        return max(self.ids.values(), default=-1) + 1

    @property
    def chat_template(self) -> str | None:
        """The chat template, or a config's list of named ones, as text for comparisons."""
        text = self._stated_template
        return str(text).replace("\r\n", "\n").removesuffix("\n") if text else None

    @property
    def default_chat_template(self) -> str | None:
        stated = self._stated_template
        if isinstance(stated, list):
            named = (each for each in stated if isinstance(each, dict))
            stated = next((t.get("template") for t in named if t.get("name") == "default"), None)
        return stated if isinstance(stated, str) else None

    @property
    def _stated_template(self) -> object:
        if "chat_template.jinja" in self.owners:
            return read_text(self.owners["chat_template.jinja"].path("chat_template.jinja"))
        stated = (self.json(name).get("chat_template") for name in (_CONFIG, _TEMPLATES[1]))
        return next(filter(None, stated), self.inherited_template)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """By role, such as eos_token. A model may have roles of its own, such as eot_token."""
        tokens, config = {}, self.json(_CONFIG)
        own = (config.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens"))
        for stated in (self.json("special_tokens_map.json"), *own, config):
            for role, token in stated.items() if isinstance(stated, dict) else ():
                text = token.get("content") if isinstance(token, dict) else token
                if role.endswith("_token") and text and isinstance(text, str):
                    tokens[role] = text
        return tokens

    def special_token(self, role: str) -> str | None:
        return self.special_tokens.get(role)

    def contents(self) -> dict[str, bytes]:
        """Return each file's bytes, in a form that both transformers 4.57 and 5 can load."""
        files = {name: _clean_bytes(folder, name) for name, folder in sorted(self.owners.items())}
        if _CONFIG in files:
            files[_CONFIG] = json_bytes(self._portable_config())
        # Training saves its last batch's truncation and padding, and a server would apply them.
        if any((fast := self.json("tokenizer.json")).get(key) for key in _BATCH_SETTINGS):
            files["tokenizer.json"] = json_bytes(fast | dict.fromkeys(_BATCH_SETTINGS))
        return files

    def _portable_config(self) -> Json:
        config = dict(self.json(_CONFIG))
        if self.inherited_template:
            config.setdefault("chat_template", self.inherited_template)
        if isinstance(extra := config.get("extra_special_tokens"), list):
            del config["extra_special_tokens"]
            known = config.get("additional_special_tokens") or []
            config["additional_special_tokens"] = known + [t for t in extra if t not in known]
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        elif "backend" in config and "tokenizer.json" in self.owners:  # transformers 5 wrote it
            template = (self.json("tokenizer.json").get("post_processor") or {}).get("single")
            if template:
                config = {
                    flag: "SpecialToken" in template[end] for flag, end in _ADDED_ENDS.items()
                } | config
        return config


def tokenizer_files(folders: Sequence[Folder]) -> TokenizerFiles:
    """Choose the folder that each tokenizer file comes from: the last that has it.

    A folder with its own vocabulary replaces all the earlier vocabulary files, since a leftover
    merges.txt would belong to another tokenizer.
    """
    owners: dict[str, Folder] = {}
    inherited = None
    for folder in folders:
        names = sorted(filter(folder.has_file, filter(_is_tokenizer_file, folder.names)))
        templates = _template_files(folder)
        stated = folder.optional_json(_CONFIG).get("chat_template")
        if stated or templates:
            inherited = stated
            owners = {name: owner for name, owner in owners.items() if "chat_template" not in name}
        if any(map(_VOCABULARY.fullmatch, names)):
            kept = ("chat_template", _CONFIG)
            owners = {n: owner for n, owner in owners.items() if any(part in n for part in kept)}
        owners |= dict.fromkeys(names + templates, folder)
    return TokenizerFiles(owners, inherited)


def _is_tokenizer_file(name: str) -> bool:
    return name == _CONFIG or bool(_VOCABULARY.fullmatch(name) or _COMPANION.fullmatch(name))


def _template_files(folder: Folder) -> list[str]:
    names = [name for name in folder.names if name in _TEMPLATES]
    if folder.root is None:
        return names + [name for name in folder.names if name.startswith(f"{_MORE_TEMPLATES}/")]
    more = (folder.root / _MORE_TEMPLATES).glob("[!.]*.jinja")
    return names + [f"{_MORE_TEMPLATES}/{path.name}" for path in more]


def _clean_bytes(folder: Folder, name: str) -> bytes:
    path = folder.path(name)
    if name.endswith((".json", ".jinja", ".txt")):
        read = document_text if name.endswith(".json") else read_text
        return read(path).encode()  # transformers fails on a BOM
    data = read_bytes(path)
    refuse_lfs_pointer(data, path)
    return data
