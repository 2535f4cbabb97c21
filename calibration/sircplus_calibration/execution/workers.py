"""Where a batch job's work runs: on this machine's cores, or on a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from sircplus.backends.hardware import DeviceChoice, Hardware
from sircplus.errors import needs_extra
from sircplus.parallel import threaded_map

Result = TypeVar("Result")

# Given the hardware, a job loads its model and returns the function that handles some files.
# Jobs are picklable, and give the same result for the same files wherever they run.
Job = Callable[[Hardware], Callable[[list[Path]], Result]]

FILES_PER_TASK = 32


class Workers(Protocol):
    @property
    def hardware(self) -> Hardware:
        """This process's own hardware."""

    def map(self, job: Job[Result], tasks: Iterable[list[Path]]) -> Iterator[Result]:
        """One result for each task, in order, with a bounded number under way."""


@dataclass(frozen=True)
class LocalWorkers:
    hardware: Hardware

    def map(self, job: Job[Result], tasks: Iterable[list[Path]]) -> Iterator[Result]:
        return threaded_map(job(self.hardware), tasks, self.hardware.threads)


@contextmanager
def open_workers(
    device: DeviceChoice = "auto", ray_address: str | None = None
) -> Iterator[Workers]:
    if ray_address is None:
        yield LocalWorkers(Hardware.detect(device))
        return
    with needs_extra("ray", "--ray-address"):
        from sircplus_calibration.execution.ray_workers import connect
    with connect(ray_address, device) as workers:
        yield workers
