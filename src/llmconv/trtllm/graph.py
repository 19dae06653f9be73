"""What each TensorRT-LLM model class makes of a config, including the keys that it ignores."""

from dataclasses import dataclass, replace

from llmconv.trtllm.config import CheckpointConfig

CLASSES = {
    "FalconForCausalLM": "falcon", "RWForCausalLM": "falcon",
    "LlamaForCausalLM": "llama", "MistralForCausalLM": "llama",
    "GPTForCausalLM": "gpt", "GPT2LMHeadModel": "gpt", "GPTBigCodeForCausalLM": "gpt",
    "Qwen2ForCausalLM": "qwen", "Qwen3ForCausalLM": "qwen",
    "GPTJForCausalLM": "gptj", "GPTNeoXForCausalLM": "gpt_neox",
    "OPTForCausalLM": "opt", "Phi3ForCausalLM": "phi3",
}  # fmt: skip
PIPELINED = ("falcon", "llama", "gpt", "qwen")
MANDATORY_KEYS = {
    "qwen": ("qwen_type", "seq_length"),
    "phi3": ("rotary_pct",),
    "gpt_neox": ("rotary_pct", "rotary_emb_base"),
}
_UNMODELLED_SWITCHES = (
    "qk_layernorm", "inner_layernorm", "norm_before_bmm1", "residual_mlp", "use_logn_attn",
    "remove_duplicated_kv_heads", "is_pruned", "fc_after_embed",
)  # fmt: skip
_FIXED_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class Graph:
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    block: str = "sequential"  # or parallel, or post_norm
    mlp: str = "plain"  # or gated, or swiglu
    mlp_norm: str | None = "post_layernorm"  # None where attention's norm serves both
    final_norm: bool = True
    rms: bool = False
    qk_norm: bool = False
    attention_epsilon: float = _FIXED_EPSILON
    mlp_epsilon: float = _FIXED_EPSILON
    final_epsilon: float = _FIXED_EPSILON
    qkv_bias: bool = True
    dense_bias: bool = True
    mlp_bias: bool = True
    head_bias: bool = False
    bias_on_every_rank: bool = False  # row biases are added before the ranks are summed
    first_rank_bias: bool = False  # the loader zeroes the row biases of the other ranks
    position_table: bool = False
    rotary_dim: int = 0
    q_scaling: float = 1.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0


def unmodelled(config: CheckpointConfig) -> str | None:
    """The part of a config for which we do not know TensorRT-LLM's graph, if there is one."""
    if config.architecture not in CLASSES:
        return f"the architecture {config.architecture}"
    if algorithm := config.quantization.quant_algo or config.quantization.kv_cache_quant_algo:
        return f"{algorithm} quantization"
    moe = config.other("moe")
    if (isinstance(moe, dict) and moe.get("num_experts")) or config.other("moe_num_experts"):
        return "a mixture of experts"
    if config.mapping.cp_size > 1:
        return "context parallelism"
    return next((key for key in _UNMODELLED_SWITCHES if config.other(key)), None)


def plain_graph(config: CheckpointConfig) -> Graph:
    """The graph of a class that honours every common key."""
    heads, epsilon = config.num_attention_heads, config.norm_epsilon
    return Graph(
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_size=config.head_size or config.hidden_size // heads,
        intermediate=config.intermediate_size or 4 * config.hidden_size,
        attention_epsilon=epsilon,
        mlp_epsilon=epsilon,
        final_epsilon=epsilon,
    )


def graph_of(config: CheckpointConfig) -> Graph:
    name = CLASSES.get(config.architecture)
    graph = plain_graph(config)
    if name in ("falcon", "phi3", "gptj", "gpt_neox", "opt"):  # these never read head_size
        graph = replace(graph, head_size=config.hidden_size // graph.heads)
    if name in ("gptj", "gpt_neox", "opt"):
        graph = replace(graph, kv_heads=graph.heads, final_epsilon=_FIXED_EPSILON)
    if name in ("gptj", "gpt_neox"):
        graph = replace(graph, intermediate=4 * config.hidden_size, block="parallel")
    if name in ("gpt_neox", "opt"):
        graph = replace(graph, attention_epsilon=_FIXED_EPSILON, mlp_epsilon=_FIXED_EPSILON)
    if config.position_embedding_type in ("rope_gpt_neox", "rope_gptj", "long_rope"):
        channels = 64 if name == "gptj" else int(graph.head_size * config.rotary_pct)
        graph = replace(graph, rotary_dim=config.rotary_dim or channels)

    match name:
        case "falcon":
            return _falcon(config, graph)
        case "llama":
            bias = bool(config.attn_bias)
            return replace(
                _with_biases(graph, bias, bias, config.mlp_bias),
                rms=True,
                mlp="gated",
                q_scaling=1 / config.attention_multiplier,
                embedding_scale=config.embedding_multiplier,
                residual_scale=config.residual_multiplier,
            )
        case "qwen":
            graph = _with_biases(graph, config.attn_bias is not False, False, config.mlp_bias)
            return replace(graph, rms=True, mlp="gated", qk_norm=config.qwen_type == "qwen3")
        case "phi3":
            form = "swiglu" if config.hidden_act == "swiglu" else "plain"
            return replace(_with_biases(graph, False, False, False), rms=True, mlp=form)
        case "gpt":
            bias = config.bias is not False
            depth = config.num_hidden_layers if config.apply_query_key_layer_scaling else 1
            return replace(
                _with_biases(graph, bias, bias, bias),
                position_table=config.position_embedding_type == "learned_absolute",
                q_scaling=config.q_scaling * depth,
                embedding_scale=config.embedding_scale,
            )
        case "gptj":
            graph = _with_biases(graph, False, False, True)
            return replace(graph, mlp_norm=None, head_bias=True, first_rank_bias=True)
        case "gpt_neox":
            return replace(graph, mlp_norm="post_attention_layernorm")
        case "opt":
            before = config.do_layer_norm_before
            block = "sequential" if before else "post_norm"
            return replace(graph, block=block, final_norm=before, position_table=True)
    return graph


def _falcon(config: CheckpointConfig, graph: Graph) -> Graph:
    bias = bool(config.bias)
    graph = replace(_with_biases(graph, bias, bias, bias), final_epsilon=_FIXED_EPSILON)
    if not (config.parallel_attention or config.new_decoder_architecture):
        return replace(graph, mlp_epsilon=_FIXED_EPSILON)
    two_norms = config.new_decoder_architecture and config.num_ln_in_parallel_attn == 2
    mlp_norm = "mlp_layernorm" if two_norms else None
    return replace(graph, block="parallel", mlp_norm=mlp_norm, bias_on_every_rank=True)


def _with_biases(graph: Graph, qkv: bool, dense: bool, mlp: bool) -> Graph:
    return replace(graph, qkv_bias=qkv, dense_bias=dense, mlp_bias=mlp)
