"""From `--device` to a back end."""

import logging
from typing import Annotated

from pydantic import AfterValidator

from sircplus.backends.base import Backend
from sircplus.backends.cpu import CpuBackend
from sircplus.backends.cuda.backend import CudaBackend
from sircplus.errors import DeviceError, UsageError
from sircplus.process import available_cores

logger = logging.getLogger(__name__)

# `auto` takes the first of these that the machine has.
BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (CudaBackend, CpuBackend)}


def _checked(choice: str) -> str:
    name, colon, index = choice.partition(":")
    if choice not in ("auto", "cpu") and not (
        name in BACKENDS.keys() - {"cpu"} and (index.isdecimal() or not colon)
    ):
        raise ValueError(f"write auto, {', '.join(sorted(BACKENDS))}, or cuda:N for one GPU")
    return choice


DeviceChoice = Annotated[str, AfterValidator(_checked)]


def parse_device(choice: DeviceChoice) -> tuple[type[Backend], int | None]:
    """The kind of back end that is meant, and the device's number if one is given."""
    try:
        name, _, index = _checked(choice).partition(":")
    except ValueError as error:
        raise UsageError(f"{choice!r} is not a device: {error}.") from error
    kind = BACKENDS.get(name) or next(kind for kind in BACKENDS.values() if kind.count())
    return kind, int(index) if index else None


def open_backend(
    choice: DeviceChoice = "auto", threads: int | None = None, worker: int = 0
) -> Backend:
    """Workers take the visible devices in turn, unless `choice` names one.

    A device that was asked for and does not run is an error. `auto` warns, and takes the CPU.
    """
    kind, index = parse_device(choice)
    threads = threads or available_cores()
    try:
        return kind.open(threads, worker % max(1, kind.count()) if index is None else index)
    except DeviceError as error:
        if choice != "auto":
            raise
        logger.warning(
            "THIS MACHINE HAS A GPU, BUT IT CANNOT BE USED, so the model runs on the CPU. %s", error
        )
        return CpuBackend(threads, gpu_problem=str(error))


def default_workers(choice: DeviceChoice) -> int:
    """How many processes a service needs to keep this machine's devices busy."""
    kind, index = parse_device(choice)
    return kind.workers(index)
