"""Answering a prediction request, whichever route it came by."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from sircplus.bundle.manifest import Manifest
from sircplus.classifier import Outcome
from sircplus.errors import SircplusError
from sircplus.images.decoding import format_of
from sircplus.review.layout import new_prediction_id
from sircplus_service.errors import RequestTimeoutError, UploadTimeoutError
from sircplus_service.http.slices import INLINE_BYTES
from sircplus_service.inference.order import Upload
from sircplus_service.service import service_of

Unpack = Callable[[bytes], Sequence[Upload]]

# Unpacking holds the GIL: side by side, huge bodies would be no faster, and slow all else down.
_HUGE_BYTES = 16 << 20
_HUGE_BODIES = ThreadPoolExecutor(1, thread_name_prefix="unpack")


async def answer(
    request: Request, unpack: Unpack, *, fewest: tuple[int, ...], partial: bool
) -> list[Outcome]:
    """An outcome for each image that `unpack` finds in the body.

    `fewest` has 1 if the route is for single images, and 2 if it is for batches. Unless `partial`,
    one image's error is raised as the whole request's, and nothing is counted as a decision.
    """
    service, started = service_of(request), time.perf_counter()
    async with _reading(request, unpack, fewest) as uploads:
        service.metrics.time("read", time.perf_counter() - started)
        manifest = service.bundle.classifier.manifest  # a reload may come before the answer
        outcomes = await _while_connected(request, service.predictor.predict(uploads))
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, SircplusError) and not partial:
            raise type(outcome)(f"Image {index}: {outcome}" if len(outcomes) > 1 else str(outcome))
    _record(request, manifest, uploads, outcomes)
    service.metrics.time("total", time.perf_counter() - started)
    return outcomes


async def preview(request: Request, side: int) -> bytes:
    """A small copy of the image file that is the request's body."""
    async with _reading(request, lambda body: [body], (1,)) as (file,):
        assert isinstance(file, bytes)
        return await service_of(request).predictor.preview(file, side)


@asynccontextmanager
async def _reading(
    request: Request, unpack: Unpack, fewest: tuple[int, ...]
) -> AsyncIterator[Sequence[Upload]]:
    """Read and unpack the body. The timeout runs, and the body's memory counts, until exit."""
    service = service_of(request)
    service.predictor.check_room(*fewest)  # before the body is read, to shed load cheaply
    uploads, seconds = None, service.settings.request_timeout
    try:
        with ExitStack() as held:
            async with asyncio.timeout(seconds):
                uploads = await _unpacked(unpack, await service.bodies.read(request, held))
                yield uploads
    except TimeoutError as error:
        limit = f"The limit (request-timeout) is {seconds:g} seconds."
        if uploads is None:
            raise UploadTimeoutError(f"The upload took too long. {limit}") from error
        raise RequestTimeoutError(f"The answer took too long. {limit}") from error


async def _unpacked(unpack: Unpack, body: bytes) -> Sequence[Upload]:
    if len(body) <= INLINE_BYTES or format_of(body):  # a bare image needs no unpacking
        return unpack(body)
    threads = _HUGE_BODIES if len(body) > _HUGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(threads, unpack, body)


async def _while_connected(request: Request, work: asyncio.Future[list[Outcome]]) -> list[Outcome]:
    # After the body, the only message left to receive is the disconnect.
    left = asyncio.ensure_future(request.receive())
    left.add_done_callback(lambda _: work.cancel())
    try:
        return await work
    except asyncio.CancelledError:
        if left.done():
            raise ClientDisconnect from None
        raise
    finally:
        left.cancel()


def _record(
    request: Request, manifest: Manifest, uploads: Sequence[Upload], outcomes: list[Outcome]
) -> None:
    service, log = service_of(request), request.state.log
    log["images"] = len(outcomes)
    for upload, outcome in zip(uploads, outcomes, strict=True):
        if isinstance(outcome, SircplusError):
            service.metrics.errors.labels(outcome.code).inc()
            continue
        outcome.request_id = log["request_id"]
        outcome.prediction_id = new_prediction_id()
        service.metrics.answered(outcome)
        log["bundle_id"] = outcome.bundle_id
        log["rejected"] = log.get("rejected", 0) + (not outcome.accepted)
        if service.review and isinstance(upload, bytes):
            service.review.sampler.offer(upload, outcome, manifest)
