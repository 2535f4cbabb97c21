"""Reading request bodies within the limits, so that no upload can keep the others out."""

import asyncio
import io
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.requests import Request

from sircplus.errors import UsageError
from sircplus.images.decoding import SIGNATURE_BYTES, format_of
from sircplus_service.errors import BodyTooLargeError, OverloadedError, UploadTimeoutError
from sircplus_service.memory import Budget
from sircplus_service.settings import MEGABYTE

# An upload has stalled if this many bytes more take longer than this.
_STEP_BYTES, _STEP_SECONDS = 64 * 1024, 1
# A body leaves this many times its size to smaller ones, up to this share of the memory.
_TIMES_LEFT, _MOST_LEFT = 8, 1 / 8


@dataclass(eq=False)
class _Upload:
    patience: asyncio.Timeout
    buffer: io.BytesIO = field(default_factory=io.BytesIO)
    copies: int = 0  # unknown until its first bytes have come
    charged: int = 0
    stepped_at: float = field(default_factory=time.monotonic)


class Bodies:
    """Reads bodies into a budget of memory. Call it only from the event loop.

    A form or JSON counts twice, as its images are copied out of it.
    """

    def __init__(self, max_body_mb: float, memory: Budget) -> None:
        self._max_body_mb = max_body_mb
        self._memory = memory
        self._arriving: set[_Upload] = set()

    async def read(self, request: Request, held: ExitStack) -> bytes:
        """Read the whole body. Its bytes count as they come, and until `held` closes."""
        if request.headers.get("content-encoding", "identity") != "identity":
            raise UsageError("Send the body without a Content-Encoding: images are compressed.")
        request.state.body_allowance = math.inf
        upload = _Upload(asyncio.timeout(None))
        held.callback(self._release, upload)
        declared = int(request.headers.get("content-length", 0))
        self._make_room(upload, declared)
        try:
            async with upload.patience:
                self._arriving.add(upload)
                async for chunk in request.stream():
                    self._add(upload, chunk, declared)
                self._arriving.discard(upload)
                return upload.buffer.getvalue()  # which copies nothing
        except TimeoutError:
            raise UploadTimeoutError(
                "The upload stalled while others needed its memory (max-upload-mb)."
            ) from None

    async def watch(self) -> None:
        """Drop stalled uploads once half the pooled memory is used: other workers cannot do it."""
        memory = self._memory
        while memory.share < memory.capacity:
            await asyncio.sleep(_STEP_SECONDS)
            excess = min(memory.used - memory.capacity / 2, memory.own - memory.share / 2)
            self._give_up_stalled(self._arriving, excess)

    def _add(self, upload: _Upload, chunk: bytes, declared: int) -> None:
        if upload.buffer.closed:
            raise TimeoutError
        before = upload.buffer.tell()
        size = before + len(chunk)
        if size // _STEP_BYTES > before // _STEP_BYTES:
            upload.stepped_at = time.monotonic()
        if before < SIGNATURE_BYTES:
            upload.copies = (
                1 if format_of(upload.buffer.getvalue() + chunk[:SIGNATURE_BYTES]) else 2
            )
        self._make_room(upload, max(size, declared))
        self._memory.add(upload.copies * size - upload.charged)
        upload.charged = upload.copies * size
        upload.buffer.write(chunk)

    def _make_room(self, upload: _Upload, size: int) -> None:
        """Raise unless a body of `size` fits, once stalled uploads have been given up."""
        if size > MEGABYTE * self._max_body_mb:
            raise BodyTooLargeError(
                f"The body is over the limit (max-body-mb) of {self._max_body_mb:g} MB."
            )
        need, capacity = size * max(1, upload.copies), self._memory.capacity
        ceiling = capacity - min(_TIMES_LEFT * need, _MOST_LEFT * capacity)
        if (excess := self._memory.used - upload.charged + need - ceiling) <= 0:
            return
        limit = f"the limit (max-upload-mb) of {capacity / MEGABYTE:.4g} MB"
        if need > ceiling:
            raise BodyTooLargeError(
                f"The body would take over {1 - _MOST_LEFT:.0%} of {limit}. A form or JSON takes "
                "twice its size."
            )
        if not self._give_up_stalled(self._arriving - {upload}, excess):
            raise OverloadedError(f"Uploads in flight fill {limit}. Try again shortly.")

    def _give_up_stalled(self, uploads: set[_Upload], excess: float) -> bool:
        """Drop stalled uploads, the largest first. Returns whether that freed `excess` bytes."""
        since = time.monotonic() - _STEP_SECONDS
        stalled = [each for each in uploads if each.charged and each.stepped_at < since]
        stalled.sort(key=lambda each: each.charged)
        while excess > 0 and stalled:
            excess -= stalled[-1].charged
            stalled[-1].patience.reschedule(0)
            self._release(stalled.pop())
        return excess <= 0

    def _release(self, upload: _Upload) -> None:
        self._arriving.discard(upload)
        self._memory.add(-upload.charged)
        upload.charged = 0
        upload.buffer.close()
