"""What a golden file keeps of the small files that servers read beside the weights."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from llmconv.files.documents import Document, Json, read_bytes
from llmconv.files.folders import Folder
from llmconv.hf.tokenizer import tokenizer_files

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_ONLY_FOR_OFFSETS = ("trim_offsets",)
_FLAGS = ("lstrip", "rstrip", "single_word", "special")


class ReferenceFiles(Document):
    config: Json  # with the vocabulary that the adapters leave
    generation: Json  # the base's generation settings, updated by each adapter's
    code: dict[str, str]  # a digest of each of the model's own Python files
    tokenizer_code: Any = None  # the auto_map in tokenizer_config.json
    # For each part of the tokenizer: digests of it as it was saved, and as transformers loaded it.
    tokenizer_parts: dict[str, list[str]]


def describe_files(config: Json, folders: Sequence[Folder], tokenizer: Any) -> ReferenceFiles:
    """Describe the reference's files. `folders` are the base's and then the adapters'."""
    generation = generation_settings(folders[0])
    for folder in folders[1:]:
        generation |= folder.optional_json("generation_config.json")
    return ReferenceFiles(
        config=config,
        generation=generation,
        code={name: digest for folder in folders for name, digest in own_code(folder).items()},
        tokenizer_code=tokenizer_code(folders),
        tokenizer_parts=tokenizer_parts(folders, tokenizer),
    )


def generation_settings(folder: Folder) -> Json:
    """Return the settings that generate() reads. Older models keep them in config.json."""
    name = "generation_config.json" if "generation_config.json" in folder.names else "config.json"
    return dict(folder.optional_json(name))


def own_code(folder: Folder) -> dict[str, str]:
    names = [name for name in sorted(folder.names) if name.endswith(".py")]
    return {name: hashlib.sha256(read_bytes(folder.path(name))).hexdigest()[:32] for name in names}


def tokenizer_code(folders: Sequence[Folder]) -> Any:
    settings = tokenizer_files(folders).contents().get("tokenizer_config.json", b"{}")
    return json.loads(settings).get("auto_map")


def tokenizer_parts(folders: Sequence[Folder], tokenizer: Any) -> dict[str, list[str]]:
    """Return, for each part of a tokenizer, the digests of its forms.

    transformers 5 rebuilds some parts as it loads them, while other servers read the file as it is.
    """
    files, forms = tokenizer_files(folders).contents(), []
    if tokenizer is None:
        return {}
    if "tokenizer.json" in files:
        forms.append(_parts_of(json.loads(files["tokenizer.json"])))
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        forms.append(_parts_of(json.loads(backend.to_str())))
    if "tokenizer.model" in files:
        forms.append({"SentencePiece model": hashlib.sha256(files["tokenizer.model"]).hexdigest()})
    forms.append({"clean-up of spaces": bool(tokenizer.clean_up_tokenization_spaces)})
    parts: dict[str, list[str]] = {}
    for name, value in (item for form in forms for item in form.items()):
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
        parts[name] = sorted({*parts.get(name, ()), digest})
    return parts


def _parts_of(described: Json) -> Json:
    """Return the parts of a tokenizer.json, in a spelling that does not depend on its writer."""
    model = {key: value for key, value in described.get("model", {}).items() if value}
    merges = [m.split(" ") if isinstance(m, str) else m for m in model.pop("merges", ())]
    # The vocabulary is compared elsewhere, but a Unigram model's also holds the tokens' scores.
    vocabulary = model.pop("vocab", None)
    scores = [round(score, 4) for _, score in vocabulary] if isinstance(vocabulary, list) else None
    model.pop("type", None)  # older files leave it out
    added = {
        token["content"]: [bool(token.get(flag)) for flag in _FLAGS]
        for token in described.get("added_tokens", ())
    }
    steps = {name.replace("_", "-"): _steps(described.get(name), name) for name in _STEPS}
    return {"merges": merges, "model settings": [model, scores], "added tokens": added, **steps}


def _steps(step: Json | None, role: str) -> list[Json]:
    """Return a pipeline as a flat list, without the steps that change no token and no text."""
    if not step:
        return []
    if step.get("type") == "Sequence":
        inner = next(value for value in step.values() if isinstance(value, list))
        return [flat for each in inner for flat in _steps(each, role)]
    if step.get("type") == "ByteLevel" and role in ("post_processor", "decoder"):
        return [{"type": "ByteLevel"}] if role == "decoder" else []  # its options move offsets
    if step.get("type") == "TemplateProcessing":  # a server never encodes a pair of texts
        single = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
        ids = [name and step["special_tokens"][name]["ids"] for name in single]
        return [{"template": ids}] if any(single) else []
    defaults = {"use_regex": True} if step.get("type") == "ByteLevel" else {}
    return [{k: v for k, v in (defaults | step).items() if v and k not in _ONLY_FOR_OFFSETS}]
