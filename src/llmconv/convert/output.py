"""Write a planned checkpoint, and publish it once every process has finished."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from llmconv.convert.mpi import ProcessGroup
from llmconv.convert.plan import Plan
from llmconv.errors import InputError
from llmconv.events import task
from llmconv.files.documents import Json, json_bytes
from llmconv.store.manifest import Provenance
from llmconv.store.output import Destination, Staging, disk_errors, staged
from llmconv.weights.plan import ComputedTensor
from llmconv.weights.source import TensorSource
from llmconv.weights.writer import fill_in, write_files


@dataclass(frozen=True)
class Extras:
    """The parts of a checkpoint that are not copied from the source. Process 0 writes them."""

    small_files: Mapping[str, bytes]
    rounding: str  # nearest or stochastic
    computed: Iterable[ComputedTensor] = ()  # quantized tensors, computed lazily
    calibration: Json | None = None


def write_checkpoint(
    plan: Plan,
    weights: TensorSource,
    extras: Extras,
    destination: Destination,
    provenance: Provenance,
    group: ProcessGroup,
    threads: int | None,
) -> None:
    with ExitStack() as stack:

        def begin() -> Staging | None:
            return (
                stack.enter_context(staged(destination, plan.nbytes)) if group.index == 0 else None
            )

        staging = group.run_in_all(begin)
        # Compare digests and not keys: keys include file times, which may differ between machines.
        job = [[item.record().digest for item in provenance.inputs], provenance.options]
        folder, first_job = group.gather((staging.path if staging else None, job))[0]

        def write_share() -> None:
            if folder is None or not folder.is_dir() or job != first_job:
                raise InputError(
                    f"MPI process {group.index} does not see the same files as process 0",
                    fix="give every process the same command, with paths on a shared file system",
                )
            files = plan.tensor_files[group.index :: group.size]
            with task("converting", sum(file.nbytes for file in files)) as advance:

                def advance_or_stop(nbytes: float) -> None:
                    advance(nbytes)
                    group.stop_if_another_failed()

                with disk_errors(destination.label):
                    write_files(folder, files, plan.source(weights), advance_or_stop, threads)
            for item in provenance.inputs:
                item.check_unchanged()

        def publish() -> None:
            if staging:
                with disk_errors(destination.label):
                    fill_in(staging.path, plan.tensor_files, extras.computed)
                    for name, data in extras.small_files.items():
                        staging.write(name, data)
                    staging.write("config.json", json_bytes(plan.config))
                    recorded = {
                        "attention_windows": plan.windows,
                        "calibration": extras.calibration,
                        "rounding": extras.rounding,
                    }
                    staging.publish(provenance.manifest(staging.path, None, **recorded))

        group.run_in_all(write_share)
        group.run_in_all(publish)
