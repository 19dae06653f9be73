"""The golden file: all that a comparison needs of the reference, as one safetensors file."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import Field, PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from llmconv.errors import InputError
from llmconv.files.documents import Document, Json, parse_as, parse_json
from llmconv.options import DTYPES
from llmconv.store.manifest import InputRecord
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.measures import distance
from llmconv.validate.golden.tokenizer import ServingSamples, StopIds, TokenizerRecord
from llmconv.validate.golden.trace import (
    SKETCH_WIDTH,
    Prompt,
    ScoredPositions,
    Trace,
    site_count,
    with_swept_columns,
)
from llmconv.validate.golden.weights import ReferenceTensor, WeightEntry, pack, unpack
from llmconv.weights.dtypes import Array
from llmconv.weights.safetensors_file import SafetensorsFile

FORMAT = 2
RECORD_AGAIN = "record it again with `llmconv golden`"
_KEY = "llmconv_golden"

# The runs of the reference. All but the 16-bit ones take on its known differences.
EXACT = "exact"  # float32, with the adapter unmerged
BASE = "base"  # the same without the adapter
PERTURBED = "run_float32"  # a second float32 run, which rounds differently
EXACT_GELU = "exact_gelu"  # like EXACT, but with the model's own GELU in place of the tanh form

_KNOWN_TO_FORMAT_1 = (
    "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "llama", "mistral", "opt",
    "phi3", "qwen2", "qwen3",
)  # fmt: skip
HALF_DTYPES = ("bfloat16", "float16")
PROBE_ROWS, PROBE_COLUMNS = 4, 128


def rounded(dtype: str, of: str = "weights") -> str:
    """The trace in float32 arithmetic, with the merged weights or BASE's rounded to this dtype."""
    return f"{of}_{dtype}"


def computed_in(dtype: str) -> str:
    """The trace of unaltered transformers, with weights and arithmetic in this dtype."""
    return f"run_{dtype}"


def tipped(dtype: str) -> str:
    """For experts: EXACT, with every near tie in this dtype going the other way."""
    return f"tipped_{dtype}"


class Probe(Document):
    """Format 1 kept only this of the weights: a few rows of each matrix that an adapter changes."""

    tensor: str
    rows: list[int]
    width: int


class Coverage(Document):
    """What a recording holds. A golden file holds all; one in the cache, what its subject took."""

    sketch_dtypes: tuple[str, ...] = HALF_DTYPES
    weight_dtypes: tuple[str, ...] = HALF_DTYPES
    run_dtypes: tuple[str, ...] = HALF_DTYPES
    brief: bool = False  # fewer tokens, and no run of the bare base
    serving: bool = True  # the samples that show a server's tokenizer, chat template and stop ids

    def includes(self, other: "Coverage") -> bool:
        kinds = ("sketch_dtypes", "weight_dtypes", "run_dtypes")
        has_dtypes = all(set(getattr(other, k)) <= set(getattr(self, k)) for k in kinds)
        has_tokens = other.brief or not self.brief
        has_samples = self.serving or not other.serving
        return has_dtypes and has_tokens and has_samples


class Description(Document):
    """The JSON part of the file. The defaults are what a file of format 1 means."""

    format: int
    created: str
    versions: dict[str, str]
    inputs: list[InputRecord]
    device: str
    facts: ModelFacts
    prompts: list[list[int]]
    continuations: list[list[int]]
    token_texts: dict[int, str]
    notes: list[str]
    top_tokens: PositiveInt = 128
    coverage: Coverage = Field(default_factory=Coverage)
    probes: list[Probe] = Field(default_factory=list)
    weights: list[WeightEntry] = Field(default_factory=list)
    tokenizer_files: str | None = None
    tokenizer: TokenizerRecord | None = None
    stop_ids: StopIds | None = None
    trained_on: str | None = None
    serving: ServingSamples | None = None
    # The dtypes in which rounding to the nearest would lose some of a fine-tune's change. Their
    # runs have weights that are rounded stochastically, as a right subject's must be.
    stochastic_in: tuple[str, ...] = ()


