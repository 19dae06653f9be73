"""A base model and its adapters, opened together."""

from dataclasses import dataclass

from llmconv.errors import InputError
from llmconv.folders import Folder, open_folder
from llmconv.hf.adapter import Adapter, base_folder, open_adapter
from llmconv.hf.model import Model, open_model, tie_stored_copy
from llmconv.manifest import Input
from llmconv.options import Inputs


@dataclass(frozen=True)
class Sources:
    model: Folder
    adapters: tuple[Folder, ...]
    inputs: tuple[Input, ...]
    revisions: tuple[str | None, str | None]

    def flags(self) -> list[str]:
        """These inputs as another command would take them."""
        words = ["--model-dir", self.model.label]
        for adapter in self.adapters:
            words += ["--adapter-dir", adapter.label]
        for flag, revision in zip(
            ("--revision", "--adapter-revision"), self.revisions, strict=True
        ):
            words += [flag, revision] if revision else []
        return words


@dataclass(frozen=True)
class Models:
    base: Model
    adapters: list[Adapter]
    merged: Model

    def fetched(self) -> "Models":
        """With all files at hand, and the checks made that need the adapters' values."""
        self.merged.fetch()
        if not self.adapters:
            return self
        from llmconv.merge.overlay import apply_adapters
        from llmconv.merge.vetting import check_values

        for adapter in self.adapters:
            check_values(adapter)
        base = tie_stored_copy(self.base)
        return Models(base, self.adapters, apply_adapters(base, self.adapters))


def locate(inputs: Inputs) -> Sources:
    adapters = tuple(open_folder(path, inputs.adapter_revision) for path in inputs.adapters)
    if inputs.model is not None:
        model = open_folder(inputs.model, inputs.revision)
    elif adapters:
        model = base_folder(adapters[0], inputs.revision)
    else:
        raise InputError("no model was given", fix="pass --model-dir")
    stamped = (Input.of("model", model), *(Input.of("adapter", folder) for folder in adapters))
    return Sources(model, adapters, stamped, (inputs.revision, inputs.adapter_revision))


def read_headers(sources: Sources) -> Models:
    """All that can be checked without weights, so that nothing large is downloaded in vain."""
    adapters = [open_adapter(folder) for folder in sources.adapters]
    base = open_model(sources.model, [folder.label for folder in sources.adapters])
    if not adapters:
        return Models(base, [], base)
    from llmconv.merge.overlay import apply_adapters
    from llmconv.merge.vetting import warn_of_gaps

    merged = apply_adapters(tie_stored_copy(base, compare=False), adapters)
    for adapter in adapters:
        warn_of_gaps(base, adapter)
    return Models(base, adapters, merged)
