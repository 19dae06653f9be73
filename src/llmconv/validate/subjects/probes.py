"""Finds a golden file's probes (sampled rows of adapted weights) in a checkpoint.

A probe does not record its tensor's role. But conversion only moves rows within a layer, so each
row can be found by its values.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from llmconv.hf.names import layer_of
from llmconv.trtllm.checkpoint import Checkpoint
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.weights import PROBE_COLUMNS
from llmconv.weights.dtypes import Array


def find_probed_rows(checkpoint: Checkpoint, golden: Golden) -> list[Array]:
    matrices = lru_cache(maxsize=1)(lambda part: list(_matrices(checkpoint, part)))
    found = []
    for probe in golden.probes:
        layer = layer_of(probe.tensor)
        table = "lm_head" if probe.tensor.startswith(("lm_head", "embed_out")) else "_embedding"
        part = table if layer is None else layer
        fitting = [rows for width, rows in matrices(part) if width == probe.width]
        before, after = probe.before, probe.after
        candidates = np.concatenate(fitting) if fitting else np.zeros_like(before)
        found.append(
            np.stack([_nearest(candidates, *ends) for ends in zip(before, after, strict=True)])
        )
    return found


def _matrices(checkpoint: Checkpoint, part: int | str) -> Iterator[tuple[int, Array]]:
    """Yield the width and the first columns of each matrix in a layer or a named table."""
    config, tp = checkpoint.config, checkpoint.config.mapping.tp_size
    for stage in range(config.mapping.pp_size):
        sources = checkpoint.ranks[stage * tp : (stage + 1) * tp]
        layers = config.layers_of_stage(stage)
        marker = part if isinstance(part, str) else f".layers.{part - layers.start}."
        for name, info in sources[0].tensors.items():
            if marker not in name or len(info.shape) != 2:
                continue
            shards = [
                np.concatenate(
                    [
                        source.read_float32(name, rows)[:, :PROBE_COLUMNS].copy()
                        for rows in info.blocks()
                    ]
                )
                for source in sources
            ]
            split_table = "_embedding" in name and info.columns < config.hidden_size
            if split_table or ".dense." in name or ".proj." in name:
                yield info.columns * tp, np.concatenate(shards, axis=1)[:, :PROBE_COLUMNS]
            else:
                yield info.columns, np.concatenate(shards)


def _nearest(candidates: Array, before: Array, after: Array) -> Array:
    ends = (before, (before + after) / 2, after)
    distances = np.min([np.square(candidates - end).sum(axis=1) for end in ends], axis=0)
    return np.asarray(candidates[np.nan_to_num(distances, nan=np.inf).argmin()])
