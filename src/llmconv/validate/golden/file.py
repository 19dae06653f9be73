"""The golden file: all that a comparison needs of the reference, as one safetensors file."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from llmconv.errors import InputError
from llmconv.files.documents import Document, Json, parse_as, parse_json
from llmconv.options import DTYPES
from llmconv.store.manifest import InputRecord
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.measures import distance
from llmconv.validate.golden.trace import SKETCH_WIDTH, Prompt, ScoredPositions, Trace, top_count
from llmconv.weights.safetensors_file import SafetensorsFile
from llmconv.weights.source import Array

FORMAT = 1
_KEY = "llmconv_golden"

EXACT = "exact"  # float32, with the adapter unmerged
BASE = "base"  # the same without the adapter
PERTURBED = "run_float32"  # a second float32 run that rounds differently
PROBE_ROWS, PROBE_COLUMNS = 4, 128


def rounded(dtype: str, of: str = "weights") -> str:
    """The trace in float32 arithmetic, with the merged weights or BASE's rounded to this dtype."""
    return f"{of}_{dtype}"


def computed_in(dtype: str) -> str:
    """The trace of unaltered transformers, with weights and arithmetic in this dtype."""
    return f"run_{dtype}"


class Probe(Document):
    """A few rows of a matrix that an adapter changes, seen as [out, in]."""

    tensor: str
    rows: list[int]
    width: int


class Description(Document):
    format: int = FORMAT
    created: str
    versions: dict[str, str]
    inputs: list[InputRecord]
    device: str
    facts: ModelFacts
    prompts: list[list[int]]
    continuations: list[list[int]]
    token_texts: dict[int, str]
    probes: list[Probe]
    notes: list[str]


@dataclass(frozen=True)
class Golden:
    description: Description
    columns: Array  # [rows, columns]: the token ids whose logits every trace keeps
    traces: dict[str, Trace]
    probe_values: Array  # [probes, before and after, PROBE_ROWS, PROBE_COLUMNS]

    @property
    def facts(self) -> ModelFacts:
        return self.description.facts

    @property
    def top(self) -> int:
        return top_count(self.facts.vocab_size)

    @property
    def has_adapter(self) -> bool:
        return any(origin.role == "adapter" for origin in self.description.inputs)

    @cached_property
    def rows(self) -> ScoredPositions:
        pairs = zip(self.description.prompts, self.description.continuations, strict=True)
        return ScoredPositions(
            [Prompt(tuple(ids), tuple(continuation)) for ids, continuation in pairs]
        )

    def with_weights(self, dtype: str) -> Trace:
        """Where rounding to the dtype changes no weight, no separate trace is kept."""
        return self.traces.get(rounded(dtype), self.traces[EXACT])

    def bare(self, dtype: str) -> Trace:
        return self.traces.get(rounded(dtype, BASE), self.traces[BASE])

    def noise(self) -> dict[str, Json]:
        return {
            dtype: distance(self.traces[EXACT], self.traces[computed_in(dtype)], self.top).summary()
            for dtype in DTYPES
            if computed_in(dtype) in self.traces
        }

    def text(self, *tokens: int) -> str:
        return "".join(self.description.token_texts.get(token, f"<{token}>") for token in tokens)

    def to_bytes(self) -> bytes:
        tensors = {"columns": self.columns, "probes": self.probe_values}
        for name, trace in self.traces.items():
            parts = {f"{name}.{part}": values for part, values in vars(trace).items()}
            tensors |= {key: values for key, values in parts.items() if values is not None}
        described = self.description.model_dump() | {"noise": self.noise()}
        return save(tensors, metadata={_KEY: json.dumps(described)})


def is_golden(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return _KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def load_golden(path: Path) -> Golden:
    record = "record one with `llmconv golden`"
    SafetensorsFile(path)  # for its clearer messages about pointers and truncation
    try:
        with safe_open(path, "numpy") as file:
            stated = (file.metadata() or {}).get(_KEY)
            if stated is None:
                raise InputError(f"{path} is not a golden file", fix=record)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise InputError(f"{path} is damaged", found=str(error), fix=record) from error
    described = parse_json(stated, path)
    if isinstance(described, dict) and described.get("format") != FORMAT:
        raise InputError(
            f"{path} has golden format {described.get('format')}, and this llmconv reads {FORMAT}",
            fix="upgrade llmconv",
        )
    description = parse_as(Description, described, path)
    try:
        traces = {
            name: Trace(
                tensors[f"{name}.logits"],
                tensors[f"{name}.rest"],
                tensors[f"{name}.best"],
                tensors.get(f"{name}.hidden"),
            )
            for name in (key.removesuffix(".logits") for key in tensors if key.endswith(".logits"))
        }
        golden = Golden(description, tensors["columns"], traces, tensors["probes"])
        whole = _is_whole(golden)
    except (KeyError, ValueError):
        whole = False
    if not whole:
        raise InputError(f"{path} is damaged: its parts do not fit together", fix=record)
    return golden


def _is_whole(golden: Golden) -> bool:
    rows, facts = golden.rows, golden.facts
    needed = {EXACT, *map(computed_in, DTYPES)}
    sketch = (1 + 2 * facts.layers, len(rows.sketched), SKETCH_WIDTH)
    tokens = np.concatenate(
        [golden.columns.ravel(), *(p.ids + p.continuation for p in rows.prompts)]
    )
    return (
        (needed | {BASE} if golden.has_adapter else needed) <= golden.traces.keys()
        and all(prompt.ids and prompt.continuation for prompt in rows.prompts)
        and 0 <= tokens.min() <= tokens.max() < facts.vocab_size
        and golden.probe_values.shape
        == (len(golden.description.probes), 2, PROBE_ROWS, PROBE_COLUMNS)
        and all(
            trace.logits.shape == golden.columns.shape
            and trace.rest.shape == trace.best.shape == golden.columns.shape[:1] == (len(rows),)
            and (trace.hidden is None or trace.hidden.shape == sketch)
            for trace in golden.traces.values()
        )
    )
