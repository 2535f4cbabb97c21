"""Reading request bodies within the limits."""

import math
from contextlib import ExitStack

from starlette.requests import Request

from sircplus.errors import UsageError
from sircplus_service.budget import Budget
from sircplus_service.errors import BodyTooLargeError
from sircplus_service.settings import MEGABYTE, Settings


class Bodies:
    def __init__(self, settings: Settings) -> None:
        self._megabytes, self._limit_name = min(
            (settings.max_body_mb, "max-body-mb"), (settings.max_upload_mb, "max-upload-mb")
        )
        self._memory = Budget(
            int(MEGABYTE * settings.max_upload_mb),
            f"Uploads in flight fill the limit (max-upload-mb) of {settings.max_upload_mb:g} MB.",
        )

    async def read(self, request: Request, held: ExitStack) -> bytes:
        """Counts the bytes as they come, until `held` closes."""
        if request.headers.get("content-encoding", "identity") != "identity":
            raise UsageError("Send the body without a Content-Encoding: images are compressed.")
        self._check_size(int(request.headers.get("content-length", 0)))
        request.state.body_allowance = math.inf
        chunks, size = [], 0
        held.callback(lambda: self._memory.give_back(size))
        async for chunk in request.stream():
            self._check_size(size + len(chunk))
            self._memory.take(len(chunk))
            size += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        if size > MEGABYTE * self._megabytes:
            raise BodyTooLargeError(
                f"The body is over the limit ({self._limit_name}) of {self._megabytes:g} MB."
            )
