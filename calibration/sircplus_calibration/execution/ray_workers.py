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

from sircplus.backends.base import Backend
from sircplus.backends.choice import DeviceChoice, open_backend, parse_device
from sircplus.errors import SircplusError, UsageError
from sircplus.parallel import in_order
from sircplus.process import claim_process
from sircplus_calibration.execution.tasks import FileWork, Result
from sircplus_calibration.run_log import logger

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # read when Ray is imported, as is the next
os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")

import ray

from sircplus_calibration.execution import local_ray

_RETRIES = 5
_TASKS_AHEAD_PER_SLOT = 4
# Decoding on the CPU is what limits a GPU, so several tasks share one.
_TASKS_PER_GPU = 4
# Ray gives a task its GPU by hiding the others, but CUDA looks only once in a process, so a reused
# worker would stay on its first. Instead it sees them all, and opens the one that it was given.
_ON_A_GPU = {
    "num_gpus": 1 / _TASKS_PER_GPU,
    "runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
}

# In a worker process: the job whose model is loaded, by its key and device.
_loaded: dict[tuple[str, str], Callable[[list[Path]], Any]] = {}


@dataclass(frozen=True)
class RayWorkers:
    """`backend` is the driver's. Each worker opens its own with `open_on_worker`."""

    backend: Backend
    on_gpus: bool
    open_on_worker: Callable[[DeviceChoice, int], Backend] = open_backend

    def map(self, job: FileWork[Result], tasks: Iterable[list[Path]]) -> Iterator[Result]:
        """One result for each task, in order. Tasks that wait are what an autoscaler acts on."""
        resources = ray.cluster_resources()
        slots = max(1, int(resources.get("GPU" if self.on_gpus else "CPU", 0)))
        slots *= _TASKS_PER_GPU if self.on_gpus else 1
        needs = _ON_A_GPU if self.on_gpus else {}
        # max_calls=0 keeps a worker, and its loaded model, between tasks that use a GPU.
        remote = ray.remote(num_cpus=1, max_retries=_RETRIES, max_calls=0, **needs)(_run_task)
        # Inside a list the job is passed by reference, and fetched once by each worker.
        key, stored = uuid.uuid4().hex, [ray.put((job, self.open_on_worker))]

        def submit(paths: list[Path]) -> Future[Result]:
            absolute = [path.absolute() for path in paths]
            future: Future[Result] = remote.remote(key, stored, absolute).future()
            return future

        try:
            yield from in_order(submit, tasks, _TASKS_AHEAD_PER_SLOT * slots)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, SircplusError):
                raise cause from None
            raise SircplusError(f"A Ray task failed: {error}") from error


@contextmanager
def connect(address: str, device: DeviceChoice) -> Iterator[RayWorkers]:
    """`local` starts a cluster on this machine's loopback address, for the length of the job."""
    if parse_device(device)[1] is not None:
        raise UsageError("Ray chooses each task's GPU. Give --device without a number.")
    try:
        with ExitStack() as stack:
            options = stack.enter_context(local_ray.confined()) if address == "local" else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot use the Ray cluster at {address}: {error}") from error
    try:
        yield cluster_workers(device, can_grow=address != "local")
    finally:
        ray.shutdown()


def cluster_workers(device: DeviceChoice, *, can_grow: bool) -> RayWorkers:
    """The workers of the connected cluster. `auto` takes GPUs only if it has some now."""
    has_gpus = ray.cluster_resources().get("GPU", 0) > 0
    if device == "cuda" and not has_gpus:
        if not can_grow:
            raise UsageError("--device cuda needs GPUs, and Ray finds none on this machine.")
        logger.warning(
            "The Ray cluster has no GPUs now. Asking for some, and waiting for its autoscaler. If "
            "it cannot add any, stop this and use --device cpu."
        )
    on_gpus = device == "cuda" or (has_gpus and device != "cpu")
    return RayWorkers(open_backend("auto" if on_gpus else "cpu"), on_gpus)


def _run_task(key: str, stored: list[Any], paths: list[Path]) -> Any:
    device = _assigned_device()
    if (key, device) not in _loaded:
        _loaded.clear()
        claim_process()
        job, open_on_worker = ray.get(stored[0])
        _loaded[key, device] = job(open_on_worker(device, 1))
    return _loaded[key, device](paths)


def _assigned_device() -> DeviceChoice:
    """Ray names a GPU as the node's CUDA_VISIBLE_DEVICES does; CUDA counts along that list."""
    if not (assigned := ray.get_runtime_context().get_accelerator_ids().get("GPU")):
        return "cpu"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{visible.split(',').index(assigned[0]) if visible else assigned[0]}"
