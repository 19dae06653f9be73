"""The GPU memory and kernels that a model will need, computed before it is converted."""

import math
from collections.abc import Mapping

from llmconv.convert.layouts import as_the_class_splits, stage_layers
from llmconv.convert.rules import Rule, ShardContext
from llmconv.convert.scheme_fit import quantized_rules
from llmconv.convert.spec import ModelSpec
from llmconv.kernels import Kernels, kv_bytes_per_token
from llmconv.options import Layout
from llmconv.schemes import Scheme


def kernels_of(spec: ModelSpec, scheme: Scheme) -> Kernels:
    caps_attention = bool(spec.config.get("attn_logit_softcapping"))
    return Kernels(scheme, caps_attention, has_experts=bool(spec.sizes.experts))


def weight_bytes(spec: ModelSpec, layout: Layout, scheme: Scheme) -> int:
    """Return the size of the largest rank's weights. The scheme must have been `fitted`."""
    context = ShardContext(spec.sizes, layout=as_the_class_splits(spec, layout))

    def size(rules: Mapping[str, Rule], quantized: Mapping[str, Rule]) -> int:
        return sum(
            scheme.weights.gpu_bytes(math.prod(shard.shape[:-1]), shard.shape[-1])
            if scheme.weights and name in quantized and kind == "weight"
            else math.prod(shard.shape) * (4 if shard.in_float32 else 2)
            for name, rule in rules.items()
            for kind, shard in rule.shards(context)
        )

    first, last = size(spec.first, {}), size(spec.last, {})
    layer = size(spec.layer, quantized_rules(spec))
    stages = layout.pp_size
    return max(
        layer * len(stage_layers(spec.sizes.layers, stages, stage))
        + first * (stage == 0)
        + last * (stage == stages - 1)
        for stage in (0, stages - 1)
    )


def kv_bytes(spec: ModelSpec, layout: Layout, scheme: Scheme) -> int:
    """Return the size of one token's keys and values, on the rank with the most layers."""
    heads, value_bytes = spec.sizes.heads, 1 if scheme.kv_cache else 2
    return kv_bytes_per_token(
        spec.sizes.layers,
        heads.kv_heads,
        heads.head_size,
        value_bytes,
        layout.tp_size,
        layout.pp_size,
    )
