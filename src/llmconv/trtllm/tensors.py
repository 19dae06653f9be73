"""The tensors that TensorRT-LLM's loader requires of each rank."""

from math import ceil

from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import Graph

Shapes = dict[str, tuple[int, ...]]

# NVIDIA's older converters save these; TensorRT-LLM computes them from the config.
_COMPUTED = ("embed_positions", "rotary_inv_freq", "alibi_slopes", "short_mscale", "long_mscale")


def is_computed(name: str) -> bool:
    return any(part in name.rpartition(".")[2] for part in _COMPUTED)


def required_tensors(config: CheckpointConfig, graph: Graph, rank: int) -> Shapes:
    ranks, hidden = config.mapping.tp_size, config.hidden_size
    stage = rank // ranks
    shapes: Shapes = {}

    def linear(name: str, outputs: int, inputs: int, bias: bool) -> None:
        shapes[f"{name}.weight"] = (outputs, inputs)
        if bias:
            shapes[f"{name}.bias"] = (outputs,)

    def norm(name: str, width: int = hidden) -> None:
        for kind in ("weight",) if graph.rms else ("weight", "bias"):
            shapes[f"{name}.{kind}"] = (width,)

    def table(name: str, rows: int) -> None:
        shape = [rows, hidden]
        if config.use_parallel_embedding:
            shape[config.embedding_sharding_dim] = ceil(
                shape[config.embedding_sharding_dim] / ranks
            )
        shapes[f"transformer.{name}.weight"] = tuple(shape)

    if stage == 0:
        table("vocab_embedding", config.vocab_size)
        if graph.position_table:
            table("position_embedding", config.max_position_embeddings)
    queries = graph.heads // ranks * graph.head_size
    keys = ceil(graph.kv_heads / ranks) * graph.head_size
    width = graph.intermediate // ranks
    for index in range(len(config.layers_of_stage(stage))):
        layer = f"transformer.layers.{index}"
        linear(f"{layer}.attention.qkv", queries + 2 * keys, hidden, graph.qkv_bias)
        linear(f"{layer}.attention.dense", hidden, queries, graph.dense_bias)
        linear(f"{layer}.mlp.fc", width * (1 + (graph.mlp == "swiglu")), hidden, graph.mlp_bias)
        if graph.mlp == "gated":
            linear(f"{layer}.mlp.gate", width, hidden, graph.mlp_bias)
        linear(f"{layer}.mlp.proj", hidden, width, graph.mlp_bias)
        norm(f"{layer}.input_layernorm")
        if graph.mlp_norm:
            norm(f"{layer}.{graph.mlp_norm}")
        if graph.qk_norm:
            norm(f"{layer}.attention.q_layernorm", graph.head_size)
            norm(f"{layer}.attention.k_layernorm", graph.head_size)
    if stage == config.mapping.pp_size - 1:
        if graph.final_norm:
            norm("transformer.ln_f")
        linear("lm_head", ceil(config.vocab_size / ranks), hidden, graph.head_bias)
    return shapes