@dataclass(frozen=True)
class Golden:
    description: Description
    columns: Array  # [rows, columns]: the token ids whose logits every trace keeps
    traces: dict[str, Trace]
    weights: list[ReferenceTensor]  # empty in format 1
    # Format 1: [probes, before and after the adapter, PROBE_ROWS, PROBE_COLUMNS].
    probe_values: Array = field(default_factory=lambda: np.zeros(0))
    # For experts, by prompt: [layers, fed tokens, experts per token], as EXACT chose them.
    routing: dict[int, Array] = field(default_factory=dict)

    @property
    def facts(self) -> ModelFacts:
        return self.description.facts

    @property
    def is_format_1(self) -> bool:
        return self.description.format == 1

    @property
    def predates_qk_folding(self) -> bool:
        """Format 1 gave Qwen3's QK norm TensorRT-LLM's epsilon, and so is not quite the model."""
        is_qwen3 = self.facts.model_type == "qwen3"
        return self.is_format_1 and is_qwen3 and self.facts.norm_epsilon != 1e-5

    @property
    def predates_its_family(self) -> bool:
        """Of other families, format 1 guessed the windows and took on no known difference."""
        return self.is_format_1 and self.facts.model_type not in _KNOWN_TO_FORMAT_1

    @property
    def top(self) -> int:
        return min(self.description.top_tokens, self.facts.vocab_size - 1)

    @property
    def has_adapter(self) -> bool:
        return any(record.role == "adapter" for record in self.description.inputs)

    @cached_property
    def rows(self) -> ScoredPositions:
        pairs = zip(self.description.prompts, self.description.continuations, strict=True)
        return ScoredPositions([Prompt(tuple(ids), tuple(answer)) for ids, answer in pairs])

    def unfolded_weights(self) -> dict[str, ReferenceTensor]:
        """By name, each tensor as transformers has it, without a checkpoint's folds."""
        return {t.entry.name: t for t in self.weights if t.entry.origin != "folded"}

    def runs_in(self, dtype: str) -> list[Trace]:
        """The recorded runs that show the noise of computing in this dtype."""
        names = (computed_in(dtype), tipped(dtype))
        return [self.traces[name] for name in names if name in self.traces]

    def with_weights(self, dtype: str) -> Trace:
        """Where rounding to the dtype changes no weight, no separate trace is kept."""
        return self.traces.get(rounded(dtype), self.traces[EXACT])

    def bare(self, dtype: str) -> Trace:
        return self.traces.get(rounded(dtype, BASE), self.traces[BASE])

    def kl_from_exact(self, trace: Trace) -> float:
        return float(distance(self.traces[EXACT], trace, self.top).kl.mean())

    def noise(self) -> dict[str, Json]:
        return {
            dtype: distance(self.traces[EXACT], self.traces[computed_in(dtype)], self.top).summary()
            for dtype in DTYPES
            if computed_in(dtype) in self.traces
        }

    def text(self, *tokens: int) -> str:
        return "".join(self.description.token_texts.get(token, f"<{token}>") for token in tokens)

    def to_bytes(self) -> bytes:
        tensors = {"top_columns": self.columns[:, : self.top], **pack(self.weights)}
        tensors |= {f"routing.{index}": chosen for index, chosen in self.routing.items()}
        for name, trace in self.traces.items():
            parts = {part: values for part, values in vars(trace).items() if values is not None}
            if not name.startswith((EXACT, rounded(""))):  # it only measures noise or an effect
                with np.errstate(over="ignore", invalid="ignore"):
                    difference = parts.pop("logits") - self.traces[EXACT].logits
                    parts["differences"] = difference.astype(np.float16)
                parts.pop("following", None)
            tensors |= {f"{name}.{part}": values for part, values in parts.items()}
        described = self.description.model_dump(exclude_defaults=True) | {"noise": self.noise()}
        contiguous = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
        return save(contiguous, metadata={_KEY: json.dumps(described)})

    def as_stored(self) -> "Golden":
        """What loading its file would give, so that a reused recording judges exactly alike."""
        return _assemble(self.description, load(self.to_bytes()))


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
    if isinstance(described, dict) and described.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has golden format {described.get('format')}, "
            f"and this llmconv reads up to {FORMAT}",
            fix="upgrade llmconv",
        )
    description = parse_as(Description, described, path)
    if description.tokenizer and description.serving is None:  # it may predate that default
        coverage = description.coverage.model_copy(update={"serving": False})
        description = description.model_copy(update={"coverage": coverage})
    if (stops := description.stop_ids) and not stops.covers_template and description.serving:
        # The token that ends a turn was not recorded, but it is among the sample chats' markers.
        in_chats = {token for chat in description.serving.chats for token in chat.ids}
        allowed = {*stops.allowed, *in_chats.intersection(description.serving.special_ids)}
        stops = stops.model_copy(update={"allowed": sorted(allowed)})
        description = description.model_copy(update={"stop_ids": stops})
    with suppress(KeyError, ValueError, ZeroDivisionError):
        if _is_whole(golden := _assemble(description, tensors)):
            return golden
    raise InputError(f"{path} is damaged: its parts do not fit together", fix=record)


