"""Working through a large body without holding up the other threads."""

import io
import time
from collections.abc import Iterator

_SLICE_BYTES = 64 * 1024
# Up to this size, unpacking a body takes about a millisecond, and so needs no thread.
INLINE_BYTES = 256 * 1024


def slices(data: bytes | memoryview) -> Iterator[bytes]:
    """A call into C holds the GIL, so each gets little, and others get their turn in between."""
    for start in range(0, len(data), _SLICE_BYTES):
        yield bytes(data[start : start + _SLICE_BYTES])
        if len(data) > INLINE_BYTES:
            time.sleep(0)


def copy_of(data: memoryview) -> bytes:
    """The same as `bytes(data)`, made in slices."""
    copy = io.BytesIO()
    copy.writelines(slices(data))
    return copy.getvalue()
