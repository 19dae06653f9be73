"""A base model with its adapters, and the variants of it that a golden file records."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from llmconv.files.documents import Json
from llmconv.hf.adapter import Adapter
from llmconv.hf.live.loading import load_config
from llmconv.hf.live.streaming import StreamedModel, skeleton
from llmconv.hf.live.structure import ends_of, live_namer, ties_of
from llmconv.hf.live.weights import Weights
from llmconv.hf.stored import StoredModel
from llmconv.trtllm.classes import has_class_for
from llmconv.validate.reference import known_differences
from llmconv.validate.reference.facts import read_facts
from llmconv.validate.reference.trained_class import class_trained_in
from llmconv.validate.reference.weights import (
    Perturbed,
    Resized,
    RoundedAtRandom,
    Spared,
    StoredWeights,
)
from llmconv.weights.dtypes import FLOAT_CODES, FLOAT_NAMES

if TYPE_CHECKING:
    from llmconv.validate.reference.adapters import PeftMerged

_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save(\.(?!weight)[^.]+)?)\b")


class Reference:
    """A base model with its adapters. `config` is the base's, as transformers should read it."""

    def __init__(
        self,
        base: StoredModel,
        config: Json,
        adapters: Sequence[Adapter],
        device: str,
        trained_on: str | None = None,
    ) -> None:
        self.base, self.adapters, self.device = base, adapters, device
        self.trained_on = trained_on
        self.stochastic_in: tuple[str, ...] = ()  # as in a golden file, once that is known
        self._where = where = base.config_label
        self.skeleton = skeleton(config, where)
        ties = ties_of(self.skeleton, load_config(config, where))
        if trained_on:
            from llmconv.validate.reference.nf4 import NF4Weights

            double = trained_on == "nf4-double"
            self.stored: StoredWeights = NF4Weights(base, self.skeleton, ties, double)
        else:
            self.stored = StoredWeights(base, self.skeleton, ties)
        self._configs = [config]  # then one for the model after each adapter
        for adapter in adapters:
            self._configs.append(self._resized(self._configs[-1], adapter))
        self.config = self._configs[-1]
        self.facts = read_facts(self.skeleton, load_config(self.config, where), self.stored, where)

    def _resized(self, config: Json, adapter: Adapter) -> Json:
        """Return the config with the vocabulary size of the adapter's saved embedding or head."""
        trained = class_trained_in(self.skeleton, adapter)
        live_name, ends = live_namer(trained), ends_of(trained)
        for key, info in adapter.weights.tensors.items():
            if _WRAPPERS.sub("", live_name(key)) in ends:
                size = {"vocab_size": info.rows}
                if isinstance(text := config.get("text_config"), dict):
                    return config | {"text_config": text | size}
                return config | size
        return config

    def adapted(self, tanh_gelu: bool = True) -> StreamedModel:
        """Return the float32 model, with the last adapter unmerged and earlier ones merged."""
        if not self.adapters:
            return self._plain(self.config, self.stored, tanh_gelu)
        from llmconv.validate.reference.adapters import PeftMerged, attach

        weights: Weights = self.stored
        tied, model = self.stored.tied, None
        for adapter, config in zip(self.adapters, self._configs[1:], strict=True):
            if model is not None:
                weights = PeftMerged(model)
                ends = (self.stored.embedding, self.stored.head)
                tied = tied and torch.equal(*(weights.load(n, model.shapes[n]) for n in ends))
            model = StreamedModel(self._skeleton(config, tanh_gelu, tied), weights)
            attach(model, adapter)
            model.stream(self.device)
        assert model is not None
        return model

    @cached_property
    def exact(self) -> StreamedModel:
        return self.adapted()

    @cached_property
    def merged(self) -> "StoredWeights | PeftMerged":
        if not self.adapters:
            return self.stored
        from llmconv.validate.reference.adapters import PeftMerged

        return PeftMerged(self.exact)

    @cached_property
    def stages(self) -> list[Weights]:
        """The weights of the bare base, and then those after each adapter in turn."""
        from llmconv.validate.reference.adapters import PeftMerged

        stages: list[Weights] = []
        weights: Weights = self.merged
        while isinstance(weights, PeftMerged):
            stages.insert(0, weights)
            weights = weights.earlier
        return [self.bare, *stages]

    @property
    def bare(self) -> Weights:
        return Resized(self.stored, self.merged)

    def rounding_changes(self, dtype: str, with_adapters: bool = True) -> bool:
        """Return whether a checkpoint in this dtype can differ from the float32 weights."""
        stored = {info.dtype for info in self.base.files.tensors.values()} & FLOAT_NAMES.keys()
        computed = self.facts.folds or (with_adapters and bool(self.adapters))
        return dtype != "float32" and (computed or stored != {FLOAT_CODES[dtype]})

    def merged_for(self, dtype: str) -> Weights:
        """Return the merged weights, rounded stochastically first if this dtype needs that."""
        if dtype not in self.stochastic_in:
            return self.merged
        return Spared(RoundedAtRandom(self.merged, dtype), self.merged, self.stored.in_float32)

    def rounded_to(self, dtype: str, with_adapters: bool = True) -> StreamedModel:
        """Return a float32 model with the weights that an output in this dtype would have."""
        weights = self.merged_for(dtype) if with_adapters else self.bare
        if not self.rounding_changes(dtype, with_adapters):
            return self._plain(self.config, weights)
        stored = known_differences.AsInCheckpoint(weights, self.facts, self.config, dtype)
        if has_class_for(self.facts.model_type):  # a checkpoint cannot keep norms in float32
            return self._plain(stored.config, stored)
        return self._plain(stored.config, Spared(stored, weights, self.stored.in_float32))

    def perturbed(self) -> StreamedModel:
        return self._plain(self.config, Perturbed(self.merged))

    def computed_in(self, dtype: str, fused: bool = False) -> StreamedModel:
        module = skeleton(self.config, self._where, dtype=dtype, fused=fused)
        return StreamedModel(module, self.merged_for(dtype)).stream(self.device)

    def _plain(self, config: Json, weights: Weights, tanh_gelu: bool = True) -> StreamedModel:
        return StreamedModel(self._skeleton(config, tanh_gelu), weights).stream(self.device)

    def _skeleton(self, config: Json, tanh_gelu: bool, tied: bool = False) -> Any:
        module = skeleton(config, self._where, tied)
        if tanh_gelu and self.facts.adopts_tanh_gelu:
            known_differences.use_tanh_gelu(module)
        return module
