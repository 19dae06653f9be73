"""Checks the settings in a folder that transformers ignores here, and that other programs obey."""

from collections.abc import Iterator

from llmconv.files.documents import Json
from llmconv.files.folders import Folder
from llmconv.text import listing
from llmconv.validate.golden.file import OLDER_GOLDEN, Golden
from llmconv.validate.golden.served_files import generation_settings, own_code, tokenizer_code
from llmconv.validate.judge.findings import Findings

_GENERATION = "wrong_generation_settings"
# The settings that change a greedy answer or its end, each with the value that changes nothing.
_GREEDY = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "max_new_tokens", "max_time"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("stop_strings", "exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("forced_decoder_ids", "dola_layers", "token_healing")),
    "num_beams": 1,
}
_SAMPLING = {
    "do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0, "typical_p": 1,
}  # fmt: skip
_DEFAULT_MAX_LENGTH = 20  # transformers 4 writes this, and no server obeys it
# transformers 5's name for a rope setting, and the names that transformers 4 reads.
_OLDER_ROPE_NAMES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}


def check_generation(golden: Golden, folder: Folder, findings: Findings) -> None:
    """Check the settings that change a greedy answer, and note any others that differ."""
    files, ours = golden.description.files, generation_settings(folder)
    if "generation_config.json" not in folder.names and "model_type" not in ours:
        findings.skip(_GENERATION, because="the subject has no generation config")
        return
    theirs = files.generation if files else {}
    wrong = list(_differences(ours, theirs, _GREEDY))
    limit, longest = ours.get("max_length"), theirs.get("max_length") or golden.facts.positions
    is_short = isinstance(limit, int) and limit < min(longest, golden.facts.positions)
    if is_short and limit != _DEFAULT_MAX_LENGTH:
        wrong.append(f"max_length is {limit}, and the reference's is {longest}")
    if files is None:
        findings.skip(_GENERATION, because=OLDER_GOLDEN)
        if wrong:
            findings.limits.append("its generation settings could not be compared")
        return
    fix = f"copy the reference's settings into {folder.describe('generation_config.json')}"
    findings.count(_GENERATION, [f"Greedy answers would differ: {text}." for text in wrong], fix)
    if others := listing(_differences(ours, theirs, _SAMPLING)):
        findings.notes.append(f"The default sampling settings differ: {others}.")


def _differences(ours: Json, theirs: Json, neutral: Json) -> Iterator[str]:
    for name, default in neutral.items():
        own, right = (
            default if settings.get(name) in (None, [], {}) else settings[name]
            for settings in (ours, theirs)
        )
        if own != right and (own, right) not in ((False, None), (None, False)):
            yield f"{name} is {own!s:.60}, and the reference's is {right!s:.60}"


def check_other_readers(golden: Golden, folder: Folder, is_ours: bool, findings: Findings) -> None:
    """Check that a folder's config describes the same model to every program that reads it.

    `is_ours` says that llmconv wrote the folder, and so gave it both spellings of rope.
    """
    config = folder.optional_json("config.json")
    if "model_type" not in config:
        return
    found = list(_other_code(golden, folder, config))
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if isinstance(rope := text.get("rope_parameters"), dict):
        has_older = any(name in text for name in ("rope_scaling", *_OLDER_ROPE_NAMES["rope_theta"]))
        if has_older or (is_ours and text is config and "rope_theta" in rope):
            found += _rope_contradictions(text, rope)
        else:
            findings.notes.append(
                "config.json has its rope settings only in transformers 5's spelling. "
                "transformers 4, which TensorRT-LLM 1.2 uses, would read its defaults instead."
            )
    fix = f"correct {folder.describe('config.json')}, or write the folder again with llmconv"
    findings.count("wrong_for_other_readers", found, fix)


def _rope_contradictions(config: Json, rope: Json) -> Iterator[str]:
    main = rope.get("full_attention") or rope
    pairs = [
        (name, config.get(name), main[key])
        for key, names in _OLDER_ROPE_NAMES.items()
        if main.get(key) is not None
        for name in [name for name in names if name in config]
        or names[: key == "rope_theta" or main[key] != 1]
    ]
    if local := rope.get("sliding_attention"):
        name = "rope_local_base_freq"
        pairs += [(name, config[name], local.get("rope_theta"))] if name in config else []
    # Both generations obey rope_scaling if it is set. If it is not, only the newer one scales.
    kind = main.get("rope_type") or main.get("type") or "default"
    if kind not in ("default", "mrope") and not config.get("rope_scaling"):
        pairs.append(("rope_scaling", None, kind))
    for name, older, newer in pairs:
        if older != newer:
            yield (
                f"transformers 4 and 5 would read different models: {name} is "
                f"{older or 'unset'}, but rope_parameters has {newer}."
            )


def _other_code(golden: Golden, folder: Folder, config: Json) -> Iterator[str]:
    """A server that trusts remote code runs what auto_map names. llmconv never does."""
    files, classes = golden.description.files, config.get("auto_map")
    for role, name in classes.items() if isinstance(classes, dict) else ():
        if files:
            is_known = _in_file(name) == _in_file((files.config.get("auto_map") or {}).get(role))
        else:
            is_known = "CausalLM" not in role or name.split(".")[-1] in golden.facts.architectures
        if not is_known:
            yield f"auto_map names {name} for {role}, which is not the code that was checked."
    of_tokenizer = tokenizer_code([folder])
    if files and of_tokenizer and _in_file(of_tokenizer) != _in_file(files.tokenizer_code):
        yield "The tokenizer's auto_map names code that the reference's does not."
    if files and (classes or of_tokenizer):
        for name, digest in own_code(folder).items():
            if files.code.get(name, digest) != digest:
                yield f"{name}, which auto_map may run, is not the reference's."


def _in_file(names: object) -> list[str]:
    """Return auto_map's entries without the repository that saving may put in front of them."""
    return [part.rpartition("--")[2] for part in str(names).split("'")]
