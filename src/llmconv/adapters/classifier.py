"""Classifier and reward adapters, which replace a language model's head with one of their own."""

import re
from collections.abc import Sequence
from dataclasses import replace

from llmconv.adapters.keys import sort_keys
from llmconv.adapters.terms import Overlay, Stored, Term
from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.files.documents import Json
from llmconv.hf.adapter import Adapter
from llmconv.hf.model import Model, own_class

_CLASS_ENDINGS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_HEADS = ("score", "classifier")
_LANGUAGE_MODEL = re.compile(r"(\w+?)(ForCausalLM|LMHeadModel)")
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")


def with_classifier_head(base: Model, adapters: Sequence[Adapter]) -> Model:
    """Return the base with a classifier adapter's head and class. Other adapters change nothing."""
    for adapter in adapters:
        head = _saved_head(adapter)
        ending = _class_ending(adapter, head)
        if ending and not _already_fits(base, ending, head):
            base = _with_head(base, adapter, ending, head)
    return base


def _saved_head(adapter: Adapter) -> dict[str, Stored]:
    return {
        f"{entry.module}.{role}": Stored(adapter.weights, key)
        for entry in sort_keys(adapter)[0]
        for role, key in entry.keys.items()
        if entry.module in _HEADS and role in ("weight", "bias")
    }


def _class_ending(adapter: Adapter, head: dict[str, Stored]) -> str | None:
    """Return the suffix of the classifier class that the adapter was trained in, or None."""
    if ending := _CLASS_ENDINGS.get(str(adapter.config.get("task_type"))):
        return ending
    # Without a task type, PEFT records the class itself.
    stated = str(adapter.config.get("auto_mapping"))
    by_class = next((ending for ending in _CLASS_ENDINGS.values() if ending in stated), None)
    return by_class or (_CLASS_ENDINGS["SEQ_CLS"] if head.keys() == {"score.weight"} else None)


def _already_fits(base: Model, ending: str, head: dict[str, Stored]) -> bool:
    tensors = base.weights.tensors
    return base.architecture.endswith(ending) and all(
        name in tensors and tensors[name].shape == saved.info.shape for name, saved in head.items()
    )


def _with_head(base: Model, adapter: Adapter, ending: str, head: dict[str, Stored]) -> Model:
    architecture = _architecture(base, adapter, ending)
    matrices = [saved for name, saved in head.items() if name.endswith(".weight")]
    if not matrices:
        raise InputError(
            f"{adapter.folder.label} is a classifier's adapter, but lacks its trained head",
            found=f"the adapter was trained in {architecture}, but has no score.weight or "
            "classifier.weight",
            fix='save it with modules_to_save=["score"]; if it is a language model\'s adapter, '
            "set task_type to CAUSAL_LM",
        )
    terms: dict[str, Term] = {
        name: Stored(base.weights, name)
        for name in base.weights.tensors
        if name != base.head and name.partition(".")[0] not in (*_HEADS, "lm_head")
    }
    config = {key: value for key, value in base.config.items() if key not in _LABEL_KEYS}
    config |= _labels(adapter, matrices[0].info.rows) | {"architectures": [architecture]}
    weights = Overlay(terms | head)
    return replace(base, config=config, weights=weights, head=None, head_is_embedding=False)


def _architecture(base: Model, adapter: Adapter, ending: str) -> str:
    if base.architecture.endswith(ending):
        return base.architecture
    match = _LANGUAGE_MODEL.fullmatch(base.family.architecture or base.architecture)
    is_native = own_class(base.config) is None
    # Other classes differ in more than the head: they add a pooler, or use another prefix.
    if match and ending != _CLASS_ENDINGS["QUESTION_ANS"] and is_native:
        return ("Gemma3Text" if base.model_type == "gemma3_text" else match[1]) + ending
    raise InputError(
        f"{adapter.folder.label} is a classifier's adapter, but {base.folder.label} is not a "
        "classifier",
        found=f"the adapter was trained in a class that ends in {ending}; the base's class is "
        f"{base.architecture or 'not stated'}",
        fix=f"load the base with AutoModel{ending}, save it, and pass that as --model-dir",
    )


def _labels(adapter: Adapter, count: int) -> Json:
    """Return the label settings from a config.json beside the adapter, or else default ones."""
    trained = adapter.folder.optional_json("config.json")
    if isinstance(names := trained.get("id2label"), dict) and len(names) == count:
        return {key: trained[key] for key in _LABEL_KEYS if key in trained}
    if count > 1:
        warn(f"{adapter.folder.label} does not record its labels' names, so they are numbered")
    names = {str(index): f"LABEL_{index}" for index in range(count)}
    return {"id2label": names, "label2id": {name: int(index) for index, name in names.items()}}
