"""Reads the samples of a data file, and tokenizes parts of them as training did."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llmconv.data.files import draw_rows
from llmconv.data.rows import Sample, sample_of
from llmconv.errors import InputError
from llmconv.files.documents import Json
from llmconv.store.fingerprints import hashed
from llmconv.text import in_words

# A template may leave out such a message on purpose, as when it has only tool calls.
_OPTIONAL_ROLES = ("system", "developer", "assistant", "tool")


@dataclass(frozen=True)
class DataSet:
    label: str
    samples: list[Sample]  # of a large file, a seeded random choice
    rows: int  # in the whole file

    @cached_property
    def digest(self) -> str:
        """Covers the samples as they were read. Their file may be a pipe, or may change later."""
        # repr() keeps the order of a message's keys, which a chat template may print.
        return hashed([repr((s.text, s.messages, s.tools, s.ids)) for s in self.samples])

    @property
    def needs_tokenizer(self) -> bool:
        return not all(sample.ids for sample in self.samples)

    def __str__(self) -> str:
        """The file, and the columns that were used."""
        columns = dict.fromkeys(name for sample in self.samples for name in sample.columns)
        return f"{self.label} (column{'s' * (len(columns) > 1)} {in_words(columns)})"


def read_data(path: Path, columns: Sequence[str] = (), flag: str = "--prompts") -> DataSet:
    """Return the samples in a data file. `flag` is the option that named it."""
    drawn = draw_rows(path)
    samples = [sample_of(row, columns, f"{flag}-columns") for row in drawn.rows]
    if not any(samples):
        raise InputError(f"{path} holds no prompts", fix="put one prompt on each line")
    return DataSet(str(path), list(filter(None, samples)), drawn.total)


class SampleTokens:
    """One sample, of which only the parts that are asked for are tokenized."""

    def __init__(self, sample: Sample, tokenizer: Any, vocab_size: int) -> None:
        self._sample, self._tokenizer, self._vocab_size = sample, tokenizer, vocab_size

    def part(self, index: int = 0, count: int = 1) -> list[int]:
        """Return the token ids of one of `count` about equal parts. Only the first has a BOS."""
        sample = self._sample
        if ids := sample.ids:
            ids = ids[len(ids) * index // count : len(ids) * (index + 1) // count]
        else:
            text = self._text[self._cut(index, count) : self._cut(index + 1, count)]
            # A text that has been through a chat template starts with the BOS already.
            bos = self._tokenizer.decode(self._tokenizer.encode("")[:1])
            is_bare = sample.messages is None and not (bos and text.lstrip().startswith(bos))
            ids = list(self._tokenizer.encode(text, add_special_tokens=index == 0 and is_bare))
        if not all(0 <= token < self._vocab_size for token in ids):
            raise InputError(
                f"{sample.where} has token ids outside the vocabulary of {self._vocab_size}",
                fix="tokenize it with this model's tokenizer",
            )
        return ids

    def _cut(self, index: int, count: int) -> int:
        """Return where a part begins: at a space if one is near, so that no word is split."""
        place = len(self._text) * index // count
        space = self._text.find(" ", place, place + 64)
        return space if index and space >= 0 else place

    @cached_property
    def _text(self) -> str:
        sample = self._sample
        if self._tokenizer is None:
            raise InputError(
                f"{sample.where} is text, but the model has no tokenizer that loads",
                fix='add tokenizer files to the model, or write {"input_ids": [...]} on each line',
            )
        if sample.messages is None:
            return sample.text or ""
        try:
            return self._chat_text(sample.messages)
        except Exception as error:  # a chat template can raise anything
            raise InputError(
                f"{sample.where} cannot be tokenized with the model's chat template",
                found=str(error)[:200],
                fix="put the chat template of training beside the adapter, use the roles that it "
                "knows, or give plain text",
            ) from error

    def _chat_text(self, messages: list[Json]) -> str:
        """Render a chat, after a trial with markers in place of its texts.

        Templates skip in silence what they do not expect. That may be a role or, as in LLaVA's,
        any content that is not a list of parts.
        """
        # An empty text stays so, since some templates allow none beside a tool call.
        markers = [m | {"content": m["content"] and f"Said by {m['role']}."} for m in messages]
        shown = self._rendered(markers, in_parts=False)
        if in_parts := "Said by" not in shown and any(m["content"] for m in messages):
            shown = self._rendered(markers, in_parts)
        for marker in markers:
            if marker["role"] not in _OPTIONAL_ROLES and marker["content"] not in shown:
                raise ValueError(f"it leaves out the messages with the role {marker['role']}")
        return self._rendered(messages, in_parts)

    def _rendered(self, messages: list[Json], in_parts: bool) -> str:
        if in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=self._sample.tools,
            tokenize=False,
            add_generation_prompt=messages[-1]["role"] != "assistant",
        )
        return text
