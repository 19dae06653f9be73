"""The live reference that `golden` and `validate` share: from the cache, or recorded now."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from llmconv.commands.fine_tune import FineTune, warn_of_own_class
from llmconv.errors import MachineError
from llmconv.events import note
from llmconv.hf.prompt_file import read_prompts
from llmconv.options import ReferenceOptions
from llmconv.store.manifest import Provenance
from llmconv.trtllm.machine import package_version
from llmconv.validate.golden import cache
from llmconv.validate.golden.facts import ModelFacts, refuse_classifier
from llmconv.validate.golden.file import Coverage, Golden
from llmconv.validate.golden.prompts import LengthLimits, PromptPlan

if TYPE_CHECKING:
    from llmconv.validate.reference.variants import Reference

# What a subject needs of a reference with these facts. It raises if the two cannot be compared.
Needs = Callable[[ModelFacts], tuple[LengthLimits, Coverage]]


class LiveReference:
    def __init__(self, options: ReferenceOptions, fine_tune: FineTune | None = None) -> None:
        self._options = options
        self._entries = read_prompts(options.prompts) if options.prompts else None
        self.fine_tune = fine_tune or FineTune(options)
        model = self.fine_tune.merged
        refuse_classifier(model.config)
        warn_of_own_class(model)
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

    def golden(self, needs: Needs) -> Golden:
        key = self._cache_key()
        for path, golden in () if self._options.no_cache else cache.recordings(key):
            if self._serves(golden, *needs(golden.facts)):
                note("the reference is reused from the cache; --no-cache records it again")
                cache.mark_used(path)
                inputs = [snapshot.record() for snapshot in self.fine_tune.snapshots]
                described = golden.description.model_copy(update={"inputs": inputs})
                return replace(golden, description=described)
        golden = self._record(needs)
        for snapshot in self.fine_tune.snapshots:
            snapshot.check_unchanged()
        if not self._options.no_cache:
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
            return record(self.model, self._entries, limits, coverage, inputs)

    def _cache_key(self) -> str:
        libraries = ("torch", "transformers", "tokenizers", "peft", "bitsandbytes")
        settings = {
            "prompts": [(e.text, e.messages, e.tools, e.ids) for e in self._entries or ()],
            "device": self._options.device,
            "trained_on": self.fine_tune.trained_on,
            "packages": [package_version(name) for name in libraries],
        }
        return Provenance("reference", self.fine_tune.snapshots, settings).key

    def _serves(self, golden: Golden, limits: LengthLimits, coverage: Coverage) -> bool:
        """Whether it has the runs that are needed, on the prompts that would be chosen now."""
        held, built_in = golden.description.coverage, not self._entries
        plan = PromptPlan(golden.facts, limits, held.brief)
        recorded = [(len(prompt.ids), len(prompt.continuation)) for prompt in golden.rows.prompts]
        lengths = plan.built_in_lengths() if built_in else [length for length, _ in recorded]
        wanted = [(length, plan.new_tokens(length, built_in)) for length in lengths]
        return (
            held.includes(coverage) and recorded == wanted and max(lengths) <= plan.longest_prompt
        )
