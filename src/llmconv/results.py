"""What the commands return. `--json` prints the same fields."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from llmconv.errors import LlmconvError
from llmconv.text import figure, listing


def as_json(result: Any) -> dict[str, Any]:
    """Return a result's fields as a dict, with paths as text."""

    def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: str(value) if isinstance(value, Path) else value for name, value in fields}

    return asdict(result, dict_factory=plain)


def error_as_json(error: LlmconvError) -> dict[str, Any]:
    details = {name: getattr(error, name) for name in ("message", "found", "cause", "fix")}
    return {"error": details, "exit_code": error.exit_code}


@dataclass(frozen=True, kw_only=True)
class MergeResult:
    output_dir: Path
    dry_run: bool = False
    dtype: str
    tensors: int
    tensors_changed: int  # in a dry run, the number of tensors that the adapters target
    # The share of the adapters' change that survives rounding, and the change's relative error.
    change_kept: float | None  # 1.0 is all of it; None if the adapters change nothing
    change_error: float | None
    vocab_size: int | None
    tied_embeddings: bool
    total_bytes: int
    next_command: str
    quantize: str | None = None
    group_size: int | None = None
    kv_cache_dtype: str | None = None
    # For a quantized folder: the runtimes that serve it, each with the GPUs that it needs.
    runtimes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RankSummary:
    rank: int
    tp_rank: int
    pp_rank: int
    first_layer: int
    last_layer: int
    query_heads: int
    kv_heads: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class ConvertResult:
    output_dir: Path
    dry_run: bool
    family: str
    architecture: str
    dtype: str
    attention: str  # MHA, GQA or MQA
    query_heads: int
    kv_heads: int
    head_size: int
    tp_size: int
    pp_size: int
    ranks: tuple[RankSummary, ...]
    attention_windows: tuple[int, ...] | None
    total_bytes: int
    next_command: str
    quantize: str | None = None
    group_size: int | None = None
    kv_cache_dtype: str | None = None
    # As in MergeResult. Where weights are stored quantized, these measure the quantized weights.
    change_kept: float | None = None
    change_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class ExportedAdapter:
    name: str
    adapter: str  # the PEFT adapter that was exported
    output_dir: Path
    rank: int
    total_bytes: int
    # What a request to trtllm-serve must include to select the adapter.
    lora_request: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ExportLoraResult:
    output_dir: Path
    adapters: tuple[ExportedAdapter, ...]
    next_command: str


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    output_dir: Path
    dry_run: bool
    command: tuple[str, ...]
    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int
    gpu_bytes_per_rank: int  # an estimate, without TensorRT's activations
    attention_windows: tuple[int, ...] | None
    log: Path | None = None
    serve_command: str | None = None
    max_lora_rank: int | None = None
    lora_requests: tuple[dict[str, Any], ...] = ()  # as in ExportedAdapter
    next_command: str


@dataclass(frozen=True, kw_only=True)
class ExportTritonResult:
    output_dir: Path
    engine_path: str  # where Triton will look for the engine
    tensorrt_llm: str  # the version that Triton's backend must have
    text_model: str
    streaming_model: str
    has_chat_template: bool
    max_batch_size: int
    attention_windows: tuple[int, ...] | None
    block_reuse: bool
    lora_dtype: str | None  # the type in which a request sends an adapter; None if it cannot
    lora_cache_bytes: int | None  # on each GPU
    total_bytes: int
    next_command: str  # starts Triton, inside NVIDIA's container


@dataclass(frozen=True, kw_only=True)
class GoldenResult:
    output: Path
    prompts: int
    positions: int
    noise: dict[str, dict[str, float | None]]  # by dtype
    total_bytes: int
    next_command: str


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    value: float | None  # None where it is not finite
    comparison: str  # "<=" or ">="
    bound: float
    passed: bool
    would_pass: str | None = None  # after a near miss, the flag that would admit this value
    description: str = ""
    topic: str = ""  # weights, settings, outputs, adapter, tokenizer or quantization


@dataclass(frozen=True, kw_only=True)
class SkippedCheck:
    name: str
    reason: str
    topic: str = ""


@dataclass(frozen=True, kw_only=True)
class Topic:
    """The combined outcome of the checks on one topic, such as the weights."""

    name: str
    outcome: str  # pass, fail or not checked
    text: str  # what was found, or why nothing was checked; empty where a check failed


@dataclass(frozen=True, kw_only=True)
class WeightFault:
    tensor: str  # the subject's name for the tensor, or the reference's if the subject lacks it
    ranks: tuple[int, ...]  # empty for a merged folder
    rows: str  # such as "3, 7-9"; a linear layer's rows are its outputs
    count: int
    # differs, scaled, zero, not zero, not finite, missing, rounded or adapter term
    kind: str
    problem: str  # `kind`, as a phrase for messages
    reference: str | None  # the Hugging Face tensor that these rows come from
    layer: int | None
    part: str | None

    def __str__(self) -> str:
        ranks = f" on rank {listing(self.ranks)}" if self.ranks else ""
        return f"{self.tensor}{ranks} {self.problem} in row{'s' * (self.count > 1)} {self.rows}"


@dataclass(frozen=True, kw_only=True)
class Answer:
    prompt: int
    context: str  # the end of the prompt
    expected: str
    found: str


@dataclass(frozen=True, kw_only=True)
class LayerError:
    layer: int | None  # None for the embedding and the head
    part: str  # embedding, attention, mlp or head
    error: float | None
    bound: float


