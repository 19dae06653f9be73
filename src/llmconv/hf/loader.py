"""Ask transformers how it loads a model. `validate` must not use this.

An adapter's keys name the modules of the loaded model. transformers may rename, stack, split or
transpose a file's tensors to get those, so the model is built here, on the meta device.
"""

import copy
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from llmconv.files.documents import Json, json_bytes
from llmconv.hf.tracing import Arrangement, trace
from llmconv.weights.source import TensorInfo

_HAS_CONVERTERS = not transformers.__version__.startswith("4.")


@dataclass(frozen=True)
class Conversion:
    """Stored tensors, and the parameters that transformers makes of them."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]  # empty if transformers does more than move the sources' rows
    arrangement: Arrangement | None  # None if one tensor is only renamed


class Loader:
    """What transformers' class for one config has, and how it fills that from a file."""

    def __init__(self, model: Any) -> None:
        self._model, self._state = model, model.state_dict()
        modules = dict(model.named_modules())
        paths = {module: path for path, module in modules.items()}
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        self.embedding, self.head = (f"{paths[module]}.weight" for module in ends)
        self.is_tied = ends[0].weight is ends[1].weight
        holders = Counter(module.weight for module in paths if isinstance(module, nn.Linear))
        # The linear layers that have one weight between them, as in Zamba's shared blocks.
        self.sharing = {
            path
            for module, path in paths.items()
            if isinstance(module, nn.Linear) and holders[module.weight] > 1
        }
        # By module, in the order in which PEFT wraps them.
        self.parameters = {
            path: [name for name, _ in module.named_parameters(recurse=False)]
            for path, module in modules.items()
        }
        kinds = nn.Linear | nn.Embedding | Conv1D
        self.adaptable = {path for path, module in modules.items() if isinstance(module, kinds)}
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if _HAS_CONVERTERS:
            from transformers.conversion_mapping import get_model_conversion_mapping

            for rule in get_model_conversion_mapping(model):
                (self._converters if hasattr(rule, "operations") else self._renamings).append(rule)
        self._traced: dict[object, Arrangement] = {}

    def has_inputs_first(self, module: str) -> bool | None:
        """Return whether a module tells PEFT that its stacks are [experts, in, out].

        Return None for transformers 4, whose modules do not say.
        """
        stated = getattr(self._model.get_submodule(module), "is_transposed", False)
        return bool(stated) if _HAS_CONVERTERS else None

    def target_of(self, stored: str) -> tuple[str | None, str | None]:
        """Return the first parameter that a tensor goes into, and its converter's pattern."""
        name, pattern = stored, None
        if _HAS_CONVERTERS:
            for rule in self._renamings:
                name, _ = rule.rename_source_key(name)
            for rule in self._converters:
                if pattern is None:
                    name, pattern = rule.rename_source_key(name)
        else:
            for old, new in self._model._checkpoint_conversion_mapping.items():
                name = re.sub(old, new, name) if name == stored else name
        prefix = f"{self._model.base_model_prefix}."
        for candidate, converted_by in ((name, pattern), (stored, None)):
            for target in (candidate, prefix + candidate, candidate.removeprefix(prefix)):
                if target in self._state:
                    return target, converted_by
        return None, None

    def conversions(self, tensors: Mapping[str, TensorInfo]) -> Iterator[Conversion]:
        """Yield what becomes of the tensors that transformers loads. Give them in natural order."""
        inputs: dict[str, dict[str, str]] = {}
        for stored in tensors:
            target, pattern = self.target_of(stored)
            if target and pattern:
                inputs.setdefault(target, {})[stored] = pattern
            elif target:
                yield Conversion((stored,), (target,), None)
        for target, patterns in inputs.items():
            shapes = tuple((pattern, tensors[name].shape) for name, pattern in patterns.items())
            yield Conversion(tuple(patterns), *self._convert(target, shapes) or ((), None))

    def _convert(
        self, target: str, inputs: tuple[tuple[str, tuple[int, ...]], ...]
    ) -> tuple[tuple[str, ...], Arrangement] | None:
        if arrangement := self._traced.get(key := (inputs, self._state[target].shape)):
            return (target,), arrangement  # as in an earlier layer
        rules = (rule for rule in self._converters if inputs[0][0] in rule.source_patterns)
        converter, targets = copy.deepcopy(next(rules)), list[str]()

        def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            for (pattern, _), tensor in zip(inputs, tensors, strict=True):
                converter.add_tensor(target, pattern, pattern, tensor)
            made = converter.convert(target, model=self._model, config=self._model.config)
            targets.extend(made)
            return [each[0] if isinstance(each, list) else each for each in made.values()]

        arrangement = trace(run, [shape for _, shape in inputs])
        expected = tuple(getattr(self._state.get(name), "shape", None) for name in targets)
        if arrangement is None or arrangement.shapes != expected:
            return None
        if len(targets) == 1:
            self._traced[key] = arrangement
        return tuple(targets), arrangement


def loader_for(config: Json) -> Loader | None:
    """Return the loader of this model, or None if transformers has no such language model."""
    auto: Any = transformers.AutoModelForCausalLM
    try:
        with tempfile.TemporaryDirectory() as folder, _silenced(), torch.device("meta"):
            Path(folder, "config.json").write_bytes(json_bytes(config))
            loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            # Mistral 4's text model has no tower, yet is listed only among the wrappers.
            is_listed = type(loaded) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            is_wrapper = type(loaded) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            if is_wrapper and (config.get("vision_config") or not is_listed):
                auto = transformers.AutoModelForImageTextToText
            return Loader(auto.from_config(loaded, trust_remote_code=False))
    except Exception:  # each config and model class has its own errors
        return None


@contextmanager
def _silenced() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
