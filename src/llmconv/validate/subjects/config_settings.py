"""The settings that TensorRT-LLM takes from a checkpoint's or an engine's config."""

import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.classes import class_of, graph_of
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import Graph
from llmconv.validate.executor.positions import (
    alibi_slopes,
    beyond_the_executor,
    config_of_layer,
    rotary_table,
)
from llmconv.validate.golden.facts import RotaryTable
from llmconv.validate.judge.settings import Settings
from llmconv.weights.source import TensorSource
from llmconv.weights.torch_io import read_tensor


def settings_of(
    config: CheckpointConfig, windows: list[int] | None, ranks: Sequence[TensorSource] = ()
) -> Settings | None:
    if class_of(config) is None or beyond_the_executor(config, graph := graph_of(config)):
        return None
    longest, is_long_rope = config.max_position_embeddings, config.is_long_rope

    def table(layer: int, prompt_length: int) -> RotaryTable:
        own = config_of_layer(config, graph, layer)
        frequencies, magnitude = rotary_table(own, graph.rotary_dim, prompt_length)
        return RotaryTable(frequencies=frequencies.tolist(), magnitude=magnitude)

    layers = config.num_hidden_layers if graph.rotary_dim else 0
    epsilons = {graph.attention_epsilon}
    epsilons |= {graph.mlp_epsilon} if graph.mlp_norm else set()
    epsilons |= {graph.final_epsilon} if graph.final_norm else set()
    # NVIDIA's converters state no length for ALiBi, which has no table that could end.
    is_stated = "max_position_embeddings" in config.model_fields_set
    is_unbounded = config.position_embedding_type.startswith("alibi") and not is_stated
    return Settings(
        positions=sys.maxsize if is_unbounded else longest,
        windows=windows,
        rotary_tables=[(table(layer, 1), table(layer, longest)) for layer in range(layers)],
        rotary_names=(config.position_embedding_type, config.rotary_base, config.scaling_type),
        longrope_length=config.original_max_position_embeddings if is_long_rope else None,
        norm_epsilons=sorted(epsilons),
        caps=graph.caps,
        contradictions=tuple(_contradictions(config, graph, ranks)),
    )


def _contradictions(
    config: CheckpointConfig, graph: Graph, ranks: Sequence[TensorSource]
) -> Iterator[str]:
    base = graph.kernel_rotary_base
    if base and graph.rotary_dim and not math.isclose(base, config.rotary_base):
        yield f"the kernel's rotary base is {base:g}, but the table's is {config.rotary_base:g}"
    # NVIDIA's older converters store tables, which then replace those that the config implies.
    for rank, source in enumerate(ranks):
        for name in source.tensors:
            implied = _implied_table(config, graph, name.rpartition(".")[2], rank)
            if implied is not None:
                values, tolerance = implied
                stored = read_tensor(source, name).float().flatten()
                if stored.shape != values.shape or not ((stored - values).abs() <= tolerance).all():
                    yield f"{name} on rank {rank} is not the table that the config implies"


def quantization_contradictions(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield each scale that a rank lacks, or that two places state differently."""
    settings = checkpoint.config.quantization
    for rank, source in enumerate(checkpoint.ranks if settings.is_on else ()):
        for name in checkpoint.expected_tensors(rank):
            apart = [name.replace(".kv_cache_", f".{part}_cache_") for part in "kv"]
            if name not in source.tensors:
                yield f"pre_quant_scale is true, but rank {rank} lacks {name}"
                break
            if name not in apart and all(other in source.tensors for other in apart):
                larger = torch.maximum(*(read_tensor(source, other) for other in apart))
                if not torch.allclose(larger, read_tensor(source, name), atol=0):
                    yield f"{name} on rank {rank} is not the larger of K's scale and V's"
        for name in (name for name in source.tensors if name.endswith(".clamp_val")):
            stored = read_tensor(source, name).flatten().tolist()
            if settings.clamp_val and not np.allclose(stored, settings.clamp_val):
                yield f"{name} on rank {rank} is not the config's clamp_val"


def _implied_table(
    config: CheckpointConfig, graph: Graph, name: str, rank: int
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the flattened table that the config implies for `name`, and its tolerances."""
    if name == "alibi_slopes":
        tp_size = config.mapping.tp_size
        slopes = alibi_slopes(config, graph).chunk(tp_size)[rank % tp_size]
        return slopes, slopes * 2**-8  # it may be stored in bfloat16
    is_rotary = name in ("rotary_inv_freq", "embed_positions_for_gpt_attention")
    if not is_rotary or not graph.rotary_dim or config.is_long_rope:
        return None
    frequencies, magnitude = rotary_table(config, graph.rotary_dim, 1)
    if name == "rotary_inv_freq":
        return frequencies, frequencies * 1e-5
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    table = magnitude * torch.stack([angles.cos(), angles.sin()], dim=-1)
    return table.flatten(), 1e-5 + 1e-6 * angles.flatten().repeat_interleave(2)
