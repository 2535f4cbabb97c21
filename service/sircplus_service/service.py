"""What one worker process holds, and the life of one prediction request in it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from sircplus.backends.base import Backend
from sircplus.classifier import Outcome
from sircplus.errors import SircplusError, UsageError
from sircplus.images.decoding import format_of
from sircplus.prediction import Prediction
from sircplus_service.budget import Budget
from sircplus_service.deployment import Deployment
from sircplus_service.errors import (
    BodyTooLargeError,
    DisconnectedError,
    EngineDownError,
    RequestTimeoutError,
    UploadTimeoutError,
)
from sircplus_service.metrics import Metrics
from sircplus_service.pipeline import Pipeline, Upload
from sircplus_service.review import ReviewFolder
from sircplus_service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)

Unpack = Callable[[bytes], Sequence[Upload]]

_RECHECK_SECONDS = 2
# Up to this size, unpacking a body on the event loop takes about a millisecond.
_INLINE_BYTES = 256 * 1024


class Service:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.deployment = Deployment(settings, backend, self.metrics)
        folder = settings.review_folder
        self._review = ReviewFolder(folder, settings, self.metrics) if folder else None
        self.pipeline = Pipeline(settings, backend, self.metrics)
        self._max_body = int(MEGABYTE * min(settings.max_body_mb, settings.max_upload_mb))
        self._upload_memory = Budget(
            int(MEGABYTE * settings.max_upload_mb),
            f"Uploads in flight fill the limit (max-upload-mb) of {settings.max_upload_mb:g} MB.",
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(job) for job in (self.deployment.watch(), self._watch_engine())
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self.pipeline.close()
            if self._review:
                self._review.close()

    def check_engine(self) -> None:
        if self.pipeline.is_down:
            raise EngineDownError("The engine cannot run. The service's log has the cause.")

    async def answer(self, request: Request, unpack: Unpack, *, partial: bool) -> list[Outcome]:
        """An outcome for each image that `unpack` finds in the body.

        Unless `partial`, one image's error is raised as the whole request's, and nothing is counted
        as a decision.
        """
        self.pipeline.queue.check(1)  # before the body is read, so that shedding load is cheap
        started, uploads = time.perf_counter(), None
        try:
            with ExitStack() as held:
                async with asyncio.timeout(self.settings.request_timeout):
                    uploads = await _unpacked(unpack, await self._read_body(request, held))
                    self.metrics.time("read", time.perf_counter() - started)
                    outcomes = await self._while_connected(request, uploads)
        except ClientDisconnect as error:
            raise DisconnectedError("The client left before its answer.") from error
        except TimeoutError as error:
            limit = f"The limit (request-timeout) is {self.settings.request_timeout:g} seconds."
            if uploads is None:
                raise UploadTimeoutError(f"The upload took too long. {limit}") from error
            raise RequestTimeoutError(f"The answer took too long. {limit}") from error

        if not partial and (
            failure := next((o for o in outcomes if isinstance(o, SircplusError)), None)
        ):
            where = f"Image {outcomes.index(failure)}: " if len(outcomes) > 1 else ""
            raise type(failure)(f"{where}{failure}")
        self._record(request, uploads, outcomes)
        self.metrics.time("total", time.perf_counter() - started)
        return outcomes

    async def _read_body(self, request: Request, held: ExitStack) -> bytes:
        """Counts the bytes as they come, so a stalled client holds only what it has sent."""
        if request.headers.get("content-encoding", "identity") != "identity":
            raise UsageError("Send the body without a Content-Encoding: images are compressed.")
        self._check_body_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        held.callback(lambda: self._upload_memory.give_back(size))
        async for chunk in request.stream():
            self._check_body_size(size + len(chunk))
            self._upload_memory.take(len(chunk))
            size += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)

    def _check_body_size(self, size: int) -> None:
        if size > self._max_body:
            name = "body" if self.settings.max_body_mb <= self.settings.max_upload_mb else "upload"
            raise BodyTooLargeError(
                f"The body is over the limit (max-{name}-mb) of {self._max_body / MEGABYTE:g} MB."
            )

    async def _while_connected(self, request: Request, uploads: Sequence[Upload]) -> list[Outcome]:
        with self.pipeline.working_on(self.deployment.classifier, uploads) as futures:
            # After the body, the only message left to receive is the disconnect.
            left = asyncio.ensure_future(request.receive())
            left.add_done_callback(lambda _: [future.cancel() for future in futures])
            try:
                return [await future for future in futures]
            except asyncio.CancelledError:
                if left.done():
                    raise ClientDisconnect from None
                raise
            finally:
                left.cancel()

    def _record(self, request: Request, uploads: Sequence[Upload], outcomes: list[Outcome]) -> None:
        answers = []
        for upload, outcome in zip(uploads, outcomes, strict=True):
            if isinstance(outcome, SircplusError):
                self.metrics.failed(outcome.code)
                continue
            outcome.request_id = request.state.request_id
            self.metrics.answered(outcome)
            answers.append(outcome)
            if self._review and isinstance(upload, bytes):
                self._review.offer(upload, outcome)
        request.state.log.update(_log_fields(answers), images=len(outcomes))

    async def _watch_engine(self) -> None:
        """Tries a failing engine on the probes: traffic stops coming once readiness is red."""
        batcher = self.pipeline.batcher
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            if batcher.failures_in_a_row:
                try:
                    await asyncio.to_thread(self.deployment.classifier.replay_probes)
                    batcher.failures_in_a_row = 0
                except Exception as error:
                    logger.error("The engine fails on the probes too: %s", error)
                    batcher.failures_in_a_row += 1
            self.metrics.engine_down.set(self.pipeline.is_down)


async def _unpacked(unpack: Unpack, body: bytes) -> Sequence[Upload]:
    if len(body) <= _INLINE_BYTES or format_of(body):  # a bare image needs no unpacking
        return unpack(body)
    return await asyncio.to_thread(unpack, body)


def _log_fields(answers: list[Prediction]) -> dict[str, object]:
    if not answers:
        return {}
    return {"bundle_id": answers[0].bundle_id, "rejected": sum(not a.accepted for a in answers)}


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
