"""Gathering decoded images into batches for the engine."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sircplus.arrays import Array
from sircplus.backends.hardware import Hardware
from sircplus.classifier import Outcome, SelectiveClassifier
from sircplus.errors import InferenceError
from sircplus_service.metrics import Metrics

logger = logging.getLogger(__name__)

# While one GPU lane scores and answers, the other keeps the device busy.
_GPU_LANES = 2
# A CPU gains little from a batch, and everyone in it waits for its last image.
_CPU_BATCH = 4
# But with a tiny network the fixed cost of scoring dominates, so a batch may grow to this long.
_SHORT_BATCH_SECONDS = 0.004
_LARGEST_BATCH = 32


@dataclass
class Job:
    """One image. It stays with the classifier that admitted it, also across a reload."""

    classifier: SelectiveClassifier
    pixels: Array
    is_wanted: Callable[[], bool]
    deliver: Callable[[Outcome], None]
    queued_at: float = field(default_factory=time.perf_counter)


class Batcher:
    """A free lane takes what is waiting at once. Batches form only while every lane is busy.

    On a CPU, fewer images than cores run as one batch on all cores. From then on each core is a
    lane of its own, which is slower for one image and faster for many.
    """

    def __init__(self, hardware: Hardware, metrics: Metrics, load: Callable[[], int]) -> None:
        self._hardware = hardware
        self._metrics = metrics
        self._load = load
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition()
        self._busy_since: dict[int, float] = {}
        self._running_wide = False
        self._closed = False
        self._short_batch = 0
        self.failures_in_a_row = 0
        self._lanes = [
            threading.Thread(target=self._run_lane, args=(lane,), name=f"lane-{lane}", daemon=True)
            for lane in range(_GPU_LANES if hardware.accelerated else hardware.threads)
        ]
        for thread in self._lanes:
            thread.start()

    def submit(self, jobs: list[Job]) -> None:
        with self._changed:
            self._waiting.extend(jobs)
            self._changed.notify()

    def is_stuck(self, seconds: float) -> bool:
        """Whether a lane has died, or has spent longer than `seconds` on one batch."""
        oldest = min(list(self._busy_since.values()), default=math.inf)
        return time.perf_counter() - oldest > seconds or not all(t.is_alive() for t in self._lanes)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._lanes:
            thread.join(timeout=5)

    def _run_lane(self, lane: int) -> None:
        while self._run_next(lane):
            pass

    def _run_next(self, lane: int) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or (self._waiting and not self._running_wide)
            )
            if self._closed:
                return False
            cpu = not self._hardware.accelerated
            wide = cpu and not self._busy_since and self._load() < len(self._lanes)
            if not (batch := self._take(wide)):
                return True
            self._running_wide = wide
            if self._waiting and not wide:
                self._changed.notify()
            self._busy_since[lane] = time.perf_counter()
        outcomes = self._classify(batch, wide)
        with self._changed:
            seconds = time.perf_counter() - self._busy_since.pop(lane)
            self._short_batch = min(
                int(_SHORT_BATCH_SECONDS * len(batch) / seconds), _LARGEST_BATCH
            )
            if wide:
                self._running_wide = False
                self._changed.notify(len(self._waiting))
        for job, outcome in zip(batch, outcomes, strict=True):
            job.deliver(outcome)
        return True

    def _take(self, wide: bool) -> list[Job]:
        size = self._hardware.batch_size
        if not (wide or self._hardware.accelerated):
            share = math.ceil(len(self._waiting) / len(self._lanes))
            size = max(min(_CPU_BATCH, share), self._short_batch)
        batch: list[Job] = []
        while self._waiting and len(batch) < size:
            if batch and self._waiting[0].classifier is not batch[0].classifier:
                break
            if (job := self._waiting.popleft()).is_wanted():
                batch.append(job)
        return batch

    def _classify(self, batch: list[Job], wide: bool) -> list[Outcome]:
        self._metrics.batch_size.observe(len(batch))
        for job in batch:
            self._metrics.time("queue", time.perf_counter() - job.queued_at)
        try:
            pixels = np.stack([job.pixels for job in batch])
            outcomes = batch[0].classifier.classify(pixels, alone=wide, timer=self._metrics.time)
        except Exception:
            logger.exception("An inference failed", extra={"batch_size": len(batch)})
            self.failures_in_a_row += 1
            return [InferenceError("The inference failed. The service's log has the cause.")] * len(
                batch
            )
        self.failures_in_a_row = 0
        return outcomes
