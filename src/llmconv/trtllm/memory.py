"""Estimate one rank's GPU memory. TensorRT's activations have no formula, and are left out."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import cycle, islice
from math import ceil

from llmconv.kernels import kv_bytes_per_token
from llmconv.trtllm.classes import graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.quantization import GROUPWISE, WEIGHT_ONLY_BITS
from llmconv.weights.dtypes import FLOAT_CODES, FLOAT_NAMES, ITEM_SIZES
from llmconv.weights.source import TensorInfo

_LOGIT_BYTES = 4
_GENERATION_LOGIT_STEPS = 8  # the runtime keeps this many for each request
_USABLE_SHARE = 0.9  # of a GPU; the rest is an allowance for activations and CUDA itself
CACHE_SHARE = 0.9  # of the memory that is still free; this is the runtime's default
_MATRIX = re.compile(r"(transformer\.layers\..*\.(?:qkv|dense|fc|gate|proj))\.weight")


def loaded_bytes(config: CheckpointConfig, tensors: Mapping[str, TensorInfo]) -> int:
    """Return the GPU memory that a rank's tensors take once they are loaded."""
    quantization, float_bytes = config.quantization, _float_bytes(config)
    bits = WEIGHT_ONLY_BITS.get(quantization.quant_algo or "")

    def size(name: str, info: TensorInfo) -> int:
        if bits and info.dtype in FLOAT_NAMES and (matrix := _MATRIX.fullmatch(name)):
            excluded = quantization.exclude_modules or ()
            if not any(fnmatchcase(matrix[1], pattern) for pattern in excluded):
                return info.elements * bits // 8 + info.rows * float_bytes  # quantized at load
        if quantization.quant_algo == GROUPWISE and name.endswith(".weights_scaling_factor"):
            return info.elements * float_bytes
        return info.nbytes

    return sum(size(name, info) for name, info in tensors.items())


def kv_bytes_of(config: CheckpointConfig) -> int:
    """Return the size of one token's KV cache, on the rank with the most layers."""
    graph, mapping = graph_of(config), config.mapping
    value_bytes = 1 if config.quantization.kv_cache_quant_algo else _float_bytes(config)
    sizes = config.num_hidden_layers, graph.kv_heads, graph.head_size, value_bytes
    return kv_bytes_per_token(*sizes, mapping.tp_size, mapping.pp_size)


@dataclass(frozen=True)
class KVCache:
    """One rank's KV cache.

    The runtime keeps a pool for each size of attention window, and gives every pool the same bytes,
    however many layers it has. So the pool that fills first decides what the cache holds.
    """

    bytes_per_token: int  # of all the rank's layers
    layers_by_window: Mapping[int, int]

    @classmethod
    def of(
        cls, bytes_per_token: int, layers: int, windows: Sequence[int] | None, max_seq_len: int
    ) -> "KVCache":
        """`layers` are those of the first stage, which has the most. `windows` repeat over them."""
        by_layer = islice(cycle(windows or [max_seq_len]), layers)
        return cls(bytes_per_token, Counter(min(size, max_seq_len) for size in by_layer))

    def bytes_for(self, tokens: int) -> int:
        """Return the size that holds this many tokens. Even a window stores a whole prompt."""
        return self._with_fullest_pool(tokens * max(self.layers_by_window.values()))

    @property
    def bytes_to_start(self) -> int:
        """The size below which the runtime shrinks its windows, or refuses to start."""
        pools = self.layers_by_window.items()
        return self._with_fullest_pool(max(window * layers for window, layers in pools))

    def tokens_in(self, memory: int, taken: int) -> int:
        """Return how many tokens the cache holds once the engine has `taken` bytes of `memory`."""
        return int(CACHE_SHARE * left_for_caches(memory, taken) / self.bytes_for(1))

    def _with_fullest_pool(self, layer_tokens: int) -> int:
        pools, layers = len(self.layers_by_window), sum(self.layers_by_window.values())
        return ceil(pools * layer_tokens * self.bytes_per_token / layers)


def kv_cache_of(
    config: CheckpointConfig, windows: Sequence[int] | None, max_seq_len: int
) -> KVCache:
    layers = ceil(config.num_hidden_layers / config.mapping.pp_size)
    return KVCache.of(kv_bytes_of(config), layers, windows, max_seq_len)


def left_for_caches(memory: int, taken: int) -> float:
    """Return the bytes that are free once the engine has loaded, by our estimate."""
    return max(0, _USABLE_SHARE * memory - taken)


def logit_bytes(vocab_size: int, batch_size: int, context_tokens: int) -> int:
    return (_GENERATION_LOGIT_STEPS * batch_size + context_tokens) * vocab_size * _LOGIT_BYTES


def unfused_attention_bytes(config: CheckpointConfig, batch_size: int, prompt_tokens: int) -> int:
    """Return the size of a full batch's attention scores, held in both the dtype and float32."""
    heads = ceil(graph_of(config).heads / config.mapping.tp_size)
    return batch_size * heads * prompt_tokens**2 * (_float_bytes(config) + 4)


def _float_bytes(config: CheckpointConfig) -> int:
    return ITEM_SIZES[FLOAT_CODES[config.dtype]]
