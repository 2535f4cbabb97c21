"""Working through a large body without holding up the other threads."""

import io
import time
from collections.abc import Iterator

_SLICE_BYTES = 64 * 1024
# A pause takes longer than a slice of a form does, so there is not one after each.
_TURN_SECONDS = 0.00025
# Up to this size, unpacking a body takes about a millisecond, and so needs no thread.
INLINE_BYTES = 256 * 1024


def slices(data: bytes | memoryview) -> Iterator[bytes]:
    """Yield the data in small pieces, with pauses, since a call into C holds the GIL."""
    paused_at = time.perf_counter()
    for start in range(0, len(data), _SLICE_BYTES):
        yield bytes(data[start : start + _SLICE_BYTES])
        if len(data) > INLINE_BYTES and time.perf_counter() > paused_at + _TURN_SECONDS:
            time.sleep(0)
            paused_at = time.perf_counter()


def copy_of(data: memoryview) -> bytes:
    """The same as `bytes(data)`, made in slices."""
    copy = io.BytesIO()
    copy.writelines(slices(data))
    return copy.getvalue()
