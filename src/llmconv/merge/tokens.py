"""Keeps the tokenizer, the vocabulary size and the end-of-sequence ids in step."""

from collections.abc import Sequence

from llmconv.errors import InputError
from llmconv.events import note, warn
from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.hf.model import Model
from llmconv.hf.tokenizer import TokenizerFiles, tokenizer_files

_GENERATION = "generation_config.json"


def check_vocabulary(merged: Model, tokenizer: TokenizerFiles) -> None:
    if merged.embedding is None or not tokenizer.owners:
        return
    rows = merged.weights.tensors[merged.embedding].rows
    needed = tokenizer.size
    if needed <= rows:
        return
    owner = tokenizer.vocabulary_owner or merged.folder
    # Such models are published with placeholders for images, which never reach the embedding.
    multimodal = "text_config" in merged.config or merged.model_type == "gemma3_text"
    if multimodal and needed <= tokenizer_files([merged.folder]).size:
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
    """The model config and the generation config, with the adapters' end-of-sequence ids."""
    generation = folders[0].optional_json(_GENERATION)
    stops = generation.get("eos_token_id", config.get("eos_token_id"))
    new_stops = None
    token = tokenizer.special_token("eos_token")
    if token in tokenizer.ids and token != tokenizer_files(folders[:1]).special_token("eos_token"):
        stop = tokenizer.ids[token]
        new_stops = stops if isinstance(stops, list) and stop in stops else stop
    for folder in folders[1:]:
        stated = folder.optional_json(_GENERATION)
        generation |= stated
        if stated.get("eos_token_id") not in (None, stops):
            new_stops = stated["eos_token_id"]
    if new_stops is None:
        return config, generation
    if new_stops != stops:
        note(f"eos_token_id is now {new_stops}, as the adapter has it")
    stated = {"eos_token_id": new_stops}
    return config | stated, generation and generation | stated
