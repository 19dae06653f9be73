"""The live reference that `golden` and `validate` share: from the cache, or recorded now."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from llmconv.data.samples import DataSet, read_data
from llmconv.errors import MachineError
from llmconv.events import note
from llmconv.hf.model import Model, own_class, own_class_refusal
from llmconv.hf.tokenizer import tokenizer_files
from llmconv.inputs.fine_tune import FineTune
from llmconv.options import ReferenceOptions
from llmconv.store.manifest import Provenance, unchanged
from llmconv.text import counted
from llmconv.trtllm.machine import package_version
from llmconv.validate.golden import cache
from llmconv.validate.golden.facts import ModelFacts, refuse_classifier
from llmconv.validate.golden.file import Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits, PromptPlan, prompt_count

if TYPE_CHECKING:
    from llmconv.validate.reference.variants import Reference

# What a subject needs of a reference with these facts. It raises if the two cannot be compared.
Needs = Callable[[ModelFacts], tuple[LengthLimits, Coverage]]
DataReader = Callable[[Path, tuple[str, ...]], DataSet]

# Their versions decide a recording. The last four decide how much of a tokenizer works.
_LIBRARIES = (
    "torch", "transformers", "peft", "bitsandbytes", "tokenizers",
    "sentencepiece", "protobuf", "tiktoken", "jinja2",
)  # fmt: skip


class LiveReference:
    def __init__(
        self,
        options: ReferenceOptions,
        fine_tune: FineTune | None = None,
        read: DataReader = read_data,
    ) -> None:
        self._options = options
        self._data = (
            read(options.prompts, options.prompts_columns or ()) if options.prompts else None
        )
        self.fine_tune = fine_tune or FineTune(options)
        model = self.fine_tune.merged
        refuse_classifier(model.config)
        refuse_own_class(model)
        if self.fine_tune.trained_on and package_version("bitsandbytes") is None:
            raise MachineError(
                "the reference for --trained-on needs bitsandbytes, which is not installed",
                fix="pip install 'bitsandbytes>=0.50' (it needs no GPU)",
            )

    def __str__(self) -> str:
        fine_tune = self.fine_tune
        adapters = "".join(f" + {folder.label}, unmerged" for folder in fine_tune.adapter_folders)
        place = "the GPU" if self._options.device == "cuda" else "the CPU"
        base = fine_tune.base_folder.label + (
            f" in {fine_tune.trained_on}" if fine_tune.trained_on else ""
        )
        return f"{base}{adapters}, in transformers on {place}"

    @property
    def key(self) -> str:
        """Covers all that decides a recording."""
        settings = {
            "prompts": self._data and self._data.digest,
            "device": self._options.device,
            "trained_on": self.fine_tune.trained_on,
            "packages": [package_version(name) for name in _LIBRARIES],
        }
        return Provenance("reference", self.fine_tune.snapshots, settings).key

    def golden(self, needs: Needs) -> Golden:
        if self._data:
            share = f"{prompt_count(self._data):,} of {counted(self._data.rows, 'row')}"
            note(f"the prompts are {share} of {self._data}")
        with unchanged(*self.fine_tune.snapshots):
            key = self.key
            if not self._options.no_cache and (cached := self._from_cache(key, needs)):
                return cached
            golden = self._record(needs)
        if not self._options.no_cache and not self._lacks_its_tokenizer(golden):
            cache.keep(key, golden)
        return golden

    @cached_property
    def model(self) -> "Reference":
        from llmconv.hf.live.loading import quietly, readable_config
        from llmconv.validate.reference.variants import Reference

        fine_tune, base, device = self.fine_tune, self.fine_tune.stored, self._options.device
        fine_tune.fetch()
        with quietly():
            config = readable_config(base.config, base.config_label)
            return Reference(base, config, fine_tune.adapters, device, fine_tune.trained_on)

    def _record(self, needs: Needs) -> Golden:
        from llmconv.hf.live.loading import quietly
        from llmconv.validate.reference.record import record
        from llmconv.weights.torch_io import require_device

        with quietly():
            limits, coverage = needs(self.model.facts)
            require_device(self._options.device)
            inputs = [snapshot.record() for snapshot in self.fine_tune.snapshots]
            return record(self.model, self._data, limits, coverage, inputs)

    def _from_cache(self, key: str, needs: Needs) -> Golden | None:
        for path, golden in cache.recordings(key):
            if self._serves(golden, *needs(golden.facts)):
                note("the reference is reused from the cache; --no-cache records it again")
                cache.mark_used(path)
                inputs = [snapshot.record() for snapshot in self.fine_tune.snapshots]
                described = golden.description.model_copy(update={"inputs": inputs})
                return replace(golden, description=described)
        return None

    def _lacks_its_tokenizer(self, golden: Golden) -> bool:
        """The tokenizer did not load this time, but it may the next."""
        files = tokenizer_files([snapshot.folder for snapshot in self.fine_tune.snapshots])
        return golden.description.tokenizer is None and files.vocabulary_owner is not None

    def _serves(self, golden: Golden, limits: LengthLimits, coverage: Coverage) -> bool:
        """Whether it has the runs that are needed, on the prompts that would be chosen now."""
        held, built_in = golden.description.coverage, not self._data
        plan = PromptPlan(golden.facts, limits, held.brief)
        recorded = [(len(prompt.ids), len(prompt.continuation)) for prompt in golden.rows.prompts]
        lengths = plan.built_in_lengths() if built_in else [length for length, _ in recorded]
        wanted = [(length, plan.new_tokens(length, built_in)) for length in lengths]
        cut_to = golden.description.prompts_cut_to
        fits = max(lengths) <= plan.longest_prompt and cut_to in (None, plan.longest_prompt)
        return held.includes(coverage) and recorded == wanted and fits


def refuse_own_class(model: Model) -> None:
    """Many newer models still name the code that transformers has since taken in, by its name."""
    if name := own_class(model.config):
        from transformers.models.auto import modeling_auto as auto

        tables = (
            auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        )
        if model.family.is_known or name not in (table.get(model.model_type) for table in tables):
            raise own_class_refusal(model, name)
