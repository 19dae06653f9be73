"""The processes that write one checkpoint: this one alone, or those of an MPI job."""

from collections.abc import Callable
from typing import Any, TypeVar

from llmconv.errors import LlmconvError, MachineError, RunError

T = TypeVar("T")


class ProcessGroup:
    """A single process. MPIProcessGroup implements the same methods for several."""

    index = 0
    size = 1

    def run_in_all(self, work: Callable[[], T]) -> T:
        """Call `work` in every process, and wait for all. If it fails in one, it raises in all."""
        return work()

    def gather(self, value: T) -> list[T]:
        return [value]

    def stop_if_another_failed(self) -> None:
        pass


class _AnotherFailed(Exception):
    pass


class MPIProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise MachineError(
                "--mpi needs mpi4py and an MPI library",
                found=str(error).splitlines()[0],
                fix="install Open MPI (apt install openmpi-bin libopenmpi-dev), then mpi4py",
            ) from error
        self._world: Any = MPI.COMM_WORLD.Dup()
        self.index, self.size = self._world.rank, self._world.size

    def run_in_all(self, work: Callable[[], T]) -> T:
        results, failure, alerts = [], None, []
        try:
            results.append(work())
        except _AnotherFailed:
            pass
        except Exception as error:
            failure = error
            others = (other for other in range(self.size) if other != self.index)
            alerts = [self._world.isend(None, other) for other in others]
        failures = self.gather(None if failure is None else self._shareable(failure))
        for index, other in enumerate(failures):
            if other is not None and index != self.index:
                self._world.recv(source=index)
        for alert in alerts:
            alert.wait()
        if first := next(filter(None, failures), None):
            raise first from failure
        return results[0]

    def gather(self, value: T) -> list[T]:
        return list(self._world.allgather(value))

    def stop_if_another_failed(self) -> None:
        if self._world.iprobe():
            raise _AnotherFailed

    def _shareable(self, error: Exception) -> LlmconvError:
        if isinstance(error, LlmconvError):
            return error
        return RunError(f"MPI process {self.index} failed", found=repr(error))
