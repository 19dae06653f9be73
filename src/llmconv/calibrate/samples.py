"""The token ids to calibrate on: the user's samples, or a built-in text."""

import hashlib
import json
import math
import random
from dataclasses import dataclass
from typing import Any

from llmconv.calibrate.text import CHATS, DOCUMENTS
from llmconv.data.rows import Sample
from llmconv.data.samples import DataSet, SampleTokens
from llmconv.errors import InputError
from llmconv.events import note, warn
from llmconv.files.documents import Json
from llmconv.text import counted

_LONGEST = 512
_FEWEST_TOKENS = 256
_MOST_TOKENS = 1 << 16  # their hidden states stay in memory, and more would change little
# In characters. A data set beyond the first size is tokenized in parts of the second.
_TOKENIZED_WHOLE, _PART_CHARACTERS = 6 * _MOST_TOKENS, 2000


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


def users_samples(data: DataSet, tokenizer: Any, vocab_size: int, positions: int) -> Samples:
    """Return all the tokens of a small data set, or a seeded random choice of a larger one's.

    Each part of each row is as likely to be chosen as any other.
    """
    rows = [SampleTokens(sample, tokenizer, vocab_size) for sample in data.samples]
    sizes = [sample.characters for sample in data.samples]
    width = _PART_CHARACTERS if sum(sizes) > _TOKENIZED_WHOLE else _TOKENIZED_WHOLE
    counts = [math.ceil(size / width) for size in sizes]
    parts = [(row, index) for row, count in enumerate(counts) for index in range(count)]
    chance = random.Random(0)
    chance.shuffle(parts)
    pieces: dict[tuple[int, int, int], list[int]] = {}
    tokens = 0
    for row, index in parts:
        ids = rows[row].part(index, counts[row])
        pieces |= {(row, index, n): piece for n, piece in enumerate(_in_pieces([ids], positions))}
        tokens += len(ids)
        if tokens >= _MOST_TOKENS and width == _PART_CHARACTERS:
            break
    for place in chance.sample(sorted(pieces), len(pieces)):
        if tokens > _MOST_TOKENS:
            tokens -= len(pieces.pop(place))
    used = Samples(data.label, [pieces[place] for place in sorted(pieces)])
    if not used.ids:
        raise InputError(f"{data} gives no tokens", fix="check that it is the file you meant")
    used_rows = len({row for row, _, _ in pieces})
    share = f"{used_rows:,} of {counted(data.rows, 'row')}"
    note(f"calibrating on {counted(tokens, 'token')} from {share} of {data}")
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
        return SampleTokens(Sample("", messages=messages), tokenizer, len(tokenizer)).part()
    except InputError:  # it has no chat template
        return list(tokenizer.encode(f"{question}\n\n{answer}"))


def _in_pieces(samples: list[list[int]], positions: int) -> list[list[int]]:
    length = min(positions, _LONGEST)
    return [ids[start : start + length] for ids in samples for start in range(0, len(ids), length)]
