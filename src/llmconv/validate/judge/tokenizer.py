"""Checks the tokenizer, chat template and stop ids that a server would take from the subject."""

from llmconv.files.folders import Folder, local_folder
from llmconv.files.kinds import TOKENIZER_FOLDER, kind_of
from llmconv.text import listing
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.tokenizer import (
    TokenizerRecord,
    describe_tokenizer,
    files_digest,
    stated_stop_ids,
)
from llmconv.validate.judge.findings import Findings

_TOKENIZER, _TEMPLATE, _STOPS = "tokenizer_differences", "wrong_chat_template", "wrong_stop_ids"
_CLEAR = "set truncation and padding to null in tokenizer.json, as `llmconv merge` does"
_COPY = "use the tokenizer files that were saved with the adapter; `llmconv merge` copies them"


def check_tokenizer(golden: Golden, folder: Folder, findings: Findings) -> None:
    described, names = golden.description, (_TOKENIZER, _TEMPLATE)
    stops = folder
    if kind_of(folder) != "model" and folder.root and (folder.root / TOKENIZER_FOLDER).is_dir():
        # For an engine, a server reads the stop ids from the top folder, and the rest from here.
        inner = local_folder(folder.describe(TOKENIZER_FOLDER))
        if kind_of(folder) == "checkpoint":
            stops = inner
        folder = inner
    digest, theirs = files_digest([folder]), described.tokenizer
    if not findings.supports(*names, _STOPS):
        return
    _check_stop_ids(golden, stops, digest is not None, findings)
    leftovers = _batch_settings(folder, golden.facts.positions)
    if digest is None:
        findings.skip(*names, because="the subject has no tokenizer")
    elif digest == described.tokenizer_files:
        findings.count(_TOKENIZER, leftovers, _CLEAR)
        findings.count(_TEMPLATE, [], _COPY)
    elif theirs is None:
        findings.skip(*names, because="the reference has no tokenizer that loads")
        if described.tokenizer_files:
            cause = (
                "The tokenizer files differ from the reference's, and the reference's do not load."
            )
            findings.doubts.append((cause, f"install what that tokenizer needs, or {_COPY}"))
    elif (ours := _loaded(folder)) is None:
        findings.count(_TOKENIZER, ["The tokenizer is incomplete, or does not load."], _COPY)
        findings.skip(_TEMPLATE, because="the subject's tokenizer does not load")
    else:
        differences = _differences(ours, theirs)
        findings.count(_TOKENIZER, differences + leftovers, _COPY if differences else _CLEAR)
        if theirs.chat_template is None and ours.chat_template:
            findings.skip(_TEMPLATE, because="the reference has no chat template")
            return
        state = "is not the reference's" if ours.chat_template else "is missing"
        differs = ours.chat_template != theirs.chat_template
        findings.count(_TEMPLATE, [f"The chat template {state}."] if differs else [], _COPY)


def _batch_settings(folder: Folder, positions: int) -> list[str]:
    """Report truncation and padding in tokenizer.json. Unlike transformers, servers obey them."""
    stated = folder.optional_json("tokenizer.json")
    truncation, padding = (stated.get(key) or {} for key in ("truncation", "padding"))
    found = []
    if (length := truncation.get("max_length", positions)) < positions:
        found.append(f"tokenizer.json sets truncation, which cuts prompts to {length} tokens.")
    if padding.get("pad_to_multiple_of") or isinstance(padding.get("strategy"), dict):
        found.append("tokenizer.json sets padding, which adds tokens to prompts.")
    return found


def _loaded(folder: Folder) -> TokenizerRecord | None:
    from llmconv.hf.live.loading import load_tokenizer, quietly  # equal files need no transformers

    config = folder.optional_json("config.json")
    with quietly():
        tokenizer = load_tokenizer(config if "model_type" in config else None, [folder])
    return None if tokenizer is None else describe_tokenizer(tokenizer)


def _differences(ours: TokenizerRecord, theirs: TokenizerRecord) -> list[str]:
    found = [
        f"The tokenizer's {role} is {token!r}, but the reference's is {right!r}."
        for role, right in theirs.special_tokens.items()
        if (token := ours.special_tokens.get(role)) != right
    ]
    if ours.vocabulary != theirs.vocabulary:
        return [*found, "The tokenizer's tokens or ids differ from the reference's."]
    if ours.encoding != theirs.encoding:
        return [*found, "The tokenizer splits text differently from the reference's."]
    return found


def _check_stop_ids(
    golden: Golden, folder: Folder, has_tokenizer: bool, findings: Findings
) -> None:
    theirs = golden.description.stop_ids
    ours = stated_stop_ids(folder, strict=bool(theirs and theirs.in_generation_config))
    if theirs is None:
        findings.skip(_STOPS, because="the reference names no end-of-sequence id")
    elif (
        ours is None
        and not has_tokenizer
        and "model_type" not in folder.optional_json("config.json")
    ):
        findings.skip(_STOPS, because="the subject has no generation config")
    else:
        found = []
        if lacking := sorted(set(theirs.required) - set(ours or ())):
            found.append(f"Answers would not stop: eos_token_id lacks id {listing(lacking)}.")
        if surplus := sorted(set(ours or ()) - set(theirs.allowed)):
            found.append(
                f"Answers would be cut short: eos_token_id has the extra id {listing(surplus)}."
            )
        fix = (
            f"set eos_token_id to {theirs.required} in {folder.describe('generation_config.json')}"
        )
        findings.count(_STOPS, found, fix)
