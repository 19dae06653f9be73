"""Plans a build without TensorRT-LLM: checks the checkpoint, and chooses flags and limits."""

from dataclasses import dataclass, replace
from pathlib import Path

from llmconv.build.attention import check_head_size, why_unfused
from llmconv.build.flags import (
    PLUGINS,
    Flags,
    check_plugins,
    gathers_context_logits,
    modernise,
    parse_flags,
)
from llmconv.build.layout import check_stages
from llmconv.build.limits import Limits, choose_limits, shrunk_for_unfused
from llmconv.build.lora import LoraDemand, with_lora
from llmconv.build.quantized import check_scheme, warn_of_prompt_attention, warn_of_stored_layout
from llmconv.errors import InputError, LlmconvError, MachineError
from llmconv.events import warn
from llmconv.options import BuildOptions
from llmconv.text import listing
from llmconv.trtllm.checkpoint import CONVERT_AGAIN, Checkpoint, check_tensors
from llmconv.trtllm.classes import class_of, graph_of, unmodelled
from llmconv.trtllm.classes.gemma import MAY_SCALE_LOCAL_LAYERS
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.memory import kv_bytes_of, logit_bytes, unfused_attention_bytes


@dataclass(frozen=True)
class BuildPlan:
    config: CheckpointConfig
    limits: Limits
    settings: Flags  # all but the limits and the paths
    weight_bytes: int  # of the largest rank, on its GPU
    is_unfused: bool = False
    lora: LoraDemand | None = None

    @property
    def flags(self) -> Flags:
        plugins = {plugin: self.settings[plugin] for plugin in PLUGINS}
        sizes = {f"--{name}": [str(value)] for name, value in self.limits.sizes.items()}
        return plugins | sizes | self.settings

    @property
    def windows(self) -> list[int] | None:
        windows = self.config.windows
        return windows and [min(window, self.limits.max_seq_len) for window in windows]

    @property
    def outgrown_window(self) -> int | None:
        """The smallest window, if a prompt can be longer."""
        limits = self.limits
        longest = limits.max_input_len
        if self.settings.get("--context_fmha") != ["disable"]:  # the server then ignores that one
            longest = min(limits.max_seq_len - 1, limits.max_num_tokens)
        smallest = min(self.windows or [longest])
        return smallest if smallest < longest else None

    @property
    def attention_bytes(self) -> int:
        """What attention reserves if it is not fused."""
        limits = self.limits
        return unfused_attention_bytes(self.config, limits.max_batch_size, limits.max_input_len)

    @property
    def fixed_bytes(self) -> int:
        """All that is counted beside the KV cache: weights, adapters, logits, unfused attention."""
        context = self.limits.max_input_len if gathers_context_logits(self.settings) else 0
        logits = logit_bytes(self.config.vocab_size, self.limits.max_batch_size, context)
        adapters = self.lora.gpu_bytes if self.lora else 0
        attention = self.attention_bytes if self.is_unfused else 0
        return self.weight_bytes + adapters + logits + attention

    @property
    def gpu_bytes(self) -> int:
        """With the KV cache of one full sequence."""
        return self.fixed_bytes + kv_bytes_of(self.config) * self.limits.max_seq_len

    def command(self, program: str, checkpoint: Path, output: Path, caches: Flags) -> list[str]:
        paths = {"--checkpoint_dir": [str(checkpoint)], "--output_dir": [str(output)]}
        flags = paths | self.flags | {k: v for k, v in caches.items() if k not in self.flags}
        return [program, *(word for flag, values in flags.items() for word in (flag, *values))]