@dataclass(frozen=True, kw_only=True)
class PositionError:
    prompt: int
    position: int
    phase: str  # prompt or decode
    error: float | None


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    prompt: int
    position: int
    phase: str
    context: str
    expected: str
    found: str
    margin: float | None  # by how much the reference prefers its own token, in logits


@dataclass(frozen=True, kw_only=True)
class QuantizationCost:
    """The accuracy that a scheme loses against the float32 model. Unknown values are None."""

    scheme: str
    kl: float | None
    top1_agreement: float
    perplexity: float | None  # of the prompts
    reference_perplexity: float | None
    adapter_effect_left: float | None  # the share of the adapter's effect on the logits; 1.0 is all
    worst_layers: tuple[LayerError, ...]  # by their output's relative error

    def lines(self) -> list[tuple[str, str]]:
        cost = f"KL {figure(self.kl)}, top-1 agreement {self.top1_agreement:.1%}"
        if self.perplexity and (before := self.reference_perplexity):
            rise = self.perplexity / before - 1
            cost += f", perplexity {before:.4g} to {self.perplexity:.4g} ({rise:+.1%})"
        lines = [("Quantization", self.scheme), ("Cost", cost)]
        if worst := [f"{s.layer} {s.part} ({s.error or 0:.1%})" for s in self.worst_layers]:
            lines.append(("Layers that lose most", listing(worst)))
        if self.adapter_effect_left is not None:
            lines.append(("Adapter's effect left", f"{self.adapter_effect_left:.0%}"))
        return lines


@dataclass(frozen=True, kw_only=True)
class ValidationResult:
    verdict: str  # verified, mismatch or inconclusive; error in the report of a run that failed
    summary: str
    subject: str  # merged, checkpoint, engine or server
    subject_dir: Path  # for a server, "." and `url` is set
    ran_on: str
    reference: str
    precision: str
    prompt_positions: int
    decode_positions: int
    checks: tuple[Check, ...]
    first_divergence: LayerError | None
    causes: tuple[str, ...]
    notes: tuple[str, ...]
    prompts: tuple[str, ...]
    layers: tuple[LayerError, ...]
    positions: tuple[PositionError, ...]
    disagreements: tuple[Disagreement, ...]
    next_command: str | None = None
    fixes: tuple[str, ...] = ()
    not_run: tuple[SkippedCheck, ...] = ()
    overridden: tuple[str, ...] = ()  # the flags that overrode measured tolerances
    weight_faults: tuple[WeightFault, ...] = ()  # at most 50
    values_checked: int = 0  # the number of stored values that were compared with the reference
    answers: tuple[Answer, ...] = ()
    model: str = ""
    adapters: tuple[str, ...] = ()
    created: str = ""
    version: str = ""  # of llmconv
    warnings: tuple[str, ...] = ()
    url: str | None = None
    topics: tuple[Topic, ...] = ()
    limits: tuple[str, ...] = ()  # what a verdict of "verified" does not cover; also in the summary
    # These two are set for a quantized subject. `faithful` means that every check passed, except
    # perhaps those on the scheme's accuracy cost.
    faithful: bool | None = None
    quantization: QuantizationCost | None = None

    @property
    def verified(self) -> bool:
        return self.verdict == "verified"


@dataclass(frozen=True, kw_only=True)
class SchemeSummary:
    name: str
    flags: str  # that select this scheme
    commands: tuple[str, ...] = ()  # that can write it: convert, merge. `gpus` are for the first
    weight_bytes: int | None = None  # in GPU memory, on one GPU
    kv_cache_bytes_per_token: int | None = None
    gpus: tuple[str, ...] = ()
    cost: QuantizationCost | None = None
    refused: str | None = None  # why this model cannot use the scheme


@dataclass(frozen=True, kw_only=True)
class CompareResult:
    schemes: tuple[SchemeSummary, ...]
    reference: str
    positions: int  # the number of token positions on which the costs were measured
    next_command: str
    gpu: str | None = None  # as asked
    best_fit: str | None = None  # the most faithful scheme that fits on one such GPU


@dataclass(frozen=True, kw_only=True)
class InspectResult:
    path: str
    kind: str  # model, adapter, checkpoint, engine or golden
    facts: dict[str, Any]
    next_command: str | None


@dataclass(frozen=True, kw_only=True)
class Finding:
    name: str
    ok: bool
    detail: str
    fix: str | None = None


@dataclass(frozen=True, kw_only=True)
class DoctorResult:
    machine: tuple[Finding, ...]
    stages: tuple[Finding, ...]


@dataclass(frozen=True, kw_only=True)
class StageResult:
    stage: str
    verdict: str  # done, verified, mismatch, inconclusive, planned or not run
    reused: bool = False
    seconds: float = 0.0
    bytes: int | None = None
    detail: str = ""
    validation: ValidationResult | None = None


@dataclass(frozen=True, kw_only=True)
class ServedAdapter:
    """One of a recipe's `serve_adapters`, which the engine applies at run time."""

    name: str
    rank: int
    stages: tuple[StageResult, ...]  # export-lora, validate and validate-engine
    lora_request: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class RunResult:
    stages: tuple[StageResult, ...]
    summary: str
    next_command: str | None
    adapters: tuple[ServedAdapter, ...] = ()

    @property
    def failed(self) -> bool:
        stages = (*self.stages, *(stage for each in self.adapters for stage in each.stages))
        return any(stage.verdict in ("mismatch", "inconclusive") for stage in stages)
