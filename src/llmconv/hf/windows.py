"""Sliding and local attention windows, as transformers applies them."""

from itertools import islice
from typing import Literal

from pydantic import PositiveInt

from llmconv.errors import InputError
from llmconv.files.documents import Document, Json, parse_as


class _Keys(Document):
    sliding_window: PositiveInt | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    window_size: PositiveInt = 256
    attention_types: list[tuple[list[Literal["global", "local"]], PositiveInt]] | None = None


def layer_windows(config: Json, layers: int, where: str) -> list[int | None]:
    """For each layer, how many keys a query sees, itself included. None means all."""
    model_type = config["model_type"]
    if model_type not in ("gpt_neo", "mistral", "phi3", "qwen2", "qwen3"):
        return [None] * layers
    keys = parse_as(_Keys, config, where)
    window = keys.sliding_window
    if model_type == "gpt_neo":
        window = keys.window_size
        patterns = keys.attention_types or [(["global", "local"], 12)]
        kinds = (
            kind for pattern, times in patterns if pattern for _ in range(times) for kind in pattern
        )
        limited = [kind == "local" for kind in islice(kinds, layers + 1)]
    elif model_type == "phi3":
        limited = ["sliding_window" in config] * layers
    elif model_type != "mistral" and not keys.use_sliding_window:
        limited = [False] * layers
    elif keys.layer_types is not None:
        limited = [kind == "sliding_attention" for kind in keys.layer_types]
    else:
        first = 0 if model_type == "mistral" else keys.max_window_layers
        limited = [layer >= first for layer in range(layers)]
    if len(limited) != layers:
        raise InputError(
            f"{where} does not give one attention type for each of its {layers} layers",
            fix="restore the config.json that came with the model",
        )
    return [window if is_limited else None for is_limited in limited]
