"""The base classes of the commands. Each is a job that is planned from headers, and then run."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from llmconv.events import Silent, listening
from llmconv.files.folders import local_folder
from llmconv.options import (
    BuildOptions,
    ConvertOptions,
    ExportLoraOptions,
    ExportTritonOptions,
    MergeOptions,
)
from llmconv.store.manifest import Manifest, Provenance, read_manifest
from llmconv.store.output import Destination, clear_leftovers

R = TypeVar("R")


class Job(ABC, Generic[R]):
    """A command's work. Creating a job plans it from configs and headers, and refuses bad input.

    In a recipe, a job is planned before its input has been written. It then gets that input's plan
    as `after`, and opens the folder only when it runs.
    """

    def check_machine(self) -> None:
        """Raise a MachineError if this machine cannot run the job."""

    @abstractmethod
    def run(self) -> R: ...


class FolderJob(Job[R]):
    """A job that writes a folder with a manifest."""

    options: MergeOptions | ConvertOptions | BuildOptions | ExportLoraOptions | ExportTritonOptions
    nbytes: int | None = None  # the output's size, if the plan knows it

    @property
    @abstractmethod
    def provenance(self) -> Provenance: ...

    @property
    def destination(self) -> Destination:
        return Destination(self.options.output_dir, self.options.force, self.provenance.inputs)

    def is_up_to_date(self) -> bool:
        """Return whether the output's manifest has this job's inputs and options."""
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
        """Return the result that the plan predicts, without writing anything."""

    def execute(self) -> R:
        return self.dry_run() if self.options.dry_run else self.run()
