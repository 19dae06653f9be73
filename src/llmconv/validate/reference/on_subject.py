"""The reference's architecture, run by transformers on a subject's own weights.

A golden file has no weights, but it has the reference's config. With the same weights in both
programs, any difference between their outputs comes from a setting, and none from quantization.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from llmconv.files.documents import Json
from llmconv.hf.live.experts import matrices_in, transposed_stacks
from llmconv.hf.live.loading import quietly, readable_config
from llmconv.hf.live.streaming import StreamedModel, skeleton
from llmconv.hf.live.structure import live_namer, stored_shapes, transposed_weights
from llmconv.hf.live.weights import Weights
from llmconv.validate.golden.facts import ModelFacts
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.trace import Trace
from llmconv.validate.reference.known_differences import adds_one, exact_alibi, use_tanh_gelu
from llmconv.validate.reference.passes import score
from llmconv.validate.reference.routing import Routing
from llmconv.validate.stored.rows import Pairing
from llmconv.weights.source import TensorInfo

_WHERE = "the config in the golden file"


def run_on_subjects_weights(golden: Golden, config: Json, pairings: Sequence[Pairing]) -> Trace:
    facts, recorder = golden.facts, golden.recorder()
    is_folded = any(p.reference and p.reference.entry.origin == "folded" for p in pairings)
    if facts.fold == "projections" and is_folded:
        config = config | {"word_embed_proj_dim": None}
    with quietly(), exact_alibi(config):
        module = skeleton(readable_config(config, _WHERE), _WHERE)
        if facts.adopts_tanh_gelu:
            use_tanh_gelu(module)
        model = StreamedModel(module, _SubjectsWeights(module, facts, pairings)).stream("cpu")
        routing = Routing(golden.routing) if golden.routing else None
        score(model, recorder, facts.longrope_length, "reference: with the same weights", routing)
    return recorder.trace()


class _SubjectsWeights(Weights):
    """Reads each of the reference's rows from the stored row that is paired with it."""

    def __init__(self, module: Any, facts: ModelFacts, pairings: Sequence[Pairing]) -> None:
        self._facts, self._shapes = facts, stored_shapes(module)
        self._transposed, live_name = transposed_weights(module), live_namer(module)
        self._transposed_stacks = transposed_stacks(module)
        self._whole = lru_cache(maxsize=1)(self._read_transposed)
        self._pairings: dict[str, list[Pairing]] = defaultdict(list)
        for pairing in pairings:
            if pairing.reference:
                (name,) = matrices_in(live_name(pairing.reference.entry.name), ())
                self._pairings[name].append(pairing)

    def read(self, name: str, rows: range) -> torch.Tensor:
        if name in self._transposed:
            return self._whole(name)[rows.start : rows.stop].clone()
        block = torch.zeros(len(rows), TensorInfo("F32", self._shapes[name]).columns)
        matrices = matrices_in(name, self._shapes[name], transposed=name in self._transposed_stacks)
        for matrix, part in matrices.items():
            self._fill(block, matrix, rows.start - part.rows.start)
        return block

    def _read_transposed(self, name: str) -> torch.Tensor:
        return self._fill(torch.zeros(self._shapes[name][::-1]), name, 0).T

    def _fill(self, block: torch.Tensor, matrix: str, first_row: int) -> torch.Tensor:
        for pairing in self._pairings[matrix]:
            assert pairing.reference is not None
            places = np.asarray(pairing.reference_rows) - first_row
            if (held := (places >= 0) & (places < len(block))).any():
                values = pairing.stored.read(pairing.rows[held]) / pairing.factor
                is_folded = pairing.reference.entry.origin == "folded"
                has_one = is_folded and adds_one(self._facts, matrix)
                block[torch.from_numpy(places[held])] = values - 1 if has_one else values
        return block
