"""Estimates of GPU memory for one rank. TensorRT's activations have no formula."""

from math import ceil

from llmconv.weights.source import FLOAT_CODES, ITEM_SIZES

_LOGIT_BYTES = 4
_GENERATION_LOGIT_STEPS = 8  # the runtime keeps this many for each request


def kv_bytes_per_token(
    layers: int, kv_heads: int, head_size: int, dtype: str, tp_size: int = 1, pp_size: int = 1
) -> int:
    values = 2 * ceil(layers / pp_size) * ceil(kv_heads / tp_size) * head_size
    return values * ITEM_SIZES[FLOAT_CODES[dtype]]


def logit_bytes(vocab_size: int, batch_size: int, context_tokens: int) -> int:
    return (_GENERATION_LOGIT_STEPS * batch_size + context_tokens) * vocab_size * _LOGIT_BYTES
