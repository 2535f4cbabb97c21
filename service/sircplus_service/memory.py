"""A worker's memory: its shares, the budgets that workers pool, and giving it back."""

import ctypes
import logging
import platform
from collections.abc import MutableSequence
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple, Self

from sircplus.process import available_memory
from sircplus_service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)

_USABLE = 0.95  # the rest is for libraries' code and the kernel's buffers
_LANE_BYTES = 48 * MEGABYTE  # a batch's activations
_DECODER_BYTES = 32 * MEGABYTE  # an idle decoding process
_CONNECTION_BYTES = 64 * 1024
_LEAST_SPARE = 256 * MEGABYTE

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Shares(NamedTuple):
    """In bytes, except for the number of `connections`."""

    decodes: int
    uploads: int
    review_backlog: int
    connections: int


def share_out(settings: Settings, used: int, bundle: int, image: int) -> Shares:
    """Divide a worker's spare memory among its limits.

    It has `used` so many bytes, `bundle` of them for a model whose input takes `image` bytes.
    """
    limit = MEGABYTE * settings.max_memory_mb if settings.max_memory_mb else available_memory()
    reload = 1.5 * bundle
    queue = 2 * settings.max_queue * image  # of single images, and of batches
    working = used + reload + queue + _LANE_BYTES * settings.worker_threads
    spare = _USABLE * limit / settings.worker_count - working
    idle = _DECODER_BYTES * (settings.worker_threads + 1)  # it comes out of the decodes' share
    if spare < (least := _LEAST_SPARE + 2 * idle):
        logger.warning(
            "The memory limit of %d MB may be passed: give the service %d MB, or fewer workers.",
            limit / MEGABYTE,
            (working + least) * settings.worker_count / _USABLE / MEGABYTE,
        )
    sixteenth = max(spare, _LEAST_SPARE) / 16 / MEGABYTE
    busy = max(9 * sixteenth - idle / MEGABYTE, 9 * _LEAST_SPARE / 16 / MEGABYTE)
    # On a large machine: one image at the pixel limit, and a large photo on each thread.
    decodes = settings.max_decode_mb or min(busy, 3072 + 256 * settings.worker_threads)
    uploads = settings.max_upload_mb or min(5 * sixteenth, 2048)
    return Shares(
        decodes=int(MEGABYTE * decodes),
        uploads=int(MEGABYTE * uploads),
        review_backlog=int(MEGABYTE * min(sixteenth, 256)),
        connections=max(1024, int(MEGABYTE * sixteenth / _CONNECTION_BYTES)),
    )


def unmap_large_blocks() -> None:
    """Return large freed blocks to the system. Left alone, glibc keeps them for each thread."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 8 * MEGABYTE)  # above a batch of pixels
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 16 * MEGABYTE)


def release_freed_memory() -> None:
    """Return small freed blocks to the system. It takes milliseconds."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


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
