"""Plans a build without TensorRT-LLM: checks the checkpoint, and chooses flags and limits."""

from dataclasses import asdict, dataclass
from pathlib import Path

from llmconv.build.flags import PLUGINS, Flags, check_plugins, modernise, parse_flags
from llmconv.build.limits import Limits, choose_limits
from llmconv.errors import InputError
from llmconv.events import warn
from llmconv.options import BuildOptions
from llmconv.text import listing
from llmconv.trtllm.checkpoint import CONVERT_AGAIN, Checkpoint, check_tensors
from llmconv.trtllm.classes import class_of, graph_of, unmodelled
from llmconv.trtllm.classes.gemma import MAY_SCALE_LOCAL_LAYERS
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.memory import kv_bytes_per_token, logit_bytes

HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_UNFUSED_HEAD_SIZES = (112, 144, 224)


@dataclass(frozen=True)
class BuildPlan:
    config: CheckpointConfig
    limits: Limits
    flags: Flags  # all but the paths
    weight_bytes: int  # of the largest rank

    @property
    def windows(self) -> list[int] | None:
        windows = self.config.windows
        return windows and [min(window, self.limits.max_seq_len) for window in windows]

    @property
    def gpu_bytes(self) -> int:
        """Weights, the KV cache of one full sequence, and logit buffers."""
        config, graph, limits = self.config, graph_of(self.config), self.limits
        per_token = kv_bytes_per_token(
            config.num_hidden_layers,
            graph.kv_heads,
            graph.head_size,
            config.dtype,
            config.mapping.tp_size,
            config.mapping.pp_size,
        )
        gathers = self.flags.keys() & {"--gather_context_logits", "--gather_all_token_logits"}
        context = limits.max_input_len if gathers else 0
        logits = logit_bytes(config.vocab_size, limits.max_batch_size, context)
        return self.weight_bytes + per_token * limits.max_seq_len + logits

    def command(self, program: str, checkpoint: Path, output: Path, caches: Flags) -> list[str]:
        paths = {"--checkpoint_dir": [str(checkpoint)], "--output_dir": [str(output)]}
        flags = paths | self.flags | {k: v for k, v in caches.items() if k not in self.flags}
        return [program, *(word for flag, values in flags.items() for word in (flag, *values))]


def check_checkpoint(checkpoint: Checkpoint) -> None:
    config, label = checkpoint.config, checkpoint.folder.label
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


def plan_build(config: CheckpointConfig, options: BuildOptions, weight_bytes: int) -> BuildPlan:
    head_size = graph_of(config).head_size
    extra = modernise(parse_flags(options.extra_args))
    limits = choose_limits(config, options, extra)
    flags: Flags = {plugin: ["auto"] for plugin in PLUGINS}
    flags |= {f"--{name}": [str(value)] for name, value in asdict(limits).items()}
    if options.gather_context_logits:
        flags["--gather_context_logits"] = []
    if config.dtype == "float32":  # there is no fused kernel for it
        flags["--context_fmha"] = ["disable"]
    flags |= extra
    check_plugins(flags, config.dtype, quantized=config.quantization.quant_algo is not None)
    if config.mapping.pp_size > 1 and any(flag.startswith("--gather_") for flag in flags):
        warn("an engine with pipeline stages may hang when it gathers logits; leave that flag out")
    _check_class_limits(config, flags)
    if head_size not in HEAD_SIZES:
        raise InputError(
            f"TensorRT-LLM's attention kernels do not take a head size of {head_size}",
            cause=f"they take {listing(HEAD_SIZES)}",
            fix="serve this model with transformers; no build flag changes the head size",
        )
    if min(config.windows or [limits.max_seq_len]) < limits.max_input_len:
        if config.dtype == "float32" or flags.get("--context_fmha") == ["disable"]:
            raise InputError(
                "this model's attention windows need fused attention, which this build would lack",
                cause="in float32, or with --context_fmha disable, prompts attend to everything",
                fix="convert with --dtype float16 or bfloat16 and leave --context_fmha on, "
                f"or use --max-input-len {min(config.windows or [])}",
            )
        if head_size in _UNFUSED_HEAD_SIZES:
            warn(f"with a head size of {head_size}, windows may be ignored: validate the engine")
    return BuildPlan(config, limits, flags, weight_bytes)


def _check_class_limits(config: CheckpointConfig, flags: Flags) -> None:
    graph = graph_of(config)
    if graph.experts:
        width, has_plugin = (
            graph.intermediate // config.mapping.expert_slices,
            flags.get("--moe_plugin") != ["disable"],
        )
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
