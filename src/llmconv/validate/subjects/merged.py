"""A merged folder as the subject, run by transformers in float32."""

import numpy as np
from torch import Tensor

from llmconv.files.folders import Folder
from llmconv.hf.live.structure import live_namer, transposed_weights
from llmconv.hf.stored import open_stored_model
from llmconv.store.manifest import read_manifest
from llmconv.validate.golden.facts import ModelFacts, check_model_fits
from llmconv.validate.golden.file import PROBE_COLUMNS, Golden, Probe
from llmconv.validate.reference.known_differences import exact_alibi
from llmconv.validate.reference.passes import decode, score
from llmconv.validate.reference.variants import Reference
from llmconv.validate.subjects.base import Subject, SubjectOutput, recorder_for
from llmconv.weights.floats import effective_precision
from llmconv.weights.source import Array


class MergedSubject(Subject):
    kind = "merged"

    def __init__(self, folder: Folder, device: str = "cpu") -> None:
        stored = open_stored_model(folder)
        stored.files.fetch()
        # The config goes in untranslated, so that it is read as the user's own transformers does.
        self._model = Reference(stored, stored.config, [], device)
        self._live_name = live_namer(self._model.skeleton)
        self.folder, self.manifest = folder, read_manifest(folder)
        self.dtype, self.precision = self._model.facts.dtype, effective_precision(stored.files)

    def check_fits(self, facts: ModelFacts) -> None:
        check_model_fits(facts, self._model.facts, self.folder.label)

    def run(self, golden: Golden) -> SubjectOutput:
        prompts, recorder, edge = (
            golden.rows.prompts,
            recorder_for(golden),
            golden.facts.longrope_length,
        )
        model = self._model.with_weights(self.precision)

        def follow(index: int, step: int, logits: Tensor) -> int:
            if step:
                recorder.add_logits(index, len(prompts[index].ids) - 1 + step, logits[None].numpy())
            return prompts[index].continuation[step]

        with exact_alibi(self._model.config):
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
        return SubjectOutput(
            recorder.trace(),
            "the CPU" if self._model.device == "cpu" else "the GPU",
            [len(prompt.ids) for prompt in prompts],
            probed=[self._probed_rows(probe) for probe in golden.description.probes],
        )

    def _probed_rows(self, probe: Probe) -> Array:
        skeleton, weights = self._model.skeleton, self._model.base.files
        live_name = self._live_name(probe.tensor)
        name = self._model.stored.stored_names[live_name]
        if live_name in transposed_weights(skeleton):
            leading = weights.read_float32(name, range(min(probe.width, PROBE_COLUMNS)))
            return leading.T[probe.rows]
        rows = [weights.read_float32(name, range(row, row + 1)) for row in probe.rows]
        return np.concatenate(rows)[:, :PROBE_COLUMNS]
