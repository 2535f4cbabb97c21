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
from sircplus_service.settings import MEGABYTE

# An upload has stalled if this many bytes more take longer than this.
_STEP_BYTES, _STEP_SECONDS = 64 * 1024, 1
# A body that takes over 1/64 of the memory must leave 1/8 of it to the smaller ones.
_SMALL_SHARE, _LARGE_CEILING = 1 / 64, 7 / 8


@dataclass(eq=False)
class _Upload:
    patience: asyncio.Timeout
    buffer: io.BytesIO = field(default_factory=io.BytesIO)
    copies: int = 0  # unknown until its first bytes have come
    charged: int = 0
    stepped_at: float = field(default_factory=time.monotonic)


class Bodies:
    """For the event loop only. A form or JSON counts twice, as its images are copied out of it."""

    def __init__(self, max_body_mb: float, capacity: int) -> None:
        self._max_body_mb = max_body_mb
        self._capacity = capacity
        self._used = 0
        self._arriving: set[_Upload] = set()

    async def read(self, request: Request, held: ExitStack) -> bytes:
        """The bytes count as they come, and until `held` closes."""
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
        self._used += upload.copies * size - upload.charged
        upload.charged = upload.copies * size
        upload.buffer.write(chunk)

    def _make_room(self, upload: _Upload, size: int) -> None:
        """Raise unless a body of `size` fits, once stalled uploads have been given up."""
        if size > MEGABYTE * self._max_body_mb:
            raise BodyTooLargeError(
                f"The body is over the limit (max-body-mb) of {self._max_body_mb:g} MB."
            )
        need, ceiling = size * max(1, upload.copies), float(self._capacity)
        if need > _SMALL_SHARE * ceiling:
            ceiling *= _LARGE_CEILING
        if self._used - upload.charged + need <= ceiling:
            return
        limit = f"the limit (max-upload-mb) of {self._capacity / MEGABYTE:.4g} MB"
        if need > ceiling:
            raise BodyTooLargeError(
                f"The body would take over {_LARGE_CEILING:.0%} of {limit}. A form or JSON takes "
                "twice its size."
            )
        since = time.monotonic() - _STEP_SECONDS
        stalled = [each for each in self._arriving - {upload} if each.stepped_at < since]
        stalled.sort(key=lambda each: each.charged)
        while self._used - upload.charged + need > ceiling:
            if not stalled or not stalled[-1].charged:
                raise OverloadedError(f"Uploads in flight fill {limit}. Try again shortly.")
            stalled[-1].patience.reschedule(0)
            self._release(stalled.pop())

    def _release(self, upload: _Upload) -> None:
        self._arriving.discard(upload)
        self._used -= upload.charged
        upload.charged = 0
        upload.buffer.close()
