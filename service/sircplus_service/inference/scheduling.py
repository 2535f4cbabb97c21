"""The order in which waiting images get a thread, and those threads a core."""

import os
import sys
from collections import OrderedDict, deque
from contextlib import suppress
from typing import Generic, TypeVar

from sircplus_service.inference.order import Order

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    """Single images and batches take turns, and the batches take turns among themselves.

    So neither kind can get less than half of the work, however much of the other is waiting.
    """

    def __init__(self) -> None:
        self._singles: deque[Item] = deque()
        self._batches: OrderedDict[Order, deque[Item]] = OrderedDict()
        self._single_is_due = True
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def requests(self) -> int:
        """How many have something waiting."""
        return len(self._singles) + len(self._batches)

    def put(self, order: Order, item: Item) -> None:
        line = self._batches.setdefault(order, deque()) if order.size > 1 else self._singles
        line.append(item)
        self._length += 1

    def peek(self) -> Item:
        return self._next_line()[0]

    def pop(self) -> Item:
        line = self._next_line()
        self._single_is_due = line is not self._singles
        if self._single_is_due:
            order, _ = self._batches.popitem(last=False)
            if len(line) > 1:
                self._batches[order] = line
        self._length -= 1
        return line.popleft()

    def _next_line(self) -> deque[Item]:
        if self._singles and (self._single_is_due or not self._batches):
            return self._singles
        return next(iter(self._batches.values()))


def work_in_background(niceness: int = 0) -> None:
    """Make this thread, once woken, wait for a core instead of pushing another thread off one.

    That would often be the thread that woke it, which still holds the GIL, and so stall them all.
    """
    if sys.platform == "linux":  # elsewhere it would hold for the whole process
        with suppress(OSError):
            os.nice(max(0, niceness - os.nice(0)))  # it may have inherited some
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