def check_checkpoint(checkpoint: Checkpoint) -> None:
    config, label = checkpoint.config, checkpoint.folder.label
    warn_of_stored_layout(checkpoint)
    if part := unmodelled(config):
        warn(f"{label} uses {part}, so llmconv cannot check its tensors; trtllm-build will")
        return
    check_tensors(checkpoint)
    needed = model_class.mandatory_keys if (model_class := class_of(config)) else ()
    stated = config.model_fields_set | set(config.model_extra or ())
    if missing := [key for key in needed if key not in stated]:
        raise InputError(
            f"{checkpoint.folder.describe('config.json')} lacks {listing(missing)}",
            cause="an older converter wrote it, and TensorRT-LLM 1.x requires that",
            fix=CONVERT_AGAIN,
        )
    if ignored := checkpoint.ignored_tensors():
        message = f"{label} has tensors that TensorRT-LLM would silently drop"
        if checkpoint.manifest:
            raise InputError(message, found=listing(ignored, 3), fix=CONVERT_AGAIN)
        warn(f"{message}: {listing(ignored, 3)}")


def plan_build(
    config: CheckpointConfig,
    options: BuildOptions,
    weight_bytes: int,
    lora: LoraDemand | None = None,
) -> BuildPlan:
    extra = modernise(parse_flags(options.extra_args))
    limits = choose_limits(config, options, extra)
    flags: Flags = {plugin: ["auto"] for plugin in PLUGINS}
    if options.gather_context_logits:
        flags["--gather_context_logits"] = []
    flags |= with_lora(extra, lora) if lora else extra
    check_plugins(flags, config.dtype, config.quantization.quant_algo)
    check_stages(config, flags)
    _check_class_limits(config, flags)
    check_head_size(config)
    check_scheme(config, flags)
    plan = BuildPlan(config, limits, flags, weight_bytes, lora=lora)
    if reason := why_unfused(config, flags):
        plan = _unfused(plan, reason, InputError)
    warn_of_prompt_attention(config, plan.settings)
    return plan


def for_gpu(plan: BuildPlan, sm: int) -> BuildPlan:
    """The plan as it must be on a GPU of this compute capability."""
    reason = None if plan.is_unfused else why_unfused(plan.config, plan.settings, sm)
    return _unfused(plan, reason, MachineError) if reason else plan


def _unfused(plan: BuildPlan, reason: str, refusal: type[LlmconvError]) -> BuildPlan:
    """Fusion is turned off outright, for only then does the runtime keep to --max_input_len."""
    limits = shrunk_for_unfused(plan.limits, plan.config, reason)
    settings = {"--context_fmha": ["disable"]} | plan.settings
    plan = replace(plan, limits=limits, settings=settings, is_unfused=True)
    if window := plan.outgrown_window:
        other_way = "build on another GPU, or " if refusal is MachineError else ""
        if plan.config.dtype == "float32":
            other_way = "convert with --dtype float16 or bfloat16, or "
        raise refusal(
            "this model's attention windows need fused attention, which this build would lack",
            cause=f"{reason}, so prompts would attend to everything",
            fix=f"{other_way}use --max-input-len {window} and leave out any --context_fmha",
        )
    return plan


def _check_class_limits(config: CheckpointConfig, flags: Flags) -> None:
    graph = graph_of(config)
    if graph.experts:
        width = graph.intermediate // config.mapping.expert_slices
        has_plugin = flags.get("--moe_plugin") != ["disable"]
        if has_plugin and config.dtype != "float32" and (config.hidden_size % 8 or width % 8):
            raise InputError(
                "TensorRT-LLM's expert kernel needs sizes that are multiples of 8",
                found=f"a hidden size of {config.hidden_size}, and {width} channels of each expert",
                fix="convert with a larger --moe-ep-size, so that fewer ranks share each expert",
            )
        if graph.experts.shared_width and not has_plugin:
            raise InputError(
                "a shared expert needs the MoE plugin", fix="leave out --moe_plugin disable"
            )
    if graph.residual_scale != 1 and flags.get("--reduce_fusion") == ["enable"]:
        raise InputError(
            "--reduce_fusion would drop this model's residual_multiplier", fix="leave it out"
        )
    if graph.global_layer_period > 1 and config.rotary_scaling:
        warn(MAY_SCALE_LOCAL_LAYERS)
