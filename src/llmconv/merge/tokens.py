"""Keep the tokenizer, the vocabulary size and the end-of-sequence ids consistent."""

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
    """Refuse a tokenizer with more ids than embedding rows, unless the base's has as many."""
    if merged.embedding is None or not tokenizer.owners:
        return
    rows = merged.weights.tensors[merged.embedding].rows
    needed = tokenizer.size
    if needed <= rows:
        return
    owner = tokenizer.vocabulary_owner or merged.folder
    # Some base models have spare tokens with no embedding row, such as an image placeholder.
    if needed <= tokenizer_files([merged.folder]).size:
        warn(
            f"the base's tokenizer, as it was published, has {needed} ids but the embedding has "
            f"only {rows} rows"
        )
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
    """Return the model config and the generation config, updated with every id that ends an answer.

    A new id does not replace the base's ids, since the model may still end a text with those.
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
            if set(ids) < set(stops):  # a strict subset drops the other ids on purpose
                dropped, stops = dropped | set(stops), []
            new = new or ids
            stops = _joined(ids + [i for i in new if i not in ids], stops, before, tokenizer)
    # Take only special tokens from config.json. Its eos_token_id may be the config class's default,
    # which could be an ordinary word in this vocabulary.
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
    # generate() reads the generation config. If there is one, config.json can keep a single id.
    if not generation or isinstance(config.get("eos_token_id"), list) or len(new) > 1:
        config = config | {"eos_token_id": every}
    elif new:
        config = config | {"eos_token_id": new[0]}
    return config, generation and generation | {"eos_token_id": every}


def with_pad_token(config: Json, folders: Sequence[Folder], tokenizer: TokenizerFiles) -> Json:
    """Return the config with the pad_token_id that training used.

    A classifier needs that id, since it scores the last token that is not padding.
    """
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
    """Return a config's end-of-sequence ids. A multimodal model may have them in text_config."""
    text = config.get("text_config")
    inner = _ids_in(text) if isinstance(text, dict) else []
    return list(dict.fromkeys(_ids(config.get("eos_token_id")) + inner))


def _ids(stated: object) -> list[int]:
    return [i for i in (stated if isinstance(stated, list) else [stated]) if isinstance(i, int)]


def _joined(
    new: list[int], earlier: list[int], before: TokenizerFiles, after: TokenizerFiles
) -> list[int]:
    """Combine new and earlier ids. Drop an earlier id only if its token now has another id."""
    if set(new) <= set(earlier):
        return earlier
    moved = {index for token, index in before.ids.items() if after.ids.get(token, index) != index}
    return new + [index for index in earlier if index not in new and index not in moved]