def _assemble(description: Description, tensors: dict[str, Array]) -> Golden:
    traces, facts = {}, description.facts
    for name in (key.removesuffix(".best") for key in tensors if key.endswith(".best")):
        logits = tensors.get(f"{name}.logits")
        if logits is None:
            logits = tensors[f"{EXACT}.logits"] + tensors[f"{name}.differences"]
        rest, best = tensors[f"{name}.rest"], tensors[f"{name}.best"]
        traces[name] = Trace(
            logits, rest, best, tensors.get(f"{name}.hidden"), tensors.get(f"{name}.following")
        )
    if description.format == 1:
        return Golden(description, tensors["columns"], traces, [], tensors["probes"])
    columns = with_swept_columns(tensors["top_columns"], facts.vocab_size)
    weights = list(unpack(description.weights, facts.heads, tensors))
    routed = range(len(description.prompts) if facts.experts_per_token else 0)
    routing = {index: tensors[f"routing.{index}"] for index in routed}
    return Golden(description, columns, traces, weights, routing=routing)


def _is_whole(golden: Golden) -> bool:
    rows, facts, described = golden.rows, golden.facts, golden.description
    needed = {EXACT, PERTURBED, *map(computed_in, described.coverage.run_dtypes)}
    needed |= {BASE} if golden.has_adapter and not described.coverage.brief else set()
    needed |= {EXACT_GELU} if facts.adopts_tanh_gelu else set()
    hidden = (site_count(facts.layers), len(rows.sketched), SKETCH_WIDTH)
    tokens = np.concatenate(
        [golden.columns.ravel(), *(p.ids + p.continuation for p in rows.prompts)]
    )
    probes = (len(described.probes), 2, PROBE_ROWS, PROBE_COLUMNS)
    return (
        needed <= golden.traces.keys()
        and all(prompt.ids and prompt.continuation for prompt in rows.prompts)
        and all(
            chosen.shape == (facts.layers, len(rows.prompts[index].fed), facts.experts_per_token)
            and chosen.min() >= 0
            for index, chosen in golden.routing.items()
        )
        and 0 <= tokens.min() <= tokens.max() < facts.vocab_size
        and (golden.probe_values.shape == probes if golden.is_format_1 else bool(golden.weights))
        and all(
            trace.logits.shape == golden.columns.shape
            and trace.rest.shape == trace.best.shape == golden.columns.shape[:1] == (len(rows),)
            and (trace.hidden is None or trace.hidden.shape == hidden)
            and (trace.following is None or trace.following.shape == trace.rest.shape)
            for trace in golden.traces.values()
        )
    )
