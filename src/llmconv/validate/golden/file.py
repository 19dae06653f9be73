"""The golden file: all that a comparison needs of the reference, as one safetensors file."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from pydantic import Field, PositiveInt
from safetensors.numpy import load, save

from llmconv.files.documents import Document, Json
from llmconv.options import DTYPES
from llmconv.store.manifest import InputRecord
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.measures import distance
from llmconv.validate.golden.served_files import ReferenceFiles
from llmconv.validate.golden.tokenizer import ServingSamples, StopIds, TokenizerRecord
from llmconv.validate.golden.trace import (
    Prompt,
    Recorder,
    ScoredPositions,
    Trace,
    with_swept_columns,
)
from llmconv.validate.golden.weights import Probe, ReferenceTensor, WeightEntry, pack, unpack
from llmconv.weights.dtypes import Array

FORMAT = 2
OLDER_GOLDEN = "this golden file was recorded by an earlier llmconv"
RECORD_AGAIN = "record it again with `llmconv golden`"
METADATA_KEY = "llmconv_golden"

# The names of the reference's runs. All but the 16-bit ones adopt TensorRT-LLM's known differences.
EXACT = "exact"  # float32, with the adapter unmerged
BASE = "base"  # the same without the adapter
PERTURBED = "run_float32"  # a second float32 run, which rounds differently
EXACT_GELU = "exact_gelu"  # like EXACT, but with the model's own GELU in place of the tanh form

HALF_DTYPES = ("bfloat16", "float16")


def rounded(dtype: str, of: str = "weights") -> str:
    """Name the float32 run whose weights (merged, or BASE's) are rounded to this dtype."""
    return f"{of}_{dtype}"


def computed_in(dtype: str) -> str:
    """Name the run of unaltered transformers, with weights and arithmetic in this dtype."""
    return f"run_{dtype}"


def tipped(dtype: str) -> str:
    """Name the run like EXACT in which each router near-tie in this dtype goes the other way."""
    return f"tipped_{dtype}"


@dataclass(frozen=True)
class Gaps:
    """What a recording in an earlier format cannot support. A current one has no gaps."""

    checks: Mapping[str, str] = field(default_factory=dict)  # why each of these cannot run
    facts: Collection[str] = ()  # the fields of ModelFacts that were not recorded
    doubts: Sequence[tuple[str, str]] = ()  # why a folder is at best inconclusive, and the fix
    has_known_differences: bool = True  # its runs adopted TensorRT-LLM's GELU and folds
    is_approximate: bool = False  # its runs differ from the model by about 16-bit noise
    checkpoint_refusal: str | None = None  # why it cannot judge a checkpoint at all


class Coverage(Document):
    """What a recording holds: everything in a golden file, and only what was needed if cached."""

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
    """The JSON part of the file. A field that has its default value is not written."""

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
    prompts_cut_to: int | None = None  # set if a user's prompt was too long for the subject
    top_tokens: PositiveInt = 128
    coverage: Coverage = Field(default_factory=Coverage)
    weights: list[WeightEntry] = Field(default_factory=list)
    tokenizer_files: str | None = None
    tokenizer: TokenizerRecord | None = None
    stop_ids: StopIds | None = None
    trained_on: str | None = None
    serving: ServingSamples | None = None
    # The dtypes in which rounding to the nearest would lose some of a fine-tune's change. The runs
    # for these use stochastic rounding, as a correct subject must.
    stochastic_in: tuple[str, ...] = ()
    # If there are several adapters: for each, the tensors that it changes.
    adapter_weights: list[list[WeightEntry]] = Field(default_factory=list)
    files: ReferenceFiles | None = None  # the first files of format 2 lack this
    # Whether transformers itself computes other logits through this model's cache than without it.
    cache_drifts: bool = False


@dataclass(frozen=True)
class Golden:
    description: Description
    columns: Array  # [rows, columns]: the token ids whose logits every trace keeps
    traces: dict[str, Trace]
    weights: list[ReferenceTensor]
    # By prompt, the routers' choices in the run EXACT; see reference/routing.py.
    routing: dict[int, Array] = field(default_factory=dict)
    probes: Sequence[Probe] = ()  # the only evidence on weights, in a recording without `weights`
    gaps: Gaps = Gaps()
    # As in `weights`, but each list samples the change of one of several adapters.
    by_adapter: Sequence[Sequence[ReferenceTensor]] = ()

    @property
    def facts(self) -> ModelFacts:
        return self.description.facts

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
        """Return the tensors by name, as transformers has them: without a checkpoint's folds."""
        return {t.entry.name: t for t in self.weights if t.entry.origin != "folded"}

    def runs_in(self, dtype: str) -> list[Trace]:
        """Return the recorded runs that show the noise of computing in this dtype."""
        names = (computed_in(dtype), tipped(dtype))
        return [self.traces[name] for name in names if name in self.traces]

    def with_weights(self, dtype: str) -> Trace:
        """Return the run with weights rounded to this dtype, or EXACT if that changes none."""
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

    def first_prompt(self) -> "Golden":
        """Return a Golden with only the first prompt, to compare two new runs with each other."""
        described = self.description
        one = {"prompts": described.prompts[:1], "continuations": described.continuations[:1]}
        columns = self.columns[: len(self.rows.prompts[0].scored)]
        routing = {0: self.routing[0]} if self.routing else {}
        return Golden(described.model_copy(update=one), columns, {}, self.weights, routing)

    def recorder(self) -> Recorder:
        """Return a recorder for a subject's run of these prompts."""
        return Recorder(self.rows, self.facts.vocab_size, self.facts.layers, self.top, self.columns)

    def text(self, *tokens: int) -> str:
        return "".join(self.description.token_texts.get(token, f"<{token}>") for token in tokens)

    def to_bytes(self) -> bytes:
        tensors = {"top_columns": self.columns[:, : self.top], **pack(self.weights)}
        tensors |= {f"routing.{index}": chosen for index, chosen in self.routing.items()}
        for number, own in enumerate(self.by_adapter):
            packed = pack(own, only_samples=True).items()
            tensors |= {f"adapter{number}.{name}": values for name, values in packed}
        for name, trace in self.traces.items():
            parts = {part: values for part, values in vars(trace).items() if values is not None}
            # Runs that only measure noise or an effect are stored as float16 differences.
            if not name.startswith((EXACT, rounded(""))):
                with np.errstate(over="ignore", invalid="ignore"):
                    difference = parts.pop("logits") - self.traces[EXACT].logits
                    parts["differences"] = difference.astype(np.float16)
                parts.pop("following", None)
            tensors |= {f"{name}.{part}": values for part, values in parts.items()}
        described = self.description.model_dump(exclude_defaults=True) | {"noise": self.noise()}
        contiguous = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
        return save(contiguous, metadata={METADATA_KEY: json.dumps(described)})

    def as_stored(self) -> "Golden":
        """Return this recording as if saved and loaded, so that a cached one judges the same."""
        return assemble(self.description, load(self.to_bytes()))


def assemble(description: Description, tensors: dict[str, Array]) -> Golden:
    """Return the Golden that a file's description and tensors hold."""
    facts = description.facts
    columns = with_swept_columns(tensors["top_columns"], facts.vocab_size)
    weights = list(unpack(description.weights, facts.heads, tensors))
    is_routed = facts.experts_per_token or "routing.0" in tensors
    routed = range(len(description.prompts) if is_routed else 0)
    routing = {index: tensors[f"routing.{index}"] for index in routed}
    golden = Golden(description, columns, traces_in(tensors), weights, routing)
    by_adapter = []
    for number, entries in enumerate(description.adapter_weights):
        prefix = f"adapter{number}."
        own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        by_adapter.append(list(unpack(entries, facts.heads, own, golden.unfolded_weights())))
    return replace(golden, by_adapter=by_adapter)


def traces_in(tensors: dict[str, Array]) -> dict[str, Trace]:
    traces = {}
    for name in (key.removesuffix(".best") for key in tensors if key.endswith(".best")):
        logits = tensors.get(f"{name}.logits")
        if logits is None:
            logits = tensors[f"{EXACT}.logits"] + tensors[f"{name}.differences"]
        rest, best = tensors[f"{name}.rest"], tensors[f"{name}.best"]
        traces[name] = Trace(
            logits, rest, best, tensors.get(f"{name}.hidden"), tensors.get(f"{name}.following")
        )
    return traces
