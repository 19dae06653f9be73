"""A checkpoint as the subject, run by the CPU executor."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from torch import Tensor

from llmconv.errors import InputError
from llmconv.events import task
from llmconv.files.folders import Folder
from llmconv.hf.names import layer_of
from llmconv.trtllm.checkpoint import check_tensors, open_checkpoint
from llmconv.trtllm.classes import unmodelled
from llmconv.trtllm.config import CheckpointConfig
from llmconv.validate.executor.mlp import ACTIVATIONS
from llmconv.validate.executor.model import Executor
from llmconv.validate.executor.positions import SCALING_TYPES
from llmconv.validate.golden.facts import ModelFacts, check_config_fits
from llmconv.validate.golden.file import PROBE_COLUMNS, Golden
from llmconv.validate.golden.trace import batches
from llmconv.validate.subjects.base import Subject, SubjectOutput, recorder_for
from llmconv.weights.floats import effective_precision
from llmconv.weights.source import Array

_POSITION_TYPES = (
    "learned_absolute",
    "rope_gpt_neox",
    "rope_gptj",
    "long_rope",
    "alibi",
    "alibi_with_scale",
)


class CheckpointSubject(Subject):
    kind = "checkpoint"
    config: CheckpointConfig

    def __init__(self, folder: Folder) -> None:
        self._checkpoint = checkpoint = open_checkpoint(folder)
        self.folder, self.manifest, self.config = folder, checkpoint.manifest, checkpoint.config
        if part := unmodelled(self.config) or self._beyond_the_executor():
            raise InputError(
                f"{folder.label} uses {part}, which the CPU executor cannot run",
                fix="build it, and validate the engine with --engine-dir",
            )
        check_tensors(checkpoint)
        self.windows, self.dtype = self.config.windows, self.config.dtype
        self.ignored_tensors = tuple(checkpoint.ignored_tensors())
        found = {effective_precision(source) for source in checkpoint.ranks}
        self.precision = found.pop() if len(found) == 1 else self.config.dtype

    def check_fits(self, facts: ModelFacts) -> None:
        check_config_fits(facts, self.config, self.folder.label)

    def run(self, golden: Golden) -> SubjectOutput:
        prompts, recorder = golden.rows.prompts, recorder_for(golden)
        executor = Executor(
            self.config, self._checkpoint.graph, self._checkpoint.ranks, self.windows
        )
        groups = list(batches([len(prompt.fed) for prompt in prompts]))
        sites = 1 + 2 * self.config.num_hidden_layers
        with task("checkpoint: running on the CPU", len(groups) * sites) as advance:
            for batch in groups:

                def observe(site: int, states: Tensor, batch: list[int] = batch) -> None:
                    parts = states.split([len(prompts[index].fed) for index in batch])
                    for index, part in zip(batch, parts, strict=True):
                        recorder.add_hidden(site, index, part.numpy())
                    advance(1)

                outputs = executor.run([prompts[index] for index in batch], observe)
                for index, logits in zip(batch, outputs, strict=True):
                    recorder.add_logits(index, prompts[index].scored.start, logits.numpy())
        lengths = [len(prompt.ids) for prompt in prompts]
        return SubjectOutput(
            recorder.trace(), "the CPU", lengths, probed=self._find_probed_rows(golden)
        )

    def _beyond_the_executor(self) -> str | None:
        config, graph = self.config, self._checkpoint.graph
        if graph.mlp != "swiglu" and config.hidden_act not in ACTIVATIONS:
            return f"the activation {config.hidden_act}"
        if config.position_embedding_type not in _POSITION_TYPES:
            return f"the position type {config.position_embedding_type}"
        if config.scaling_type not in SCALING_TYPES:
            return f"the rotary scaling {config.scaling_type}"
        lists = (config.longrope_scaling_short_factors, config.longrope_scaling_long_factors)
        fitting = all(len(factors or ()) == graph.rotary_dim // 2 for factors in lists)
        return (
            "long_rope without its factors"
            if config.position_embedding_type == "long_rope" and not fitting
            else None
        )

    def _find_probed_rows(self, golden: Golden) -> list[Array]:
        """Conversion only moves rows within a layer, so each is found by its values."""
        matrices = lru_cache(maxsize=1)(lambda part: list(self._matrices(part)))
        found = []
        for probe, values in zip(golden.description.probes, golden.probe_values, strict=True):
            layer, is_head = (
                layer_of(probe.tensor),
                probe.tensor.startswith(("lm_head", "embed_out")),
            )
            part = layer if layer is not None else "lm_head" if is_head else "_embedding"
            fitting = [rows for width, rows in matrices(part) if width == probe.width]
            before, after = values[:, : len(probe.rows), : min(probe.width, PROBE_COLUMNS)]
            candidates = np.concatenate(fitting) if fitting else np.zeros_like(before)
            found.append(
                np.stack([_nearest(candidates, *ends) for ends in zip(before, after, strict=True)])
            )
        return found

    def _matrices(self, part: int | str) -> Iterator[tuple[int, Array]]:
        """The width and the leading columns of each whole matrix in a layer, or outside them."""
        config, tp = self.config, self.config.mapping.tp_size
        for stage in range(config.mapping.pp_size):
            sources, layers = (
                self._checkpoint.ranks[stage * tp : (stage + 1) * tp],
                config.layers_of_stage(stage),
            )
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
