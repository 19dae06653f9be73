"""Plan a build without TensorRT-LLM: check the checkpoint, and choose flags and limits."""

from dataclasses import dataclass, replace
from pathlib import Path

from llmconv.build.attention import why_unfused
from llmconv.build.flags import (
    PLUGINS,
    Flags,
    check_plugins,
    check_runtime_needs,
    gathers_context_logits,
    modernise,
    parse_flags,
)
from llmconv.build.limits import Limits, choose_limits, shrunk_for_unfused
from llmconv.build.lora import sizes_from_flags, with_lora
from llmconv.build.quantized import (
    attention_defaults,
    check_scheme,
    require_attention_kernel,
    warn_of_prompt_attention,
)
from llmconv.errors import InputError, LlmconvError, MachineError
from llmconv.events import warn
from llmconv.kernels import layout_for, require_kernels
from llmconv.options import BuildOptions
from llmconv.store.manifest import refuse_lost_files
from llmconv.text import listing
from llmconv.trtllm.checkpoint import CONVERT_AGAIN, Checkpoint, check_tensors
from llmconv.trtllm.classes import class_of, graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.engine import WAITS_FOR_LOGITS
from llmconv.trtllm.lora_cache import LoraSizes
from llmconv.trtllm.memory import KVCache, kv_cache_of, logit_bytes, unfused_attention_bytes
from llmconv.trtllm.shapes import check_head_size, kernels_for
from llmconv.trtllm.stages import check_stages


@dataclass(frozen=True)
class BuildPlan:
    config: CheckpointConfig
    limits: Limits
    settings: Flags  # every flag except the limits and the paths
    weight_bytes: int  # of the largest rank, on its GPU
    is_unfused: bool = False
    lora: LoraSizes | None = None
    stored_layout: str | None = None  # set if the quantized weights are laid out for only some GPUs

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
        """The smallest attention window, if a prompt can be longer than it. Otherwise None."""
        limits = self.limits
        longest = limits.max_input_len
        # With fused attention, the server ignores max_input_len.
        if self.settings.get("--context_fmha") != ["disable"]:
            longest = min(limits.max_seq_len - 1, limits.max_num_tokens)
        smallest = min(self.windows or [longest])
        return smallest if smallest < longest else None

    @property
    def attention_bytes(self) -> int:
        """The memory that unfused attention would reserve."""
        limits = self.limits
        return unfused_attention_bytes(self.config, limits.max_batch_size, limits.max_input_len)

    @property
    def fixed_bytes(self) -> int:
        """GPU memory other than the KV cache: weights, adapters, logits and unfused attention."""
        context = self.limits.max_input_len if gathers_context_logits(self.settings) else 0
        logits = logit_bytes(self.config.vocab_size, self.limits.max_batch_size, context)
        lora, batch = self.lora, self.limits.max_batch_size
        adapters = lora.gpu_bytes(lora.cache_for(batch)) if lora else 0
        attention = self.attention_bytes if self.is_unfused else 0
        return self.weight_bytes + adapters + logits + attention

    @property
    def kv_cache(self) -> KVCache:
        return kv_cache_of(self.config, self.windows, self.limits.max_seq_len)

    @property
    def gpu_bytes(self) -> int:
        """GPU memory for one rank, including the KV cache of one full-length sequence."""
        return self.fixed_bytes + self.kv_cache.bytes_for(self.limits.max_seq_len)

    def command(self, program: str, checkpoint: Path, output: Path, caches: Flags) -> list[str]:
        paths = {"--checkpoint_dir": [str(checkpoint)], "--output_dir": [str(output)]}
        flags = paths | self.flags | {k: v for k, v in caches.items() if k not in self.flags}
        return [program, *(word for flag, values in flags.items() for word in (flag, *values))]


def check_checkpoint(checkpoint: Checkpoint) -> None:
    config, label = checkpoint.config, checkpoint.folder.label
    refuse_lost_files(checkpoint.folder, checkpoint.manifest)
    if (manifest := checkpoint.manifest) and manifest.attention_windows != config.windows:
        raise InputError(
            f"the config and the manifest of {label} disagree on the attention windows",
            found=f"{config.windows or 'none'} in the config, "
            f"and {manifest.attention_windows or 'none'} in the manifest",
            cause="one of them was edited after the conversion",
            fix=CONVERT_AGAIN,
        )
    if part := checkpoint.unmodelled:
        warn(f"{label} uses {part}, so llmconv cannot check its tensors; trtllm-build will")
        return
    check_tensors(checkpoint)
    needed = model_class.mandatory_keys if (model_class := class_of(config)) else ()
    stated = config.model_fields_set | set(config.model_extra or ())
    if missing := [key for key in needed if key not in stated]:
        raise InputError(
            f"{checkpoint.folder.describe('config.json')} lacks {listing(missing)}",
            cause="an older converter wrote this config, and TensorRT-LLM 1.x requires those keys",
            fix=CONVERT_AGAIN,
        )
    if ignored := checkpoint.ignored_tensors():
        raise InputError(
            f"{label} has tensors that TensorRT-LLM would silently drop",
            found=listing(ignored, 3),
            fix=CONVERT_AGAIN,
        )


