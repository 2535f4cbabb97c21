"""Decoding on threads, within a memory budget, with no cheap image behind a costly one."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from sircplus.errors import SircplusError
from sircplus.images import child
from sircplus_service.inference.batcher import DecodedImage
from sircplus_service.inference.order import Order, encoded
from sircplus_service.inference.scheduling import FairQueue, work_in_background
from sircplus_service.memory import Budget
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import MEGABYTE

# One decode leaves this share of the budget to the others, and never waits for less to be in use.
_LEFT_SHARE = 1 / 8
_FILE_WEIGHT = 32  # a long file is slow too, even if it decodes in little memory
_RECHECK_SECONDS = 0.01


class _PutAsideError(SircplusError):
    """Leaves a decode before its pixels. `decode` lets only sircplus's own errors through."""


class _Pool:
    """The threads for one weight of images, which fills the budget up to the share `ceiling`."""

    def __init__(self, threads: int, most_mb: float, ceiling: float, niceness: int) -> None:
        self.most_bytes, self.ceiling = MEGABYTE * most_mb, ceiling
        self.threads = ThreadPoolExecutor(threads, "decode", partial(work_in_background, niceness))
        self.waiting: FairQueue[tuple[Order, int]] = FairQueue()
        self.first_in_line = threading.Lock()  # for memory
        self.busy_since: dict[int, float] = {}

    def stuck(self, seconds: float) -> int:
        return sum(time.monotonic() - since > seconds for since in self.busy_since.copy().values())


class Decoders:
    """An image starts among the lightest, and moves on when it asks for more memory."""

    def __init__(
        self,
        threads: int,
        memory: Budget,
        max_pixels: int,
        metrics: Metrics,
        decoded: Callable[[DecodedImage], None],
    ) -> None:
        self._threads, self._memory, self._max_pixels = threads, memory, max_pixels
        self._metrics, self._decoded = metrics, decoded
        self._lock = threading.Lock()  # for the queues and the budget
        self._pools = (
            _Pool(threads, 32, 1, niceness=0),  # ordinary JPEGs: any other file asks for more
            _Pool(threads, 96, 1, niceness=0),  # other web images
            _Pool(threads, 512, 7 / 8, niceness=5),  # cameras' photos
            _Pool(threads, math.inf, 3 / 4, niceness=5),
        )
        child.call(int, memory=MEGABYTE, seconds=1)  # so that the first PNG need not start one

    def submit(self, order: Order, place: int, file_bytes: int, size: int = 0) -> None:
        """Queue one image of an order, which is known to need `size` bytes of memory."""
        weight = max(size, _FILE_WEIGHT * file_bytes)
        pool = next(pool for pool in self._pools if weight <= pool.most_bytes)
        with self._lock:
            pool.waiting.put(order, (order, place))
        pool.threads.submit(self._decode_next, pool)

    def stuck(self, seconds: float) -> int:
        """How many threads have spent longer than `seconds` on one image."""
        return sum(pool.stuck(seconds) for pool in self._pools)

    def are_blocked(self, seconds: float) -> bool:
        """Whether those are all the threads of a light weight. Heavy images may take that long."""
        return any(pool.stuck(seconds) == self._threads for pool in self._pools[:2])

    def close(self) -> None:
        """Drop the waiting images, and do not wait for those under way."""
        for pool in self._pools:
            pool.threads.shutdown(wait=False, cancel_futures=True)

    def _decode_next(self, pool: _Pool) -> None:
        with self._lock:
            order, place = pool.waiting.pop()
        if (file := order.files.get(place)) is None:
            return
        started = time.perf_counter()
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

    @contextmanager
    def _reserve(
        self, pool: _Pool, order: Order, place: int, file_bytes: int, wanted: int
    ) -> Iterator[int]:
        size = wanted + file_bytes  # the file is no upload any more if its client leaves
        if size > pool.most_bytes:
            self.submit(order, place, file_bytes, size)
            raise _PutAsideError
        size = min(size, int((1 - _LEFT_SHARE) * self._memory.capacity))
        self._wait_for_memory(pool, order, size)
        pool.busy_since[threading.get_ident()] = time.monotonic()
        try:
            yield max(0, size - file_bytes)
        finally:
            del pool.busy_since[threading.get_ident()]
            with self._lock:
                self._memory.add(-size)

    def _wait_for_memory(self, pool: _Pool, order: Order, size: int) -> None:
        capacity = self._memory.capacity
        ceiling = max(pool.ceiling * capacity, size + _LEFT_SHARE * capacity)
        with pool.first_in_line:
            while order.is_wanted:
                with self._lock:
                    if self._memory.take(size, ceiling):
                        return
                time.sleep(_RECHECK_SECONDS)  # another worker could not notify us
        raise _PutAsideError
