"""Decoding on threads, within a memory budget, with no cheap image behind a costly one."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from sircplus.errors import ImageTooLargeError, SircplusError
from sircplus_service.budgets import Budget
from sircplus_service.inference.batcher import DecodedImage
from sircplus_service.inference.fair_queue import FairQueue
from sircplus_service.inference.order import Order
from sircplus_service.inference.previews import encoded
from sircplus_service.inference.scheduling import work_in_background
from sircplus_service.memory import release_freed_memory
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import MEGABYTE


class _Weight(NamedTuple):
    """A class of images. The file's size and the decode's memory both stand for its time."""

    file_mb: float
    decode_mb: float
    ceiling: float  # the share of the budget up to which it fills it
    niceness: int


_WEIGHTS = (
    _Weight(1, 32, 1, 0),  # web images
    _Weight(16, 256, 7 / 8, 5),  # cameras' photos
    _Weight(math.inf, math.inf, 3 / 4, 5),
)
# A decode passes its ceiling rather than wait for less to be in use, which may never happen.
_IN_USE_SHARE = 1 / 8
_TRIM_BYTES = 64 * MEGABYTE
_RECHECK_SECONDS = 0.1


class _PutAsideError(SircplusError):
    """Leaves a decode before its pixels. `decode` lets only sircplus's own errors through."""


class _Pool:
    """The threads for one weight."""

    def __init__(self, weight: _Weight, threads: int) -> None:
        self.weight, self.threads = weight, threads
        self.waiting: FairQueue[tuple[Order, int]] = FairQueue()
        self.changed = threading.Condition()
        self.busy_since: dict[int, float] = {}
        self.waiting_for_memory: deque[int] = deque()

    def put(self, order: Order, place: int) -> None:
        with self.changed:
            self.waiting.put(order, (order, place))
            self.changed.notify()

    def stuck(self, seconds: float) -> int:
        return sum(
            time.perf_counter() - since > seconds for since in self.busy_since.copy().values()
        )


class Decoders:
    """An image starts among the lightest, and moves on when its header shows that it is heavier."""

    def __init__(
        self,
        threads: int,
        memory: Budget,
        max_pixels: int,
        metrics: Metrics,
        decoded: Callable[[DecodedImage], None],
    ) -> None:
        self._memory, self._freed = memory, threading.Condition()
        self._max_pixels = max_pixels
        self._metrics = metrics
        self._decoded = decoded
        self._closed = False
        self._pools = [_Pool(weight, threads) for weight in _WEIGHTS]
        for pool in self._pools:
            for _ in range(threads):
                threading.Thread(target=self._run, args=(pool,), name="decode", daemon=True).start()

    def submit(self, order: Order, place: int, file_bytes: int, decode_bytes: int = 0) -> None:
        """Queue one image of an order."""
        next(
            pool
            for pool in self._pools
            if file_bytes <= MEGABYTE * pool.weight.file_mb
            and decode_bytes <= MEGABYTE * pool.weight.decode_mb
        ).put(order, place)

    def stuck(self, seconds: float) -> int:
        """How many threads have spent longer than `seconds` on one image."""
        return sum(pool.stuck(seconds) for pool in self._pools)

    def are_blocked(self, seconds: float) -> bool:
        """Whether those are all the threads for some weight."""
        return any(pool.stuck(seconds) == pool.threads for pool in self._pools)

    def close(self) -> None:
        """A decode cannot be interrupted, so none is waited for."""
        self._closed = True
        for pool in self._pools:
            with pool.changed:
                pool.changed.notify_all()

    def _run(self, pool: _Pool) -> None:
        work_in_background(pool.weight.niceness)
        while self._run_next(pool):
            pass

    def _run_next(self, pool: _Pool) -> bool:
        with pool.changed:
            pool.changed.wait_for(lambda: self._closed or pool.waiting)
            if self._closed:
                return False
            order, place = pool.waiting.pop()
        if (file := order.files.get(place)) is None:
            return True
        started = pool.busy_since[threading.get_ident()] = time.perf_counter()
        reserve = partial(self._reserve, pool, order, place, len(file))
        try:
            pixels = order.decode(file, max_pixels=self._max_pixels, reserve=reserve)
        except _PutAsideError:
            pass
        except SircplusError as error:
            order.deliver(place, type(error)(str(error)))  # its traceback would hold the picture
        else:
            if order.thumbnail:
                order.deliver(place, encoded(pixels[0]))
            else:
                self._metrics.time("decode", time.perf_counter() - started)
                self._decoded(DecodedImage(order, place, pixels, time.perf_counter()))
        del pool.busy_since[threading.get_ident()]
        return True

    @contextmanager
    def _reserve(
        self, pool: _Pool, order: Order, place: int, file_bytes: int, decode_bytes: int
    ) -> Iterator[None]:
        size = decode_bytes + file_bytes  # which is no upload any more if its client leaves
        if size > self._memory.capacity:
            raise ImageTooLargeError(
                f"Decoding the image would take {size / MEGABYTE:,.0f} MB. The limit "
                f"(max-decode-mb) is {self._memory.capacity / MEGABYTE:,.0f} MB."
            )
        if decode_bytes > MEGABYTE * pool.weight.decode_mb:
            self.submit(order, place, file_bytes, decode_bytes)
            raise _PutAsideError
        self._wait_for_memory(pool, order, size)
        try:
            yield
        finally:
            if size > _TRIM_BYTES:
                release_freed_memory()
            with self._freed:
                self._memory.add(-size)
                self._freed.notify_all()

    def _wait_for_memory(self, pool: _Pool, order: Order, size: int) -> None:
        """First come, first served within a weight."""
        capacity = self._memory.capacity
        ceiling = min(
            capacity, max(pool.weight.ceiling * capacity, size + _IN_USE_SHARE * capacity)
        )
        thread, line = threading.get_ident(), pool.waiting_for_memory
        with self._freed:
            line.append(thread)
            try:
                while order.is_wanted:
                    if line[0] == thread and self._memory.take(size, ceiling):
                        return
                    self._freed.wait(_RECHECK_SECONDS)  # another worker cannot notify
                    pool.busy_since[thread] = time.perf_counter()
                raise _PutAsideError
            finally:
                line.remove(thread)
                self._freed.notify_all()
