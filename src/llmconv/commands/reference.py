"""The live reference that `golden` and `validate` share."""

from collections.abc import Sequence

from llmconv.adapters.overlay import apply_adapters
from llmconv.commands.fine_tune import FineTune
from llmconv.hf.live.loading import require_device
from llmconv.hf.model import tie_stored_copy
from llmconv.hf.prompt_file import Entry
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.prompts import Room
from llmconv.validate.reference.facts import facts_of
from llmconv.validate.reference.record import record
from llmconv.validate.reference.variants import Reference


class LiveReference:
    def __init__(self, fine_tune: FineTune, entries: list[Entry] | None, device: str) -> None:
        fine_tune.fetch()
        base, adapters = tie_stored_copy(fine_tune.base), fine_tune.adapters
        configs = [apply_adapters(base, adapters[:n]).config for n in range(len(adapters) + 1)]
        self.reference, self.facts = (
            Reference(base, adapters, configs, device),
            facts_of(base, configs[-1]),
        )
        self.entries, self.origins = entries, [item.origin() for item in fine_tune.snapshots]

    def record(self, room: Room, weight_dtypes: Sequence[str], run_dtypes: Sequence[str]) -> Golden:
        require_device(self.reference.device)
        return record(
            self.reference, self.facts, self.entries, room, self.origins, weight_dtypes, run_dtypes
        )
