"""A limit on how much of something is in use at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sircplus_service.errors import OverloadedError


class Budget:
    """Refuses at once instead of waiting, so that overload never turns into delay or memory."""

    def __init__(self, capacity: int, refusal: str) -> None:
        self.capacity = capacity
        self.used = 0
        self._refusal = refusal
        self._lock = threading.Lock()

    def check(self, amount: int) -> None:
        if self.used + amount > self.capacity:
            raise OverloadedError(f"{self._refusal} Try again shortly.")

    def take(self, amount: int) -> None:
        with self._lock:
            self.check(amount)
            self.used += amount

    def give_back(self, amount: int) -> None:
        with self._lock:
            self.used -= amount

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)
