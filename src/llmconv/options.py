"""Every option of every command, declared once with its default, type and help.

Flags, recipe keys, a manifest's options, `next:` commands and the API's documentation all derive
from these classes. A new option takes a field here, and an argument in api.py.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmconv.errors import InputError
from llmconv.kernels import GPU_KINDS, GROUP_SIZES
from llmconv.option_types import (
    ASSIGNMENT,
    BOUND,
    COUNT,
    FILE,
    FOLDER,
    FOLDER_OR_ID,
    FRACTION,
    GIBIBYTES,
    NAMES,
    REQUIRED,
    SECONDS,
    SWITCH,
    TEXT,
    URL,
    Options,
    Scope,
    one_of,
    option,
    repeated,
)
from llmconv.runtimes import RUNTIMES
from llmconv.schemes import (
    CHECKPOINT_SCHEMES,
    DEFAULT_SCHEME,
    FOLDER_SCHEMES,
    KV_CACHES,
    SCHEMES,
    Scheme,
    named_scheme,
)
from llmconv.text import in_words, listing

COMMAND, RECIPE = Scope.COMMAND, Scope.RECIPE

DTYPES = ("bfloat16", "float16", "float32")
STAGES = ("merge", "convert", "validate", "build", "validate-engine", "export-triton")
GPU_NAMES = tuple(kind.name for kind in GPU_KINDS)
_GROUPED = [name for name, scheme in SCHEMES.items() if scheme.group_sizes]
_UNCALIBRATED = [name for name in FOLDER_SCHEMES if not SCHEMES[name].is_calibrated]
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def _output_dir(default: str) -> Any:
    return option(default, FOLDER, "The folder to write.", COMMAND)


def _force() -> Any:
    return option(False, SWITCH, "Replace an output that llmconv wrote.", COMMAND)


def _dry_run() -> Any:
    return option(False, SWITCH, "Check the inputs from their headers; write nothing.", COMMAND)


def _threads() -> Any:
    return option(None, COUNT, "Threads that write; by default 4, or 2 on one core.", COMMAND)


def _revision() -> Any:
    return option(None, TEXT, "The model's Hub branch, tag or commit.", COMMAND)


def _adapter_revision() -> Any:
    text = "The adapters' Hub revision: one for all, or one for each."
    return option(None, repeated(TEXT), text, COMMAND)


def _group_size() -> Any:
    text = (
        f"For {listing(_GROUPED)}: how many inputs share a scale. By default the largest that fits."
    )
    return option(None, one_of(*GROUP_SIZES), text)


def _gpu(text: str) -> Any:
    return option(
        None, one_of(*GPU_NAMES, aliases={name.lower(): name for name in GPU_NAMES}), text
    )


def _calibration(scope: Scope) -> Any:
    text = "The data that the model was trained on, or a part of it; by default a built-in text."
    return option(None, FILE, text, scope)


def _columns(flag: str, scope: Scope) -> Any:
    text = f"The columns of {flag} to use, in order, if they do not have the usual names."
    return option(None, NAMES, text, scope)


def _check_columns(file: Path | None, columns: tuple[str, ...] | None, flag: str) -> None:
    if columns and not file:
        raise InputError(f"{flag}-columns needs {flag}", fix="add that, or leave it out")


@dataclass(frozen=True, kw_only=True)
class FineTuneOptions(Options):
    """A base model, and the adapters to apply to it."""

    model_dir: str | Path | None = option(
        None,
        FOLDER_OR_ID,
        "A Hugging Face model with float weights; by default, the one that the adapter names.",
        COMMAND,
    )
    adapter_dir: tuple[str | Path, ...] = option(
        None, repeated(FOLDER_OR_ID), "A PEFT adapter. Several apply in order.", COMMAND
    )
    revision: str | None = _revision()
    adapter_revision: tuple[str, ...] = _adapter_revision()
    trained_on: str | None = option(
        None,
        one_of("nf4", "nf4-double", aliases={"nf4_double": "nf4-double"}),
        "Round the base as QLoRA training did, before the adapter is added.",
        COMMAND,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trained_on and not self.adapter_dir:
            raise InputError(
                "--trained-on describes an adapter's base, and no adapter was given",
                fix="pass --adapter-dir; or leave it out, as a merged folder or golden file "
                "already has the rounding",
            )

    def values(self, *scopes: Scope) -> dict[str, Any]:
        values = super().values(*scopes)
        if Scope.MANIFEST not in scopes:
            return values
        values["trained_on"] = self.trained_on  # a recipe sets it once, for every stage
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions(Options):
    quantize: str | None = option(
        None,
        one_of(*CHECKPOINT_SCHEMES),
        "Quantize the layers' matrices. `llmconv compare` shows what each scheme costs.",
    )
    group_size: int | None = _group_size()
    kv_cache_dtype: str | None = option(None, one_of(*KV_CACHES), "Quantize the KV cache.")
    calibration: Path | None = _calibration(RECIPE)
    calibration_columns: tuple[str, ...] | None = _columns("--calibration", RECIPE)
    device: str = option("cpu", one_of("cpu", "cuda"), "Where calibration runs.", RECIPE)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_columns(self.calibration, self.calibration_columns, "--calibration")
        if self.group_size and not self.scheme.group_sizes:
            raise InputError(
                f"--group-size applies only to --quantize {listing(_GROUPED)}",
                fix="add that, or leave it out",
            )
        if self.calibration and not self.scheme.is_calibrated:
            flags = [f"--quantize {name}" for name, each in SCHEMES.items() if each.is_calibrated]
            raise InputError(
                f"--calibration has no effect on {self.quantize or 'float'} weights",
                fix=f"leave it out, or pass {', '.join(flags)} or --kv-cache-dtype",
            )

    @property
    def scheme(self) -> Scheme:
        return named_scheme(self.quantize, self.group_size, self.kv_cache_dtype)


@dataclass(frozen=True, kw_only=True)
class MergeOptions(QuantizationOptions, FineTuneOptions):
    command_name = "merge"

    output_dir: Path = option(
        None,  # it follows from the base, so MergeJob fills it in
        FOLDER,
        "The folder to write. By default merged-bf16, merged-fp16 for a base that stays in "
        "float16, or merged-SCHEME with --quantize.",
        COMMAND,
    )
    dtype: str = option(
        "auto",
        one_of("auto", *DTYPES, aliases=_SHORT_DTYPES),
        "The weights' dtype. auto is bfloat16, unless that cannot hold a float16 base's values.",
    )
    quantize: str | None = option(
        None,
        one_of(*FOLDER_SCHEMES),
        f"Write a quantized folder, for a server. {in_words(_UNCALIBRATED)} need no calibration.",
    )
    runtime: str | None = option(
        None,
        one_of(*RUNTIMES),
        "The server that must load the quantized folder. By default trtllm if it can, else vllm.",
    )
    dry_run: bool = _dry_run()
    threads: int | None = _threads()
    force: bool = _force()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("kv_cache_dtype", "runtime"):
            if getattr(self, name) and not self.quantize:
                raise InputError(
                    f"--{name.replace('_', '-')} needs --quantize",
                    fix=f"add --quantize {DEFAULT_SCHEME}, or leave it out",
                )


@dataclass(frozen=True, kw_only=True)
class Layout(Options):
    """How a checkpoint is spread over GPUs."""

    tp_size: int = option(1, COUNT, "Tensor parallelism: the GPUs that share each layer.")
    pp_size: int = option(1, COUNT, "Pipeline parallelism: the number of stages.")
    moe_tp_size: int | None = option(
        None, COUNT, "The GPUs that share each expert. By default, --tp-size / --moe-ep-size."
    )
    moe_ep_size: int | None = option(
        None, COUNT, "Expert parallelism: the groups of GPUs that the experts are divided among."
    )
    use_parallel_embedding: bool = option(False, SWITCH, "Split the embeddings over the ranks too.")
    embedding_sharding_dim: int = option(
        0, one_of(0, 1), "Split the embeddings by vocabulary (0) or by hidden size (1)."
    )

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def expert_groups(self) -> int:
        return self.moe_ep_size or max(1, self.tp_size // (self.moe_tp_size or self.tp_size))

    @property
    def expert_slices(self) -> int:
        return self.moe_tp_size or max(1, self.tp_size // self.expert_groups)


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(QuantizationOptions, Layout, FineTuneOptions):
    command_name = "convert"

    output_dir: Path = _output_dir("trt_ckpt")
    dtype: str = option(
        "auto",
        one_of("auto", *DTYPES, aliases=_SHORT_DTYPES),
        "The weights' dtype. auto keeps a 16-bit model's, and makes float16 of float32.",
    )
    dry_run: bool = _dry_run()
    mpi: bool = option(False, SWITCH, "Share the work among mpirun's or srun's processes.", COMMAND)
    threads: int | None = _threads()
    force: bool = _force()


@dataclass(frozen=True, kw_only=True)
class ExportLoraOptions(Options):
    command_name = "export-lora"

    checkpoint_dir: Path = option("trt_ckpt", FOLDER, "The base's checkpoint.", COMMAND)
    adapter_dir: tuple[str | Path, ...] = option(
        None, repeated(FOLDER_OR_ID), "A PEFT adapter. Each gets a folder of its own.", COMMAND
    )
    output_dir: Path = option("trt_lora", FOLDER, "Where those folders go.", COMMAND)
    triton: bool = option(False, SWITCH, "Also write the two .npy files that Triton takes.")
    model_dir: str | Path | None = option(
        None, FOLDER_OR_ID, "The adapters' base, if it is not the one that they name.", COMMAND
    )
    revision: str | None = _revision()
    adapter_revision: tuple[str, ...] = _adapter_revision()
    force: bool = _force()


@dataclass(frozen=True, kw_only=True)
class BuildOptions(Options):
    command_name = "build"

    checkpoint_dir: Path = option("trt_ckpt", FOLDER, "From any converter.", COMMAND)
    output_dir: Path = _output_dir("trt_engine")
    max_batch_size: int | None = option(None, COUNT, "Requests at a time; by default 8.")
    max_input_len: int | None = option(None, COUNT, "The longest prompt; by default all that fits.")
    max_seq_len: int | None = option(
        None, COUNT, "Prompt plus answer; by default the model's positions, up to 8192."
    )
    max_num_tokens: int | None = option(
        None, COUNT, "Tokens in one step; by default up to 8192, and at least one prompt."
    )
    gather_context_logits: bool = option(
        False, SWITCH, "Let validate compare every prompt position. It costs KV reuse in serving."
    )
    lora_dir: tuple[Path, ...] = option(
        None,
        repeated(FOLDER),
        "Exported adapters that the engine must be able to apply, or the folder that holds them.",
        COMMAND,
    )
    extra_args: tuple[str, ...] = option(
        (), repeated(TEXT), "More arguments for trtllm-build, one word each.", spelling="--"
    )
    timeout: float | None = option(None, SECONDS, "Stop a build that takes longer.", RECIPE)
    dry_run: bool = _dry_run()
    force: bool = _force()


@dataclass(frozen=True, kw_only=True)
class ExportTritonOptions(Options):
    command_name = "export-triton"

    engine_dir: Path = option("trt_engine", FOLDER, "The engine to serve.", COMMAND)
    output_dir: Path = _output_dir("triton_repo")
    engine_path: str | None = option(
        None, TEXT, "The engine's folder as Triton's container sees it; by default as it is here."
    )
    gpu_memory: float | None = option(
        None, GIBIBYTES, "GiB in each GPU that will serve; by default as in the one that built it."
    )
    force: bool = _force()


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(FineTuneOptions):
    """What transformers runs as the reference, and where."""

    prompts: Path | None = option(
        None, FILE, "Prompts to compare on: lines of text, or a data set such as the training file."
    )
    prompts_columns: tuple[str, ...] | None = _columns("--prompts", RECIPE)
    device: str = option("cpu", one_of("cpu", "cuda"), "Where transformers runs.")
    no_cache: bool = option(
        False, SWITCH, "Run the reference anew, and keep it out of the cache.", RECIPE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_columns(self.prompts, self.prompts_columns, "--prompts")


@dataclass(frozen=True, kw_only=True)
class GoldenOptions(ReferenceOptions):
    command_name = "golden"

    output: Path = option(REQUIRED, FILE, "The golden file to write.", COMMAND)
    force: bool = _force()


@dataclass(frozen=True, kw_only=True)
class CompareOptions(ReferenceOptions):
    command_name = "compare"

    group_size: int | None = _group_size()
    calibration: Path | None = _calibration(COMMAND)
    calibration_columns: tuple[str, ...] | None = _columns("--calibration", COMMAND)
    gpu: str | None = _gpu("Name the most faithful scheme that fits on one GPU of this kind.")


@dataclass(frozen=True, kw_only=True)
class ValidateOptions(ReferenceOptions):
    command_name = "validate"

    golden: Path | None = option(None, FILE, "A recorded reference, instead of the model.")
    merged_dir: str | Path | None = option(None, FOLDER_OR_ID, "Check a merged model.", COMMAND)
    checkpoint_dir: Path | None = option(None, FOLDER, "Check a checkpoint, on the CPU.", COMMAND)
    engine_dir: Path | None = option(None, FOLDER, "Check an engine, on its GPUs.", COMMAND)
    lora_dir: Path | None = option(
        None, FOLDER, "An adapter that a checkpoint, engine or server applies unmerged.", COMMAND
    )
    url: str | None = option(
        None, URL, "Check a running OpenAI-compatible server: http://HOST:PORT.", COMMAND
    )
    served_model: str | None = option(
        None, TEXT, "The model's name on that server; by default the only one there.", COMMAND
    )
    served_dir: str | Path | None = option(
        None,
        FOLDER_OR_ID,
        "The quantized folder that the server runs, for its tolerances.",
        COMMAND,
    )
    concurrency: int | None = option(
        None, COUNT, "Requests that are sent to the server at once; by default 4.", COMMAND
    )
    report: tuple[Path, ...] = option(
        None, repeated(FILE), "Write a .json, .xml (JUnit), .md or .html report, or several."
    )
    runtime: str = option(
        "transformers",
        one_of("transformers", "trtllm"),
        "What runs a merged model; trtllm is TensorRT-LLM's PyTorch backend.",
        COMMAND,
    )
    tp_size: int = option(1, COUNT, "GPUs for the trtllm runtime.", COMMAND)
    timeout: float = option(
        1800, SECONDS, "Stop TensorRT-LLM, or the check of a server, if it takes longer.", RECIPE
    )
    max_kl: float | None = option(None, BOUND, "Replace the measured tolerance for mean KL.")
    max_logit_error: float | None = option(
        None, BOUND, "Replace the tolerance for any logit's error."
    )
    min_top1: float | None = option(None, FRACTION, "Replace the tolerance for top-1 agreement.")
    max_hidden_error: float | None = option(
        None, BOUND, "Replace the tolerance for each layer's relative error."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        subjects = (self.merged_dir, self.checkpoint_dir, self.engine_dir, self.url)
        if sum(subject is not None for subject in subjects) != 1:
            raise InputError(
                "validate takes exactly one subject",
                fix="pass one of --merged-dir, --checkpoint-dir, --engine-dir and --url",
            )
        if self.lora_dir and self.merged_dir:
            raise InputError(
                "--lora-dir applies only to --checkpoint-dir, --engine-dir and --url",
                fix="leave it out",
            )
        for name in ("served_model", "served_dir", "concurrency"):
            if getattr(self, name) is not None and self.url is None:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(f"{flag} applies only to --url", fix="leave it out")
        if self.max_hidden_error is not None and self.url is not None:
            raise InputError(
                "--max-hidden-error does not apply to --url",
                cause="a server does not return hidden states",
                fix="leave it out",
            )
        if self.runtime == "trtllm" and self.url is not None:
            raise InputError("--runtime does not apply to --url", fix="leave it out")
        if self.golden and (self.adapter_dir or self.prompts):
            raise InputError(
                "a golden file has its own adapter and prompts",
                fix="pass --adapter-dir and --prompts to `llmconv golden` instead",
            )
        if bool(self.golden) == bool(self.model_dir or self.adapter_dir):
            raise InputError(
                "validate takes exactly one reference",
                fix="pass --model-dir, --adapter-dir or both; or --golden",
            )
        if self.runtime == "trtllm" and self.checkpoint_dir:
            raise InputError(
                "--runtime trtllm cannot run a checkpoint",
                fix="pass --merged-dir, or build an engine",
            )
        if self.tp_size > 1 and not (self.runtime == "trtllm" and self.merged_dir):
            raise InputError(
                "--tp-size applies only to --merged-dir with --runtime trtllm",
                fix="leave it out: a checkpoint or engine has its own layout",
            )


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Options):
    command_name = "inspect"

    path: str | Path = option(
        REQUIRED, FOLDER_OR_ID, "A folder, golden file or Hub id.", spelling="PATH"
    )
    revision: str | None = option(None, TEXT, "Its Hub branch, tag or commit.")
    gpu_memory: float | None = option(
        None, GIBIBYTES, "Find the smallest layout for GPUs of this many GiB: 80, 80GB or 24GiB."
    )
    gpu: str | None = _gpu("Show how many tokens of KV cache fit on GPUs of this kind.")
    max_seq_len: int | None = option(None, COUNT, "Tokens in each sequence that must fit.")
    concurrency: int | None = option(None, COUNT, "Sequences that must fit at once.")


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(Options):
    command_name = "doctor"


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    command_name = "run"

    recipe: Path = option(REQUIRED, FILE, "The recipe: a YAML file.", spelling="RECIPE")
    overrides: tuple[tuple[str, object], ...] = option(
        None,
        repeated(ASSIGNMENT),
        "Override keys such as convert.tp_size. Paths are relative to the recipe.",
        spelling="--set",
    )
    until: str | None = option(
        None,
        one_of(*STAGES, aliases={stage.replace("-", "_"): stage for stage in STAGES}),
        "Stop after this stage.",
    )
    dry_run: bool = _dry_run()
    force: bool = option(False, SWITCH, "Run the stages that are up to date too.")
