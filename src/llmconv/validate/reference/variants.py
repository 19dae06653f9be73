"""A base model with its adapters, and the variants of it that a golden file records."""

from collections.abc import Sequence
from functools import cached_property

import torch

from llmconv.files.documents import Json
from llmconv.hf.adapter import Adapter
from llmconv.hf.live.streaming import StreamedModel
from llmconv.hf.live.weights import Weights
from llmconv.hf.model import Model
from llmconv.hf.naming import match_name
from llmconv.validate.reference import known_differences
from llmconv.validate.reference.weights import Nudged, Resized, StoredWeights
from llmconv.weights.source import FLOAT_CODES


class Reference:
    """`configs` has the base's config, then that of the model after each adapter."""

    def __init__(
        self, base: Model, adapters: Sequence[Adapter], configs: Sequence[Json], device: str
    ) -> None:
        self.base, self.adapters, self.device = base, adapters, device
        self._configs, self.config = configs, configs[-1]
        self._where = base.config_label
        self.stored = StoredWeights(base)
        bare = StreamedModel(configs[0], self._where, self.stored, base.head_is_embedding)
        self.stored.check(bare.shapes)
        self.adopted = known_differences.adopt(bare.module, self.config)

    @cached_property
    def exact(self) -> StreamedModel:
        """float32, with the last adapter unmerged. Any earlier ones make up its base."""
        if not self.adapters:
            return self._plain(self.config, self.stored)
        from llmconv.validate.reference.adapters import PeftMerged, attach

        weights: Weights = self.stored
        tied, model = self.base.head_is_embedding, None
        for adapter, config in zip(self.adapters, self._configs[1:], strict=True):
            if model is not None:
                weights = PeftMerged(model)
                tied = tied and _ends_are_equal(self.base, model, weights)
            model = StreamedModel(config, self._where, weights, tied)
            known_differences.adopt(model.module, config)
            attach(model, adapter, self.base.model_type)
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
        if self.config == self._configs[0]:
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
        dtypes = {info.dtype for info in self.base.weights.tensors.values()}
        folded = known_differences.has_folded_weights(self.config)
        return dtype != "float32" and (folded or dtypes != {FLOAT_CODES[dtype]})

    def with_weights(self, dtype: str) -> StreamedModel:
        if not self.rounding_changes(dtype):
            return self.exact
        return self._plain(*known_differences.as_stored(self.config, self.merged, dtype))

    def nudged(self) -> StreamedModel:
        return self._plain(self.config, Nudged(self.merged))

    def computed_in(self, dtype: str, fused: bool = False) -> StreamedModel:
        model = StreamedModel(self.config, self._where, self.merged, False, dtype, fused)
        model.stream(self.device)
        return model

    def _plain(self, config: Json, weights: Weights) -> StreamedModel:
        model = StreamedModel(config, self._where, weights, tied=False)
        known_differences.adopt(model.module, config)
        model.stream(self.device)
        return model


def _ends_are_equal(base: Model, model: StreamedModel, weights: Weights) -> bool:
    names = [match_name(name or "", model.shapes) or "" for name in (base.embedding, base.head)]
    return torch.equal(*(weights.load(name, model.shapes[name]) for name in names))
