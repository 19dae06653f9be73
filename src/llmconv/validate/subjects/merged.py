"""A merged folder as the subject, run by transformers in float32."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from llmconv.files.folders import Folder
from llmconv.hf.model import open_model, tie_stored_copy
from llmconv.hf.naming import is_conv1d, match_name
from llmconv.store.manifest import read_manifest
from llmconv.validate.golden.facts import Facts, check_model_fits
from llmconv.validate.golden.file import PROBE_COLUMNS, Golden, Probe
from llmconv.validate.reference.facts import facts_of
from llmconv.validate.reference.known_differences import exact_alibi
from llmconv.validate.reference.passes import decode, score
from llmconv.validate.reference.variants import Reference
from llmconv.validate.subjects.base import Outcome, Subject, recorder_for
from llmconv.weights.floats import effective_precision
from llmconv.weights.source import FLOAT_NAMES, main_dtype

if TYPE_CHECKING:
    from torch import Tensor

    from llmconv.weights.source import Array

_OLD_ROPE_KEYS = (
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "rotary_pct",
    "rotary_emb_base",
)


class MergedSubject(Subject):
    kind = "merged"

    def __init__(self, folder: Folder, device: str = "cpu") -> None:
        model = open_model(folder)
        model.fetch()
        self.model, self._device = tie_stored_copy(model), device
        self.folder, self.manifest = folder, read_manifest(folder)
        self.dtype = FLOAT_NAMES[main_dtype(model.weights.tensors)]
        self.precision = effective_precision(model.weights)
        # Keys that only our reader adds would hide what the user's own transformers makes of it.
        stored = folder.json("config.json")
        self._config = {
            k: v for k, v in model.config.items() if k in stored or k not in _OLD_ROPE_KEYS
        }

    def check_fits(self, facts: Facts) -> None:
        check_model_fits(facts, facts_of(self.model, self._config), self.folder.label)

    def run(self, golden: Golden) -> Outcome:
        prompts, recorder, edge = (
            golden.rows.prompts,
            recorder_for(golden),
            golden.facts.longrope_length,
        )
        model = Reference(self.model, [], [self._config], self._device).with_weights(self.precision)

        def follow(index: int, step: int, logits: Tensor) -> int:
            if step:
                recorder.add_logits(index, len(prompts[index].ids) - 1 + step, logits[None].numpy())
            return prompts[index].continuation[step]

        with exact_alibi(self._config):
            score(model, recorder, edge, "merged folder: prompts")
            steps = [len(prompt.continuation) for prompt in prompts]
            decode(
                model,
                [prompt.ids for prompt in prompts],
                steps,
                follow,
                edge,
                "merged folder: decoding",
            )
        return Outcome(
            recorder.trace(),
            "the CPU" if self._device == "cpu" else "the GPU",
            [len(prompt.ids) for prompt in prompts],
            probed=[self._probed_rows(probe) for probe in golden.description.probes],
        )

    def _probed_rows(self, probe: Probe) -> Array:
        weights = self.model.weights
        name = match_name(probe.tensor, weights.tensors) or probe.tensor
        if is_conv1d(name.removesuffix(".weight"), self.model.model_type):
            leading = weights.read_float32(name, range(min(probe.width, PROBE_COLUMNS)))
            return leading.T[probe.rows]
        rows = [weights.read_float32(name, range(row, row + 1)) for row in probe.rows]
        return np.concatenate(rows)[:, :PROBE_COLUMNS]
