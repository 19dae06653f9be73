"""Checks the tokenizer, chat template and stop ids that a server would take from the subject."""

from typing import Any

from llmconv.files.folders import Folder, local_folder
from llmconv.files.kinds import TOKENIZER_FOLDER, kind_of
from llmconv.text import in_words, listing
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.served_files import tokenizer_parts
from llmconv.validate.golden.tokenizer import (
    TokenizerRecord,
    describe_tokenizer,
    files_digest,
    stated_stop_ids,
)
from llmconv.validate.judge.findings import Findings
from llmconv.validate.judge.served_configs import check_generation

_TOKENIZER, _TEMPLATE, _STOPS = "tokenizer_differences", "wrong_chat_template", "wrong_stop_ids"
_CLEAR = "set truncation and padding to null in tokenizer.json, as `llmconv merge` does"
_COPY = "use the tokenizer files that were saved with the adapter; `llmconv merge` copies them"


def served_folders(subject: Folder) -> tuple[Folder, Folder]:
    """Return where a server finds the tokenizer and config, and where the generation config."""
    kind = kind_of(subject)
    if kind == "model" or not (subject.root and (subject.root / TOKENIZER_FOLDER).is_dir()):
        return subject, subject
    inner = local_folder(subject.describe(TOKENIZER_FOLDER))
    return inner, inner if kind == "checkpoint" else subject


def check_tokenizer(golden: Golden, subject: Folder, findings: Findings) -> None:
    described, names = golden.description, (_TOKENIZER, _TEMPLATE)
    folder, stops = served_folders(subject)
    digest, theirs = files_digest([folder]), described.tokenizer
    if not findings.supports(*names, _STOPS):
        return
    _check_stop_ids(golden, stops, digest is not None, findings)
    check_generation(golden, stops, findings)
    leftovers = _batch_settings(folder, golden.facts.positions)
    if digest is None:
        findings.skip(*names, because="the subject has no tokenizer")
        if described.tokenizer_files:
            findings.limits.append("it has no tokenizer, so serve it with the reference's")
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
    elif (tokenizer := _loaded(folder)) is None:
        findings.count(_TOKENIZER, ["The tokenizer is incomplete, or does not load."], _COPY)
        findings.skip(_TEMPLATE, because="the subject's tokenizer does not load")
    else:
        ours = describe_tokenizer(tokenizer)
        differences = _differences(ours, theirs) or _other_parts(
            golden, folder, tokenizer, findings
        )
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


def _loaded(folder: Folder) -> Any:
    from llmconv.hf.live.loading import load_tokenizer, quietly  # equal files need no transformers

    config = folder.optional_json("config.json")
    with quietly():
        return load_tokenizer(config if "model_type" in config else None, [folder])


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


def _other_parts(golden: Golden, folder: Folder, tokenizer: Any, findings: Findings) -> list[str]:
    """Compare the tokenizer's parts themselves, since no sample text reaches all of them."""
    if golden.description.files is None:
        findings.limits.append("this golden file compares the tokenizer only on sample texts")
        return []
    theirs = golden.description.files.tokenizer_parts
    wrong = [
        part
        for part, forms in tokenizer_parts([folder], tokenizer).items()
        if part in theirs and not set(forms) <= set(theirs[part])
    ]
    return (
        [f"The tokenizer differs from the reference's in its {in_words(wrong)}."] if wrong else []
    )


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
