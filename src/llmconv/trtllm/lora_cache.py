"""Size the cache in which TensorRT-LLM's runtime holds adapters.

By default it gets 2% of the free GPU memory, and a server does not start unless that holds one
adapter. So llmconv always states its size. Follows batch_manager/peftCacheManager.cpp.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil

from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig, Section
from llmconv.weights.dtypes import FLOAT_CODES, ITEM_SIZES

_QKV = {"attn_q", "attn_k", "attn_v"}
_MOST_ADAPTERS = 8  # as in NVIDIA's own runner
_GPU_BUDGET = 2 << 30  # bytes; it leaves a KV cache beside an 8B model on a 24 GB GPU
_DEFAULT_HOST_BYTES = 1 << 30


class LoraCacheOptions(Section):
    """trtllm-serve's `peft_cache_config`. A size of 0 leaves the choice to the runtime."""

    max_adapter_size: int = 64
    num_device_module_layer: int = 0
    num_host_module_layer: int = 0


@dataclass(frozen=True)
class LoraSizes:
    """The sizes of an engine's adapters. A unit is rank 1, of one module, in one layer."""

    rank: int  # the largest that the engine takes
    units_per_adapter: int  # for an adapter of that rank on every target module
    unit_bytes: int  # on one GPU

    def cache_for(self, batch_size: int) -> LoraCacheOptions:
        """Return a cache that gives each request of a batch its own adapter, within a budget.

        It does not depend on the number of adapters, since more can be added without a new build.
        """
        affordable = _GPU_BUDGET // (self.units_per_adapter * self.unit_bytes)
        on_gpu = self.units_per_adapter * max(1, min(batch_size, _MOST_ADAPTERS, affordable))
        return LoraCacheOptions(
            max_adapter_size=self.rank,
            num_device_module_layer=on_gpu,
            # Waiting requests hold their adapters here too, so it is never below the default.
            num_host_module_layer=max(on_gpu, _DEFAULT_HOST_BYTES // self.unit_bytes),
        )

    def gpu_bytes(self, cache: LoraCacheOptions) -> int:
        return cache.num_device_module_layer * self.unit_bytes


def lora_sizes(config: CheckpointConfig, rank: int, modules: Iterable[str]) -> LoraSizes:
    """Return the sizes for an engine that targets these modules, under TensorRT-LLM's names."""
    targets, widths = set(modules), _widths(config)
    if targets & _QKV:  # the runtime adds those of the three that are missing
        targets |= _QKV
    known = [widths[name] for name in targets if name in widths] or list(widths.values())
    # The cache's rows are as wide as the narrowest module. Each unit has room for the widest.
    values = ceil(max(known) / min(known)) * min(known)
    units = max(1, rank * len(targets) * config.num_hidden_layers)
    return LoraSizes(rank, units, values * ITEM_SIZES[FLOAT_CODES[config.dtype]])


def _widths(config: CheckpointConfig) -> dict[str, int]:
    """Return each module's inputs plus outputs, on one GPU."""
    graph, hidden, ranks = graph_of(config), config.hidden_size, config.mapping.tp_size
    queries = graph.heads // ranks * graph.head_size
    keys = ceil(graph.kv_heads / ranks) * graph.head_size
    mlp = graph.intermediate // ranks
    split_sides = {
        "attn_q": queries,
        "attn_k": keys,
        "attn_v": keys,
        "attn_qkv": queries + 2 * keys,
        "attn_dense": hidden // ranks,
        "mlp_h_to_4h": mlp,
        "mlp_gate": mlp,
        "mlp_gate_up": 2 * mlp,
        "mlp_4h_to_h": mlp,
    }
    return {name: hidden + side for name, side in split_sides.items()}
