"""Where a batch job's work runs: on this machine's cores, or on a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from sircplus.backends.base import Backend
from sircplus.backends.choice import DeviceChoice, open_backend
from sircplus.errors import needs_extra

Result = TypeVar("Result")

# Given the backend, a job loads its model and returns the function that handles some files.
# Jobs are picklable, and give the same result for the same files wherever they run.
FileWork = Callable[[Backend], Callable[[list[Path]], Result]]

FILES_PER_TASK = 32


class Workers(Protocol):
    @property
    def backend(self) -> Backend:
        """This process's own backend."""

    def map(self, job: FileWork[Result], tasks: Iterable[list[Path]]) -> Iterator[Result]:
        """One result for each task, in order, with a bounded number under way."""


@dataclass(frozen=True)
class LocalWorkers:
    backend: Backend

    def map(self, job: FileWork[Result], tasks: Iterable[list[Path]]) -> Iterator[Result]:
        return self.backend.map(job(self.backend), tasks)


@contextmanager
def open_workers(
    device: DeviceChoice = "auto", ray_address: str | None = None
) -> Iterator[Workers]:
    if ray_address is None:
        yield LocalWorkers(open_backend(device))
        return
    with needs_extra("ray", "--ray-address"):
        from sircplus_calibration.execution.ray_workers import connect
    with connect(ray_address, device) as workers:
        yield workers
