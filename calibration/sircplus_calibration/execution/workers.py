"""Where a batch job's work runs: on this machine's cores, or on a Ray cluster."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sircplus.backends.base import Backend
from sircplus.backends.choice import DeviceChoice, open_backend
from sircplus.errors import needs_extra
from sircplus_calibration.execution.tasks import FileWork, Result, Workers


@dataclass(frozen=True)
class LocalWorkers:
    backend: Backend

    def map(self, job: FileWork[Result], tasks: Iterable[list[Path]]) -> Iterator[Result]:
        return self.backend.map(job(self.backend), tasks)


@contextmanager
def open_workers(
    device: DeviceChoice = "auto", ray_address: str | None = None
) -> Iterator[Workers]:
    """This machine's cores, or the Ray cluster at that address."""
    if ray_address is None:
        yield LocalWorkers(open_backend(device))
        return
    with needs_extra("ray", "--ray-address"):
        from sircplus_calibration.execution.ray_workers import connect
    with connect(ray_address, device) as workers:
        yield workers
