"""Keeps the tokenizer, the vocabulary size and the end-of-sequence ids in step."""

from collections.abc import Sequence

from llmconv.errors import InputError
from llmconv.events import note, warn
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.hf.model import Model
from llmconv.hf.tokenizer import TokenizerFiles, tokenizer_files
from llmconv.hf.turn_end import turn_end_id

GENERATION_CONFIG = "generation_config.json"


def check_vocabulary(merged: Model, tokenizer: TokenizerFiles) -> None:
    if merged.embedding is None or not tokenizer.owners:
        return
    rows = merged.weights.tensors[merged.embedding].rows
    needed = tokenizer.size
    if needed <= rows:
        return
    owner = tokenizer.vocabulary_owner or merged.folder
    # Some are published with spare tokens, such as an image's placeholder, that have no row.
    if needed <= tokenizer_files([merged.folder]).size:
        warn(f"the base's tokenizer has {needed} ids for {rows} rows, as it was published")
        return
    raise InputError(
        f"the tokenizer in {owner.label} has more ids than the model has rows",
        found=f"{needed} ids, but {merged.embedding} has {rows} rows",
        cause="tokens were added, and the resized embeddings were not saved",
        fix="save the adapter again with save_pretrained(..., save_embedding_layers=True)",
    )


def configs_with_tokens(
    config: Json, folders: Sequence[Folder], tokenizer: TokenizerFiles
) -> tuple[Json, Json]:
    """The model config and the generation config, with every id that ends an answer.

    The base's ids stay beside a new one, since the model may still end a text with them.
    """
    generation, before = folders[0].optional_json(GENERATION_CONFIG), tokenizer_files(folders[:1])
    in_config = _ids_in(config)
    old = _ids(generation.get("eos_token_id")) or in_config
    stops, new = old, []
    eos = _ids(tokenizer.ids.get(token := tokenizer.special_token("eos_token") or ""))
    if eos and token != before.special_token("eos_token"):
        new = eos
        stops = _joined(new, stops, before, tokenizer)
    dropped: set[int] = set()
    for folder in folders[1:]:
        stated = folder.optional_json(GENERATION_CONFIG)
        generation |= stated
        if (ids := _ids(stated.get("eos_token_id"))) and ids != old:
            if set(ids) < set(stops):  # a shorter list of the same ids drops the others on purpose
                dropped, stops = dropped | set(stops), []
            new = new or ids
            stops = _joined(ids + [i for i in new if i not in ids], stops, before, tokenizer)
    # A config's id may be its class's default, which is an ordinary word in this vocabulary.
    special = {
        tokenizer.ids[token] for token, is_special in tokenizer.added_tokens.items() if is_special
    }
    in_config += [i for folder in folders[1:] for i in _ids_in(folder.optional_json("config.json"))]
    others = [i for i in in_config if i in special - dropped]
    stops = list(dict.fromkeys([*stops, *_ids(turn_end_id(tokenizer)), *eos, *others]))
    is_stated = not generation or _ids(generation.get("eos_token_id")) == stops
    if not stops or (stops == old and not new and is_stated):
        return config, generation
    was_a_list = isinstance((generation or config).get("eos_token_id"), list)
    every = stops if len(stops) > 1 or was_a_list else stops[0]
    if stops != old:
        note(f"eos_token_id is now {every}, so that an answer ends where it did in training")
    # generate() reads the generation config. Where there is one, a single id may stay single.
    if not generation or isinstance(config.get("eos_token_id"), list) or len(new) > 1:
        config = config | {"eos_token_id": every}
    elif new:
        config = config | {"eos_token_id": new[0]}
    return config, generation and generation | {"eos_token_id": every}


def with_pad_token(config: Json, folders: Sequence[Folder], tokenizer: TokenizerFiles) -> Json:
    """A classifier reads the last token that is not padding, so it needs training's pad id."""
    last_first = reversed(folders[1:])
    stated = [adapter.optional_json("config.json").get("pad_token_id") for adapter in last_first]
    ids, token = tokenizer.ids, tokenizer.special_token("pad_token")
    of_tokenizer = ids.get(token or "")
    choices = (*stated, config.get("pad_token_id"), of_tokenizer)
    if token != tokenizer_files(folders[:1]).special_token("pad_token"):
        choices = (*stated, of_tokenizer, *choices)
    pad = next((choice for choice in choices if choice is not None), None)
    if pad is None:
        warn("this classifier has no pad_token_id; set it in config.json to score padded batches")
        return config
    return config | {"pad_token_id": pad}


def _ids_in(config: Json) -> list[int]:
    """A multimodal model may name its ids only in the config of its text model."""
    text = config.get("text_config")
    inner = _ids_in(text) if isinstance(text, dict) else []
    return list(dict.fromkeys(_ids(config.get("eos_token_id")) + inner))


def _ids(stated: object) -> list[int]:
    return [i for i in (stated if isinstance(stated, list) else [stated]) if isinstance(i, int)]


def _joined(
    new: list[int], earlier: list[int], before: TokenizerFiles, after: TokenizerFiles
) -> list[int]:
    """An earlier id is dropped only if its token has moved, in a vocabulary that was replaced."""
    if set(new) <= set(earlier):
        return earlier
    moved = {index for token, index in before.ids.items() if after.ids.get(token, index) != index}
    return new + [index for index in earlier if index not in new and index not in moved]
