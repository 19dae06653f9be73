"""The token ids to calibrate on: the user's samples, or a built-in text."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llmconv.calibrate.text import CHATS, DOCUMENTS
from llmconv.errors import InputError
from llmconv.events import note, warn
from llmconv.files.documents import Json
from llmconv.hf.prompt_file import PromptEntry, token_ids
from llmconv.text import counted

_LONGEST = 512
_FEWEST_TOKENS = 256
_MOST_TOKENS = 1 << 16  # their hidden states stay in memory, and more would change little


@dataclass(frozen=True)
class Samples:
    source: str
    ids: list[list[int]]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))

    def record(self) -> Json:
        """What the manifest says of them."""
        digest = hashlib.sha256(json.dumps(self.ids).encode()).hexdigest()[:32]
        sizes = {"samples": len(self.ids), "tokens": self.tokens}
        return {"source": self.source, **sizes, "digest": digest}


def users_samples(
    source: str, entries: Sequence[PromptEntry], tokenizer: Any, vocab_size: int, positions: int
) -> Samples:
    every = []
    for entry in entries:
        every.append(ids := token_ids(entry, tokenizer))
        if not ids or not all(0 <= token < vocab_size for token in ids):
            raise InputError(
                f"{entry.where} has no tokens, or ids outside the vocabulary of {vocab_size}",
                fix="tokenize it with this model's tokenizer",
            )
    whole = Samples(source, _in_pieces(every, positions))
    used = Samples(source, whole.ids[:: math.ceil(whole.tokens / _MOST_TOKENS)])
    share = f", spread evenly over its {whole.tokens:,}" if used.tokens < whole.tokens else ""
    note(f"calibrating on {counted(used.tokens, 'token')} of {source}{share}")
    if used.tokens < _FEWEST_TOKENS:  # they may still do; `validate` finds scales that overrun
        warn("so few tokens give scales that other text will overrun; use a few thousand")
    return used


def built_in_samples(tokenizer: Any, vocab_size: int, positions: int) -> Samples:
    if tokenizer is None:
        raise InputError(
            "the model has no tokenizer that loads, so there is nothing to calibrate on",
            cause="the scales are measured on text, and made-up token ids would give wrong ones",
            fix="put its tokenizer files beside it, "
            'or pass --calibration a file with {"input_ids": [...]} on each line',
        )
    texts = [tokenizer.encode(text) for text in DOCUMENTS]
    texts += [_chat(question, answer, tokenizer) for question, answer in CHATS]
    ids = [[token for token in text if token < vocab_size] for text in texts]
    samples = Samples("built-in text", _in_pieces(ids, positions))
    advice = "samples of your own data, passed with --calibration, are better"
    note(f"calibrating on {counted(samples.tokens, 'token')} of a built-in text; {advice}")
    return samples


def _chat(question: str, answer: str, tokenizer: Any) -> list[int]:
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    try:
        return token_ids(PromptEntry("", messages=messages), tokenizer)
    except InputError:  # it has no chat template
        return list(tokenizer.encode(f"{question}\n\n{answer}"))


def _in_pieces(samples: list[list[int]], positions: int) -> list[list[int]]:
    length = min(positions, _LONGEST)
    return [ids[start : start + length] for ids in samples for start in range(0, len(ids), length)]
