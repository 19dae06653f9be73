"""Spot-check that a checkpoint was converted from a given model. This is not a validation."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from llmconv.convert.plan import plan_checkpoint
from llmconv.errors import InputError
from llmconv.events import Silent, listening
from llmconv.hf.model import Model
from llmconv.options import ConvertOptions
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.trtllm.config import CheckpointConfig
from llmconv.weights.dtypes import FLOAT_NAMES, Array
from llmconv.weights.plan import read_spans
from llmconv.weights.source import TensorSource

if TYPE_CHECKING:
    from llmconv.validate.stored.decoded import Decoded

_SAMPLED_ROWS = 4
# Models with the same weights are known to differ in these.
_SETTINGS = ("rotary_base", "scaling_type")


def layout_of(config: CheckpointConfig) -> ConvertOptions:
    return ConvertOptions(
        dtype=config.dtype,
        tp_size=config.mapping.tp_size,
        pp_size=config.mapping.pp_size,
        use_parallel_embedding=config.use_parallel_embedding,
        embedding_sharding_dim=config.embedding_sharding_dim,
    )


def first_difference(checkpoint: Checkpoint, model: Model, only: str = "") -> str | None:
    """Describe the first difference between the checkpoint and the model, or return None.

    By default, compare the rotary settings and a few rows of each tensor. With `only`, compare
    every row of that one tensor of the model.
    """
    from llmconv.weights.floats import widen

    try:
        with listening(Silent()):
            plan = plan_checkpoint(model, model, layout_of(checkpoint.config))
    except InputError:
        return "the layout"
    config = CheckpointConfig.model_validate(plan.config)
    for setting in () if only else _SETTINGS:
        if getattr(config, setting) != getattr(checkpoint.config, setting):
            return f"the {setting}"
    source, found_one = plan.source(model.weights), False
    for rank, file in enumerate(plan.files):
        codes = None if only else cache(partial(_decoded, checkpoint, rank))
        for name, tensor in file.tensors.items():
            if only and not any(only in span.tensor for span in tensor.spans):
                continue
            info, found_one = tensor.info, True
            step = max(1, info.rows // _SAMPLED_ROWS)
            samples = (range(row, row + 1) for row in range(step - 1, info.rows, step))
            for rows in info.blocks() if only or len(info.shape) == 1 else samples:
                values = widen(read_spans(tensor, source, rows), info.dtype)
                if not _holds(checkpoint.ranks[rank], codes, name, rows, values):
                    return name
    return None if found_one else only


def _holds(
    rank: TensorSource, codes: "Callable[[], Decoded] | None", name: str, rows: range, values: Array
) -> bool:
    """Return whether the rank stores `values` in these rows. Without `codes`, only floats match."""
    import numpy as np

    stored = rank.tensors.get(name)
    if stored is None:
        return False
    if stored.dtype not in FLOAT_NAMES:
        return codes is not None and _are_rounded_from(codes(), name, rows, values)
    if rows.stop > stored.rows or stored.columns != values.shape[1]:
        return False
    found = rank.read_float32(name, rows).reshape(values.shape)
    return np.allclose(found, values, rtol=2**-20, atol=0)


def _decoded(checkpoint: Checkpoint, rank: int) -> "Decoded":
    """Return a decoder of the rank's quantized weights. Only this case needs torch."""
    from llmconv.validate.stored.trtllm import decoded_rank

    return decoded_rank(checkpoint, rank)


def _are_rounded_from(codes: "Decoded", name: str, rows: range, values: Array) -> bool:
    import torch

    module = name.removesuffix(".weight")
    if name not in codes.matrices or codes.tensors[name].shape[1:] != values.shape[1:]:
        return False
    weights = torch.tensor(values)
    steps, share = (1.5, 0.35) if codes.scheme.group_size else (0.5, 0.02)  # GPTQ shifts and clips
    allowed = steps * codes.steps(module, weights, rows) + share * weights.abs()
    return bool(((codes.decode(module, rows) - weights).abs() <= allowed + 1e-7).all())
