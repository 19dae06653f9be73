"""The live reference that `golden` and `validate` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmconv.commands.sources import Sources, locate, read_headers
from llmconv.hf.model import tie_stored_copy
from llmconv.merge.overlay import apply_adapters
from llmconv.options import Inputs
from llmconv.validate.facts import Facts
from llmconv.validate.golden import Golden
from llmconv.validate.prompt_file import Entry, read_prompts
from llmconv.validate.prompts import Room
from llmconv.validate.reference.loading import facts_of, require_device
from llmconv.validate.reference.record import record
from llmconv.validate.reference.source import Reference


@dataclass(frozen=True)
class LiveReference:
    sources: Sources
    reference: Reference
    facts: Facts
    entries: list[Entry] | None

    def record(self, room: Room, weight_dtypes: Sequence[str], run_dtypes: Sequence[str]) -> Golden:
        require_device(self.reference.device)
        origins = [item.origin() for item in self.sources.inputs]
        return record(
            self.reference, self.facts, self.entries, room, origins, weight_dtypes, run_dtypes
        )


def open_reference(inputs: Inputs, prompts: Path | None, device: str) -> LiveReference:
    entries = read_prompts(prompts) if prompts else None
    sources = locate(inputs)
    # `merge` only vets the adapters here, and tells the size of the vocabulary after each.
    models = read_headers(sources).fetched()
    base, adapters = tie_stored_copy(models.base), models.adapters
    configs = [apply_adapters(base, adapters[:count]).config for count in range(len(adapters) + 1)]
    reference = Reference(base, adapters, configs, device)
    return LiveReference(sources, reference, facts_of(base, configs[-1]), entries)
