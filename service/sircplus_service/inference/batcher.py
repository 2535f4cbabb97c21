"""Gathering decoded images into batches for the engine."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

from sircplus.arrays import Array
from sircplus.backends.base import Backend, Demand
from sircplus.classifier import Outcome
from sircplus.errors import InferenceError
from sircplus_service.inference.order import Order
from sircplus_service.inference.scheduling import FairQueue, work_in_background
from sircplus_service.observability.metrics import Metrics

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_SINGLES_SECONDS = 10


class DecodedImage(NamedTuple):
    order: Order
    place: int
    pixels: list[Array]
    queued_at: float


class Batcher:
    """A free lane takes the images that are waiting, when and as far as its back end says."""

    def __init__(self, backend: Backend, metrics: Metrics, admitted: Callable[[], int]) -> None:
        self._backend = backend
        self._metrics = metrics
        self._admitted = admitted
        self._waiting: FairQueue[DecodedImage] = FairQueue()
        self._changed = threading.Condition()
        self._busy_since: dict[int, float] = {}
        self._exclusive = False
        self._closed = False
        self._seconds_per_image = math.inf
        self._last_single_at = -math.inf
        self.failures_in_a_row = 0
        self._lanes = [
            threading.Thread(target=self._run_lane, args=(lane,), name=f"lane-{lane}", daemon=True)
            for lane in range(backend.lanes)
        ]
        for thread in self._lanes:
            thread.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._busy_since)

    def submit(self, image: DecodedImage) -> None:
        with self._changed:
            self._waiting.put(image.order, image)
            if image.order.size == 1:
                self._last_single_at = image.queued_at
            self._changed.notify()

    def attempt(self, inference: Callable[[], Result]) -> Result | None:
        """Run something on the engine, and keep count of its failures."""
        try:
            result = inference()
        except Exception:
            logger.exception("An inference failed")
            self.failures_in_a_row += 1
            return None
        self.failures_in_a_row = 0
        return result

    def is_stuck(self, seconds: float) -> bool:
        """Whether a lane has died, or has spent longer than `seconds` on one batch."""
        oldest = min(list(self._busy_since.values()), default=math.inf)
        return time.perf_counter() - oldest > seconds or not all(t.is_alive() for t in self._lanes)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run_lane(self, lane: int) -> None:
        work_in_background()
        while self._run_next(lane):
            pass

    def _run_next(self, lane: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._waiting and not self._exclusive))
            if self._closed:
                return False
            turn = self._backend.turn(self._demand())
            self._changed.wait_for(lambda: len(self._waiting) >= turn.enough, turn.patience)
            if not (batch := self._take(turn.images)):
                return True
            self._exclusive = turn.exclusive
            if self._waiting and not turn.exclusive:
                self._changed.notify()
            self._busy_since[lane] = time.perf_counter()
        with nullcontext() if turn.exclusive else self._backend.side_by_side():
            outcomes = self._classify(batch)
        with self._changed:
            seconds = time.perf_counter() - self._busy_since.pop(lane)
            self._seconds_per_image = seconds / len(batch)
            if turn.exclusive:
                self._exclusive = False
                self._changed.notify(len(self._waiting))
        for image, outcome in zip(batch, outcomes, strict=True):
            image.order.deliver(image.place, outcome)
        return True

    def _demand(self) -> Demand:
        """While single images come, a batch counts as one, so that the lanes' turns stay short."""
        singles_come = time.perf_counter() < self._last_single_at + _SINGLES_SECONDS
        waiting = self._waiting.requests if singles_come else len(self._waiting)
        return Demand(waiting, self._admitted(), len(self._busy_since), self._seconds_per_image)

    def _take(self, size: int) -> list[DecodedImage]:
        batch: list[DecodedImage] = []
        while self._waiting and len(batch) < size:
            if batch and self._waiting.peek().order.classifier is not batch[0].order.classifier:
                break
            if (image := self._waiting.pop()).order.is_wanted:
                batch.append(image)
        return batch

    def _classify(self, batch: list[DecodedImage]) -> list[Outcome]:
        self._metrics.batch_size.observe(len(batch))
        for image in batch:
            self._metrics.time("queue", time.perf_counter() - image.queued_at)
        classify, pixels = batch[0].order.classifier.classify, [image.pixels for image in batch]
        outcomes = self.attempt(lambda: classify(pixels, timer=self._metrics.time))
        failure: Outcome = InferenceError("The inference failed. The service's log has the cause.")
        return outcomes or [failure] * len(batch)
