"""Rotary tables and ALiBi slopes, as TensorRT-LLM computes them from a checkpoint's config."""

import math

import torch

from llmconv.files.documents import Json
from llmconv.trtllm.config import CheckpointConfig
from llmconv.trtllm.graph import Graph
from llmconv.validate.golden.trace import Prompt

_SCALING_TYPES = (None, "linear", "llama3", "yarn")
_POSITION_TYPES = (
    "learned_absolute", "rope_gpt_neox", "rope_gptj", "long_rope", "alibi", "alibi_with_scale",
)  # fmt: skip


def beyond_the_executor(config: CheckpointConfig, graph: Graph) -> str | None:
    """Return the position setting that the executor cannot compute, if there is one."""
    if config.position_embedding_type not in _POSITION_TYPES:
        return f"the position type {config.position_embedding_type}"
    if config.scaling_type not in _SCALING_TYPES:
        return f"the rotary scaling {config.scaling_type}"
    lists = (config.longrope_scaling_short_factors, config.longrope_scaling_long_factors)
    if config.is_long_rope and any(len(each or ()) != graph.rotary_dim // 2 for each in lists):
        return "long_rope without its factors"
    return None


def of(prompt: Prompt) -> torch.Tensor:
    """Return the position of each token that is fed."""
    return torch.arange(len(prompt.fed))


def config_of_layer(config: CheckpointConfig, graph: Graph, layer: int) -> CheckpointConfig:
    """Return the config with this layer's own rotary settings."""
    if (layer + 1) % graph.global_layer_period == 0:
        return config
    return config.model_copy(
        update={"rotary_base": graph.local_rotary_base, "rotary_scaling": None}
    )


def rotate(x: torch.Tensor, prompt: Prompt, config: CheckpointConfig, graph: Graph) -> torch.Tensor:
    """Turn pairs of channels by position * frequency. x is [tokens, heads, head size]."""
    channels = graph.rotary_dim
    if not channels:
        return x
    frequencies, magnitude = rotary_table(config, channels, len(prompt.ids))
    angles = of(prompt)[:, None, None].float() * frequencies
    cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
    if config.position_embedding_type == "rope_gptj":
        first, second = slice(0, channels, 2), slice(1, channels, 2)
    else:
        first, second = slice(0, channels // 2), slice(channels // 2, channels)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated


def alibi_slopes(config: CheckpointConfig, graph: Graph) -> torch.Tensor:
    """Return a slope for each head of the whole model, or zeros without ALiBi."""
    if not config.position_embedding_type.startswith("alibi"):
        return torch.zeros(graph.heads)
    power, most = 2 ** int(math.log2(graph.heads)), graph.alibi_bias_max
    exponents = [
        most * (head + 1 if head < power else head - power + 0.5) / power
        for head in range(graph.heads)
    ]
    scale = graph.head_size**-0.5 if config.position_embedding_type == "alibi_with_scale" else 1
    return torch.tensor([scale * 2**-exponent for exponent in exponents])


def rotary_table(
    config: CheckpointConfig, channels: int, prompt_length: int
) -> tuple[torch.Tensor, float]:
    """Return each channel pair's angle per position, and the factor on the cosines and sines."""
    periods = config.rotary_base ** (torch.arange(0, channels, 2).float() / channels)
    plain, scaling = 1 / periods, config.rotary_scaling or {}
    if config.is_long_rope:
        original = config.original_max_position_embeddings
        long = prompt_length > original
        factors = (
            config.longrope_scaling_long_factors if long else config.longrope_scaling_short_factors
        )
        stretch = max(config.max_position_embeddings / original, 1)
        magnitude = math.sqrt(1 + math.log(stretch) / math.log(original))
        return 1 / (periods * torch.tensor(factors)), magnitude
    match config.scaling_type:
        case "linear":
            return plain / scaling.get("factor", 1), 1
        case "llama3":
            low, high = scaling.get("low_freq_factor", 1), scaling.get("high_freq_factor", 4)
            turns = scaling.get("original_max_position_embeddings", 8192) * plain / (2 * math.pi)
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return kept * plain + (1 - kept) * plain / scaling.get("factor", 8), 1
        case "yarn":
            return _yarn(plain, config.rotary_base, scaling)
    return plain, 1


def _yarn(plain: torch.Tensor, base: float, scaling: Json) -> tuple[torch.Tensor, float]:
    channels, factor = 2 * len(plain), scaling.get("factor", 1)
    original = scaling.get("original_max_position_embeddings", 4096)

    def channel_with(turns: float) -> float:
        return channels * math.log(original / (2 * math.pi * turns)) / (2 * math.log(base))

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    low = max(math.floor(channel_with(scaling.get("beta_fast", 32))), 0)
    high = min(math.ceil(channel_with(scaling.get("beta_slow", 1))), channels - 1)
    slowed = ((torch.arange(len(plain)) - low) / (high - low or 0.001)).clamp(0, 1)
    magnitude = gain(scaling.get("mscale", 1)) / gain(scaling.get("mscale_all_dim", 0))
    return (1 - slowed) * plain + slowed * plain / factor, magnitude
