"""The live reference that `golden` and `validate` share."""

from collections.abc import Sequence

from llmconv.commands.fine_tune import FineTune
from llmconv.hf.live.loading import readable_config, require_device
from llmconv.hf.prompt_file import PromptEntry
from llmconv.validate.golden.file import Golden
from llmconv.validate.golden.prompts import LengthLimits
from llmconv.validate.reference.record import record
from llmconv.validate.reference.variants import Reference


class LiveReference:
    def __init__(self, fine_tune: FineTune, entries: list[PromptEntry] | None, device: str) -> None:
        fine_tune.fetch()
        base = fine_tune.stored
        config = readable_config(base.config, base.config_label)
        self.reference = Reference(base, config, fine_tune.adapters, device)
        self.facts = self.reference.facts
        self.entries, self.origins = entries, [item.record() for item in fine_tune.snapshots]

    def record(
        self, limits: LengthLimits, weight_dtypes: Sequence[str], run_dtypes: Sequence[str]
    ) -> Golden:
        require_device(self.reference.device)
        return record(
            self.reference,
            self.facts,
            self.entries,
            limits,
            self.origins,
            weight_dtypes,
            run_dtypes,
        )
