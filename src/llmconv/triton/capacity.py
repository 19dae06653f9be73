"""Fit an engine's caches to a GPU, since Triton's backend neither sizes nor checks them itself."""

from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.text import byte_size
from llmconv.trtllm.engine import Engine
from llmconv.trtllm.machine import visible_gpus
from llmconv.trtllm.memory import CACHE_SHARE, left_for_caches


@dataclass(frozen=True)
class LoraCache:
    max_rank: int
    gpu_bytes: int
    gpu_share: float  # of the memory that the loaded engine leaves; the backend takes no size
    host_bytes: int


def gpu_memory(engine: Engine, gibibytes: float | None) -> int | None:
    """Return each GPU's memory: as given, as the build recorded it, or as it is here."""
    if gibibytes:
        return int(gibibytes * 2**30)
    recorded = ((engine.manifest and engine.manifest.gpu) or {}).get("memory", "")
    if recorded.isdecimal():
        return int(recorded)
    return next((gpu.total_bytes for gpu in visible_gpus()), None)


def fit_caches(engine: Engine, memory: int | None) -> LoraCache | None:
    """Return the LoRA cache, if the engine has one. Refuse if one sequence does not fit beside it.

    Where the KV cache is too small, the backend shrinks the attention windows and only logs it.
    Without windows that merely shortens the longest sequence. With them it is another model, so
    then the estimate keeps its allowance for activations.
    """
    has_windows = any(size < engine.build.max_seq_len for size in engine.windows or ())
    if memory is None:
        if has_windows or engine.build.takes_lora:
            raise InputError(
                f"{engine.folder.label} does not record the memory of its GPU",
                cause="Triton silently shrinks attention windows that do not fit"
                if has_windows
                else "Triton takes the LoRA cache's size only as a share of the GPU's memory",
                fix="pass the memory of each GPU that will serve it, as in --gpu-memory 80",
            )
        return None
    loaded = engine.loaded_bytes(engine.build.max_batch_size)
    free = left_for_caches(memory, loaded)
    lora = _lora_cache(engine, free)
    adapters, needed = lora.gpu_bytes if lora else 0, engine.kv_cache.bytes_to_start
    if needed > CACHE_SHARE * ((free if has_windows or lora else memory - loaded) - adapters):
        raise InputError(
            f"one sequence of {engine.folder.label} does not fit in a GPU of {byte_size(memory)}",
            found=f"{byte_size(needed)} of KV cache, and {byte_size(loaded + adapters)} for the "
            "weights and the rest",
            cause="Triton would shrink the attention windows to fit, with only a line in its log",
            fix="build it again with a lower --max-seq-len, or pass a larger GPU's --gpu-memory",
        )
    return lora


def _lora_cache(engine: Engine, free: float) -> LoraCache | None:
    """Return the cache of the engine's serve.yaml in bytes, with our defaults for what it omits."""
    sizes, stated = engine.lora_sizes, engine.served.peft_cache_config
    if not (sizes and stated):
        return None
    usual = sizes.cache_for(engine.build.max_batch_size)
    on_gpu = engine.lora_cache_bytes
    on_host = (stated.num_host_module_layer or usual.num_host_module_layer) * sizes.unit_bytes
    return LoraCache(sizes.rank, on_gpu, on_gpu / max(1, free), on_host)
