"""A base model with its adapters, and the variants of it that a golden file records."""

import re
from collections.abc import Sequence
from functools import cached_property

import torch

from llmconv.files.documents import Json
from llmconv.hf.adapter import KEY_PREFIX, Adapter
from llmconv.hf.live.loading import load_config
from llmconv.hf.live.streaming import StreamedModel, skeleton
from llmconv.hf.live.structure import live_namer
from llmconv.hf.live.weights import Weights
from llmconv.hf.stored import StoredModel
from llmconv.validate.reference import known_differences
from llmconv.validate.reference.facts import read_facts
from llmconv.validate.reference.weights import Perturbed, Resized, StoredWeights
from llmconv.weights.source import FLOAT_CODES, FLOAT_NAMES

_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save)\b")


class Reference:
    def __init__(
        self, base: StoredModel, config: Json, adapters: Sequence[Adapter], device: str
    ) -> None:
        self.base, self.adapters, self.device = base, adapters, device
        self._where = where = base.config_label
        self.skeleton = skeleton(config, where)
        says_tied = load_config(config, where).tie_word_embeddings
        self.stored = StoredWeights(base, self.skeleton, says_tied)
        self._configs = [config]  # then one for the model after each adapter
        for adapter in adapters:
            self._configs.append(self._resized(self._configs[-1], adapter))
        self.config = self._configs[-1]
        self.facts = read_facts(self.skeleton, load_config(self.config, where), self.stored, where)
        self.adopted = known_differences.adopt(self.skeleton, self.config)

    def _resized(self, config: Json, adapter: Adapter) -> Json:
        """An adapter that adds tokens saves the whole embedding or head, with its new rows."""
        live_name, ends = live_namer(self.skeleton), (self.stored.embedding, self.stored.head)
        for key, info in adapter.weights.tensors.items():
            if _WRAPPERS.sub("", live_name(key.removeprefix(KEY_PREFIX))) in ends:
                size = {"vocab_size": info.rows}
                if isinstance(text := config.get("text_config"), dict):
                    return config | {"text_config": text | size}
                return config | size
        return config

    @cached_property
    def exact(self) -> StreamedModel:
        """float32, with the last adapter unmerged. Any earlier ones make up its base."""
        if not self.adapters:
            return self._plain(self.config, self.stored)
        from llmconv.validate.reference.adapters import PeftMerged, attach

        weights: Weights = self.stored
        tied, model = self.stored.tied, None
        for adapter, config in zip(self.adapters, self._configs[1:], strict=True):
            if model is not None:
                weights = PeftMerged(model)
                tied = tied and _ends_are_equal(self.stored, model, weights)
            model = StreamedModel(config, self._where, weights, tied)
            known_differences.adopt(model.module, config)
            attach(model, adapter)
            model.stream(self.device)
        assert model is not None
        return model

    @cached_property
    def merged(self) -> Weights:
        if not self.adapters:
            return self.stored
        from llmconv.validate.reference.adapters import PeftMerged

        return PeftMerged(self.exact)

    @property
    def bare(self) -> Weights:
        if self.facts.vocab_size == self.skeleton.get_input_embeddings().num_embeddings:
            return self.stored
        return Resized(
            self.stored, self.merged, self.exact.module.config.get_text_config().vocab_size
        )

    def without_adapters(self, dtype: str = "float32") -> StreamedModel:
        if not self.rounding_changes_base(dtype):
            return self._plain(self.config, self.bare)
        return self._plain(*known_differences.as_stored(self.config, self.bare, dtype))

    def rounding_changes(self, dtype: str) -> bool:
        return dtype != "float32" and (bool(self.adapters) or self.rounding_changes_base(dtype))

    def rounding_changes_base(self, dtype: str) -> bool:
        dtypes = {
            info.dtype for info in self.base.files.tensors.values() if info.dtype in FLOAT_NAMES
        }
        folded = known_differences.has_folded_weights(self.config)
        return dtype != "float32" and (folded or dtypes != {FLOAT_CODES[dtype]})

    def with_weights(self, dtype: str) -> StreamedModel:
        if not self.rounding_changes(dtype):
            return self.exact
        return self._plain(*known_differences.as_stored(self.config, self.merged, dtype))

    def perturbed(self) -> StreamedModel:
        return self._plain(self.config, Perturbed(self.merged))

    def computed_in(self, dtype: str, fused: bool = False) -> StreamedModel:
        model = StreamedModel(self.config, self._where, self.merged, False, dtype, fused)
        model.stream(self.device)
        return model

    def _plain(self, config: Json, weights: Weights) -> StreamedModel:
        model = StreamedModel(config, self._where, weights, tied=False)
        known_differences.adopt(model.module, config)
        model.stream(self.device)
        return model


def _ends_are_equal(base: StoredWeights, model: StreamedModel, weights: Weights) -> bool:
    names = [base.embedding, base.head]
    return torch.equal(*(weights.load(name, model.shapes[name]) for name in names))
