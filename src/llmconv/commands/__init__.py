"""What a command is: a job that is prepared from headers, and then run."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from llmconv.events import Silent, listening
from llmconv.files.folders import local_folder
from llmconv.options import BuildOptions, ConvertOptions, ExportLoraOptions, MergeOptions
from llmconv.store.manifest import Manifest, Provenance, read_manifest
from llmconv.store.output import Destination, clear_leftovers

R = TypeVar("R")


class Job(ABC, Generic[R]):
    """Creating a job plans it from configs and headers, and refuses all that they show to be wrong.

    In a recipe, a job is planned before its input has been written. It is then given the plan of
    that input, as `after`, and opens the folder only when it runs.
    """

    def check_machine(self) -> None:
        """Raise a MachineError if this machine cannot run the job."""

    @abstractmethod
    def run(self) -> R: ...


class FolderJob(Job[R]):
    """A job that writes a folder with a manifest."""

    options: MergeOptions | ConvertOptions | BuildOptions | ExportLoraOptions
    nbytes: int | None = None  # of the output, where the plan can tell

    @property
    @abstractmethod
    def provenance(self) -> Provenance: ...

    @property
    def destination(self) -> Destination:
        return Destination(self.options.output_dir, self.options.force, self.provenance.inputs)

    def is_up_to_date(self) -> bool:
        """Whether the output's manifest has the same inputs and options."""
        output = self.options.output_dir
        clear_leftovers(Destination(output, self.options.force, ()))
        with listening(Silent()):
            manifest = read_manifest(local_folder(output)) if output.is_dir() else None
        return bool(manifest and self.would_write(manifest))

    def would_write(self, manifest: Manifest) -> bool:
        return manifest.key == self.provenance.key


class PlannedJob(FolderJob[R]):
    """A job with --dry-run."""

    options: MergeOptions | ConvertOptions | BuildOptions

    @abstractmethod
    def dry_run(self) -> R:
        """The result as far as the plan can tell it."""

    def execute(self) -> R:
        return self.dry_run() if self.options.dry_run else self.run()
