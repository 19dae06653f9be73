"""The tensors that TensorRT-LLM's loader requires of each rank."""

from math import ceil

from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import Experts, Graph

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

    def norm(name: str, *shape: int) -> None:
        shapes[f"{name}.weight"] = shape or (hidden,)
        if graph.has_norm_bias:
            shapes[f"{name}.bias"] = shape or (hidden,)

    def table(name: str, rows: int) -> None:
        shape = [rows, hidden]
        if (axis := graph.embedding_split) is not None:
            shape[axis] = ceil(shape[axis] / ranks)
        shapes[f"transformer.{name}.weight"] = tuple(shape)

    def mlp(name: str) -> None:
        width = graph.intermediate // ranks
        linear(f"{name}.fc", 2 * width if graph.mlp == "swiglu" else width, hidden, graph.mlp_bias)
        if graph.mlp == "gated":
            linear(f"{name}.gate", width, hidden, graph.mlp_bias)
        linear(f"{name}.proj", hidden, width, graph.mlp_bias)

    def mixture(name: str, experts: Experts) -> None:
        count = experts.count // config.mapping.expert_groups
        width = graph.intermediate // config.mapping.expert_slices
        linear(f"{name}.router", experts.count, hidden, bias=False)
        shapes[f"{name}.fc.weight"] = (count, 2 * width, hidden)
        shapes[f"{name}.proj.weight"] = (count, hidden, width)
        if width := experts.shared_width // ranks:
            linear(f"{name}.shared_expert.fc", 2 * width, hidden, bias=False)
            linear(f"{name}.shared_expert.proj", hidden, width, bias=False)
            linear(f"{name}.shared_expert_gate", 1, hidden, bias=False)

    if stage == 0:
        if graph.embedding_norm:
            norm("transformer.ln_embed")
        table("vocab_embedding", config.vocab_size)
        if graph.position_table:
            table("position_embedding", config.max_position_embeddings)
    queries = graph.heads // ranks * graph.head_size
    keys = ceil(graph.kv_heads / ranks) * graph.head_size
    for index in range(len(config.layers_of_stage(stage))):
        layer = f"transformer.layers.{index}"
        linear(f"{layer}.attention.qkv", queries + 2 * keys, hidden, graph.qkv_bias)
        linear(f"{layer}.attention.dense", hidden, queries, graph.dense_bias)
        if graph.experts:
            mixture(f"{layer}.mlp", graph.experts)
        else:
            mlp(f"{layer}.mlp")
        for name in ("input_layernorm", *graph.norms_after_attention):
            norm(f"{layer}.{name}")
        for name, rows in (("q", queries), ("k", keys)) if graph.qk_norm else ():
            heads = [rows // graph.head_size] if graph.qk_norm_by_head else []
            norm(f"{layer}.attention.{name}_layernorm", *heads, graph.head_size)
    if stage == config.mapping.pp_size - 1:
        if graph.final_norm:
            norm("transformer.ln_f")
        linear("lm_head", ceil(config.vocab_size / ranks), hidden, graph.head_bias)
    return shapes
