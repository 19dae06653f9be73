"""Refuse an existing engine that would answer wrongly, hang or not start, whoever built it."""

from llmconv.errors import InputError
from llmconv.kernels import NO_RIGHT_KERNEL
from llmconv.store.manifest import refuse_lost_files
from llmconv.text import in_words
from llmconv.trtllm.engine import SERVE_OPTIONS, WAITS_FOR_LOGITS, Engine
from llmconv.trtllm.machine import TARGET_VERSION, WHY_NOT_OLDER, is_too_old, sm_of
from llmconv.trtllm.shapes import check_head_size, check_length, kernels_for
from llmconv.trtllm.stages import check_stages, window_of_each_layer

# With these keys in serve.yaml, the server would run something else than what `validate` runs.
_OTHER_MODEL = ("model", "tokenizer", "lora_config")
_OTHER_CACHE = ("dtype", "sink_token_length")


def check_engine(engine: Engine) -> None:
    """Refuse an engine with a fault that validating on a few short prompts might miss."""
    config, build = engine.config, engine.build
    _check_build_flags(engine)
    check_head_size(config)
    check_length(config, build.max_seq_len)
    check_stages(config, engine.windows, build.takes_lora)
    _check_gpu(engine)
    _check_lora_cache(engine)
    _check_other_options(engine)
    if engine.served.kv_cache_config.enable_block_reuse and len(set(engine.windows or ())) > 1:
        raise InputError(
            f"{engine.folder.describe(SERVE_OPTIONS)} leaves KV block reuse on",
            cause="block reuse has reported faults with windows that differ by layer",
            fix="set `enable_block_reuse: false` under its kv_cache_config",
        )


def check_unvalidated_engine(engine: Engine) -> None:
    """Run `check_engine`, and also refuse the faults that `validate` would find in other ways."""
    check_engine(engine)
    refuse_lost_files(engine.folder, engine.manifest)
    if is_too_old(engine.version):
        raise InputError(
            f"{engine.folder.label} was built with TensorRT-LLM {engine.version}",
            cause=WHY_NOT_OLDER,
            fix=f"build it again with {TARGET_VERSION}",
        )
    served, built = (
        window_of_each_layer(windows or [engine.build.max_seq_len], engine.config)
        for windows in (engine.windows, engine.model_windows)
    )
    if engine.model_windows and served != built:
        raise InputError(
            f"{engine.folder.describe(SERVE_OPTIONS)} does not have the model's attention windows",
            found=str(engine.windows or "none"),
            fix=f"set `max_attention_window: {engine.model_windows}` under its kv_cache_config",
        )


def _check_other_options(engine: Engine) -> None:
    sections = ((engine.served, _OTHER_MODEL), (engine.served.kv_cache_config, _OTHER_CACHE))
    if found := [
        key
        for section, keys in sections
        for key, value in (section.model_extra or {}).items()
        if key in keys and value not in (None, 0, "auto")
    ]:
        raise InputError(
            f"{engine.folder.describe(SERVE_OPTIONS)} sets {in_words(found)}",
            cause="the server would not run the engine as llmconv checks it",
            fix="remove that from the file",
        )


def _check_lora_cache(engine: Engine) -> None:
    sizes, cache = engine.lora_sizes, engine.served.peft_cache_config
    if not (sizes and cache):
        return
    for key in ("num_device_module_layer", "num_host_module_layer"):
        if 0 < (units := getattr(cache, key)) < sizes.units_per_adapter:
            raise InputError(
                f"{engine.folder.describe(SERVE_OPTIONS)} has a LoRA cache that is too small",
                found=f"{key} is {units}",
                cause=f"the cache must hold one adapter of rank {sizes.rank} on every module",
                fix=f"set `{key}: {sizes.units_per_adapter}`, or a multiple of that",
            )


def _check_gpu(engine: Engine) -> None:
    gpu = (engine.manifest and engine.manifest.gpu) or {}
    sm = sm_of(gpu.get("compute_capability", ""))
    kernels = kernels_for(engine.config)
    if sm and (lacking := kernels.lacking_on(sm)):
        raise InputError(
            f"{engine.folder.label} was built for the {gpu.get('name')}, "
            f"which cannot run {lacking}",
            found=f"compute capability {gpu['compute_capability']}",
            cause=NO_RIGHT_KERNEL,
            fix=kernels.way_out(sm),
        )


def _check_build_flags(engine: Engine) -> None:
    folder, plugins = engine.folder, engine.build.plugin_config
    needs = {
        "a paged KV cache": (engine.build.kv_cache_type or "paged").lower().endswith("paged"),
        "the GPT attention plugin": plugins.get("gpt_attention_plugin", True),
        "--remove_input_padding enable": plugins.get("remove_input_padding", True),
    }
    if lacking := next((name for name, has in needs.items() if not has), None):
        raise InputError(
            f"{folder.label} was built without {lacking}, which the C++ runtime needs",
            fix="build it again with llmconv's defaults",
        )
    if engine.config.mapping.pp_size > 1 and engine.build.gather_context_logits:
        raise InputError(
            f"{folder.label} has pipeline stages and gathers context logits, so it would hang",
            cause=WAITS_FOR_LOGITS,
            fix="build it again without --gather-context-logits",
        )
    window = min(engine.windows or [engine.build.max_input_len])
    if engine.build.is_unfused and window < engine.build.max_input_len:
        raise InputError(
            f"{folder.label} was built without fused attention, so its prompts ignore windows",
            found=f"a window of {window}, and prompts of up to {engine.build.max_input_len}",
            fix="build it again with `llmconv build`",
        )