def plan_build(
    config: CheckpointConfig,
    options: BuildOptions,
    weight_bytes: int,
    lora_rank: int | None = None,
) -> BuildPlan:
    """`lora_rank` is the largest among the adapters that the engine must be able to apply."""
    extra = modernise(parse_flags(options.extra_args))
    limits = choose_limits(config, options, extra)
    flags: Flags = {plugin: ["auto"] for plugin in PLUGINS}
    if options.gather_context_logits:
        flags["--gather_context_logits"] = []
    flags |= with_lora(extra, lora_rank) if lora_rank else extra
    check_plugins(flags, config.dtype, config.quantization.quant_algo)
    check_runtime_needs(flags)
    plan = BuildPlan(config, limits, flags, weight_bytes, lora=sizes_from_flags(config, flags))
    check_stages(config, plan.windows, plan.lora is not None)
    _check_gathering(config, flags)
    _check_class_limits(config, flags)
    check_head_size(config)
    check_scheme(config, flags)
    plan = replace(plan, settings=attention_defaults(config, flags) | flags)
    if reason := why_unfused(config, flags):
        plan = _unfused(plan, reason, InputError)
    warn_of_prompt_attention(config, plan.settings)
    return plan


def for_gpu(plan: BuildPlan, name: str, sm: int) -> BuildPlan:
    """Adjust the plan to this GPU. Refuse a GPU on which the engine would be wrong."""
    require_kernels(kernels_for(plan.config), name, sm)
    require_attention_kernel(plan.config, plan.settings, name, sm)
    if plan.stored_layout not in (None, layout_for(sm)):
        raise MachineError(
            f"this checkpoint's weights would compute garbage on the {name}",
            found=f"the quantized weights are ordered for GPUs of {plan.stored_layout}",
            cause="NVIDIA's --use_weight_only orders them for the GPU that converts them",
            fix="build on such a GPU, or convert the float model with `llmconv convert --quantize`",
        )
    reason = None if plan.is_unfused else why_unfused(plan.config, plan.settings, sm)
    return _unfused(plan, reason, MachineError) if reason else plan


def _unfused(plan: BuildPlan, reason: str, refusal: type[LlmconvError]) -> BuildPlan:
    """Return the plan with unfused attention. Refuse if prompts could exceed an attention window.

    Fusion is disabled explicitly, because only then does the runtime enforce --max_input_len.
    """
    limits = shrunk_for_unfused(plan.limits, plan.config, reason)
    settings = {"--context_fmha": ["disable"]} | plan.settings
    plan = replace(plan, limits=limits, settings=settings, is_unfused=True)
    if window := plan.outgrown_window:
        other_way = "build on another GPU, or " if refusal is MachineError else ""
        if plan.config.dtype == "float32":
            other_way = "convert with --dtype float16 or bfloat16, or "
        raise refusal(
            "this model's attention windows need fused attention, which this build would lack",
            cause=f"{reason}, so prompts would ignore the windows",
            fix=f"{other_way}use --max-input-len {window} and leave out any --context_fmha",
        )
    return plan


def _check_gathering(config: CheckpointConfig, flags: Flags) -> None:
    if config.mapping.pp_size == 1:
        return
    if gathers_context_logits(flags):
        raise InputError(
            "an engine with pipeline stages cannot gather context logits",
            cause=WAITS_FOR_LOGITS,
            fix="leave out --gather-context-logits and --gather_all_token_logits, "
            "or convert again with --pp-size 1",
        )
    if "--gather_generation_logits" in flags:
        warn("an engine with pipeline stages may hang when it gathers logits; leave that flag out")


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
    # trtllm-build disables --reduce_fusion itself, but only for architectures named Granite.
    is_granite = config.architecture.startswith("Granite")
    if graph.residual_scale != 1 and flags.get("--reduce_fusion") == ["enable"] and not is_granite:
        raise InputError(
            "--reduce_fusion would drop this model's residual_multiplier", fix="leave it out"
        )
