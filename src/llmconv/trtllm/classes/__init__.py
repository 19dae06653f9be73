"""One module for each of TensorRT-LLM's model classes, following the upstream file that it names.

Nothing here is shared with convert/families/. A checkpoint is checked against how TensorRT-LLM
reads it, and not against what the converter intended.
"""

import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module

from llmconv.files.documents import parse_as
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import Graph, ModelClass, plain_graph
from llmconv.trtllm.quantization import GROUPWISE, ROWWISE, unmodelled_quantization

_UNMODELLED_SWITCHES = (
    "qk_layernorm", "inner_layernorm", "norm_before_bmm1", "residual_mlp", "use_logn_attn",
    "remove_duplicated_kv_heads", "is_pruned", "fc_after_embed", "layer_idx_offset",
)  # fmt: skip
_MODELLED_ONLY_IF_ON = ("use_last_layernorm", "use_input_layernorm_in_first_layer")


@cache
def all_classes() -> list[ModelClass]:
    return [import_module(f"{__name__}.{m.name}").CLASS for m in pkgutil.iter_modules(__path__)]


def class_of(config: CheckpointConfig) -> ModelClass | None:
    return next((c for c in all_classes() if config.architecture in c.architectures), None)


def has_class_for(model_type: str) -> bool:
    return any(model_type in model_class.computes for model_class in all_classes())


def graph_of(config: CheckpointConfig, where: str = "the checkpoint's config") -> Graph:
    if (model_class := class_of(config)) is None:
        return plain_graph(config)
    graph = model_class.graph(config, parse_as(model_class.keys, config.model_extra, where))
    if config.quantization.quant_algo == GROUPWISE:  # this kernel adds biases before the all-reduce
        return replace(graph, bias_on_every_rank=False, first_rank_bias=True)
    return graph


def unmodelled(config: CheckpointConfig) -> str | None:
    """Describe the first feature of a config whose computation llmconv does not know, or None."""
    if (model_class := class_of(config)) is None:
        return f"the architecture {config.architecture}"
    if part := unmodelled_quantization(config):
        return part
    if config.quantization.quant_algo == ROWWISE:  # rowwise swaps in a simpler attention module
        graph = graph_of(config)
        if graph.q_scaling != 1 or graph.qk_norm or graph.caps or not graph.rms:
            return f"rowwise quantization in {config.architecture}"
    if config.moe.num_experts > 1 or config.other("moe_num_experts"):
        graph, routing = graph_of(config), config.moe.normalization_mode
        plain = routing in (0, 1) and config.hidden_act in ("swiglu", "geglu")
        if not (graph.experts and plain) or graph.mlp_bias:
            return "a mixture of experts of another kind"
    if config.mapping.cp_size > 1:
        return "context parallelism"
    for key in _MODELLED_ONLY_IF_ON:
        if not (config.model_extra or {}).get(key, True):
            return f"{key} = false"
    switches = (key for key in _UNMODELLED_SWITCHES if key not in model_class.keys.model_fields)
    return next(filter(config.other, switches), None)
