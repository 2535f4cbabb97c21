"""Batch jobs on a Ray cluster. Ray schedules the tasks, and runs again those whose worker dies."""

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from sircplus.backends.base import Backend
from sircplus.backends.choice import DeviceChoice, open_backend
from sircplus.errors import SircplusError, UsageError
from sircplus.parallel import in_order
from sircplus.process import available_cores, claim_process
from sircplus_calibration.execution.workers import FileWork, Result

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # read when Ray is imported, as is the next
os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")

import ray

_RETRIES = 5
_TASKS_AHEAD_PER_SLOT = 4
# Decoding on the CPU is what limits a GPU, so several tasks share one.
_TASKS_PER_GPU = 4

# In a worker process: the job whose model is loaded, by its key.
_loaded: dict[str, Callable[[list[Path]], Any]] = {}


@dataclass(frozen=True)
class RayWorkers:
    """`backend` is the driver's; `device` is the workers'."""

    backend: Backend
    device: DeviceChoice
    slots: int

    def map(self, job: FileWork[Result], tasks: Iterable[list[Path]]) -> Iterator[Result]:
        gpus = 1 / _TASKS_PER_GPU if self.device == "cuda" else 0
        # max_calls=0 keeps a worker, and its loaded model, between tasks that use a GPU.
        remote = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_RETRIES, max_calls=0)(_run_task)
        # Inside a list the job is passed by reference, and fetched once by each worker.
        key, stored = uuid.uuid4().hex, [ray.put(job)]

        def submit(paths: list[Path]) -> Future[Result]:
            absolute = [path.absolute() for path in paths]
            future: Future[Result] = remote.remote(key, stored, self.device, absolute).future()
            return future

        try:
            yield from in_order(submit, tasks, _TASKS_AHEAD_PER_SLOT * self.slots)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, SircplusError):
                raise cause from None
            raise SircplusError(f"A Ray task failed: {error}") from error


@contextmanager
def connect(address: str, device: DeviceChoice) -> Iterator[RayWorkers]:
    """`local` starts a cluster on this machine's loopback address, for the length of the job."""
    try:
        with ExitStack() as patches:
            options = _confine_local_cluster(patches) if address == "local" else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot use the Ray cluster at {address}: {error}") from error
    try:
        resources = ray.cluster_resources()
        gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
        if device == "cuda" and not gpus:
            raise UsageError(
                f"--device cuda needs GPUs, and the Ray cluster at {address} has none."
            )
        on_gpus = gpus > 0 and device != "cpu"
        slots = max(1, gpus * _TASKS_PER_GPU if on_gpus else cpus)
        yield RayWorkers(
            open_backend("auto" if on_gpus else "cpu"), "cuda" if on_gpus else "cpu", slots
        )
    finally:
        ray.shutdown()


def _confine_local_cluster(patches: ExitStack) -> dict[str, Any]:
    """Ray has no options for either of these."""
    # On Linux it listens on every interface, and runs the code of whoever connects. With this
    # switch, meant for laptops, it stays on loopback.
    patches.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
    patches.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    # Without the dashboard, its process only gathers usage statistics, and it asks the clouds'
    # metadata addresses where it runs even when reporting is off.
    patches.enter_context(patch("ray._private.node.Node.start_api_server"))
    return {"num_cpus": available_cores(), "include_dashboard": False}


def _run_task(key: str, stored: list[Any], device: DeviceChoice, paths: list[Path]) -> Any:
    if key not in _loaded:
        _loaded.clear()
        claim_process()
        _loaded[key] = ray.get(stored[0])(open_backend(device, threads=1))
    return _loaded[key](paths)
