"""Memory that the workers draw on together, so that many of them can still take a large image."""

from collections.abc import MutableSequence
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple, Self


class Budget:
    """Each worker brings a `share` of bytes, and counts what it takes in its own place of `held`.

    So there is no lock for a dying worker to keep. One thread of a worker may use it at a time.
    """

    def __init__(
        self, share: int, held: MutableSequence[int] | None = None, worker: int = 0
    ) -> None:
        self._held, self._worker = (held, worker) if held else ([0], 0)
        self.share, self.capacity = share, share * len(self._held)

    @property
    def used(self) -> int:
        """What all workers hold."""
        return sum(self._held[:])

    @property
    def own(self) -> int:
        """What this worker holds."""
        return self._held[self._worker]

    def add(self, size: int) -> None:
        """Count bytes as held, or with a negative size give them back."""
        self._held[self._worker] += size

    def take(self, size: int, ceiling: float) -> bool:
        """Hold `size` bytes, unless that would take the total past `ceiling`."""
        if self.used + size > ceiling:
            return False
        self.add(size)
        if not (fits := self.used <= ceiling):  # another worker took the last room meanwhile
            self.add(-size)
        return fits


class Ledger(NamedTuple):
    """The bytes that each worker holds, in memory that all of them see."""

    decodes: Any = None
    uploads: Any = None

    @classmethod
    def shared_by(cls, workers: int) -> Self:
        """A new ledger, to pass to each worker's process as it starts."""
        return cls(RawArray("q", workers), RawArray("q", workers))

    def write_off(self, worker: int) -> None:
        """Give back what a dead worker held."""
        self.decodes[worker] = self.uploads[worker] = 0
