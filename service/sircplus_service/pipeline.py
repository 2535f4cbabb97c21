"""From a request's encoded images to their outcomes, within the limits."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress

from sircplus.backends.base import Backend
from sircplus.classifier import Outcome, SelectiveClassifier
from sircplus.errors import ImageTooLargeError, SircplusError
from sircplus.images.decoding import decode
from sircplus_service.batching import Batcher, Job
from sircplus_service.budget import Budget
from sircplus_service.errors import TooManyImagesError
from sircplus_service.metrics import Metrics
from sircplus_service.settings import MEGABYTE, Settings

# An image as it was sent, or why it could not be taken out of the request.
Upload = bytes | SircplusError
_Admitted = tuple[SelectiveClassifier, bytes, asyncio.Future[Outcome]]

# Images this small decode in less time than a thread takes to wake. Those that arrive in one turn
# of the event loop go to one thread together.
_THUMBNAIL_BYTES = 4096
_THUMBNAIL_PIXELS = 256 * 256
_FAILURES_TO_BE_DOWN = 3
_STUCK_SECONDS = 120


class Pipeline:
    def __init__(self, settings: Settings, backend: Backend, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._thumbnails: list[_Admitted] = []
        self.max_images = min(settings.max_batch_images, settings.max_queue)
        self.queue = Budget(
            settings.max_queue,
            f"The queue is full: its limit (max-queue) is {settings.max_queue} images.",
        )
        self._decode_memory = Budget(
            settings.decode_bytes,
            f"Decodes fill the limit (max-decode-mb) of {settings.decode_bytes // MEGABYTE} MB.",
        )
        # One more than the cores, so that a few huge images do not hold up all the small ones.
        self._decoders = ThreadPoolExecutor(backend.threads + 1, thread_name_prefix="decode")
        self.batcher = Batcher(backend, metrics, load=lambda: self.queue.used)
        metrics.queue_capacity.set(settings.max_queue)

    @property
    def is_down(self) -> bool:
        stuck = self.batcher.is_stuck(max(_STUCK_SECONDS, self._settings.request_timeout))
        return stuck or self.batcher.failures_in_a_row >= _FAILURES_TO_BE_DOWN

    def check_count(self, images: int) -> None:
        if images > self.max_images:
            raise TooManyImagesError(
                f"The request has more than {self.max_images} images, which is the limit "
                "(max-batch-images, and at most max-queue)."
            )

    @contextmanager
    def working_on(
        self, classifier: SelectiveClassifier, uploads: Sequence[Upload]
    ) -> Iterator[list[asyncio.Future[Outcome]]]:
        """A future for each image. Whatever has not started when the block is left is dropped."""
        self.check_count(len(uploads))
        self.queue.take(len(uploads))
        self._metrics.queue.set(self.queue.used)
        futures = [self._start(classifier, upload) for upload in uploads]
        try:
            yield futures
        finally:
            for future in futures:
                future.cancel()
            self.queue.give_back(len(uploads))
            self._metrics.queue.set(self.queue.used)

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self.batcher.close()

    def _start(self, classifier: SelectiveClassifier, upload: Upload) -> asyncio.Future[Outcome]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome] = loop.create_future()
        if isinstance(upload, SircplusError):
            future.set_result(upload)
        elif len(upload) > _THUMBNAIL_BYTES:
            self._submit_alone((classifier, upload, future))
        else:
            if not self._thumbnails:
                loop.call_soon(self._submit_thumbnails)
            self._thumbnails.append((classifier, upload, future))
        return future

    def _submit_alone(self, image: _Admitted) -> None:
        self._decoders.submit(self._decode_all, [image], self._settings.max_pixels)

    def _submit_thumbnails(self) -> None:
        max_pixels = min(_THUMBNAIL_PIXELS, self._settings.max_pixels)
        self._decoders.submit(self._decode_all, self._thumbnails, max_pixels)
        self._thumbnails = []

    def _decode_all(self, images: list[_Admitted], max_pixels: int) -> None:
        """Runs on a decoder thread, and hands over to a lane without waking the event loop."""
        self.batcher.submit([job for image in images if (job := self._decode(image, max_pixels))])

    def _decode(self, image: _Admitted, max_pixels: int) -> Job | None:
        classifier, data, future = image

        def deliver(outcome: Outcome) -> None:
            with suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(_resolve, future, outcome)

        if future.cancelled():
            return None
        started = time.perf_counter()
        try:
            pixels = decode(
                data,
                classifier.manifest.preprocessing,
                max_pixels=max_pixels,
                reserve=self._reserve,
            )
        except SircplusError as error:
            if isinstance(error, ImageTooLargeError) and max_pixels < self._settings.max_pixels:
                self._submit_alone(image)  # such as a blank page, which would hold up the rest
            else:
                deliver(type(error)(str(error)))  # a copy, since its traceback holds the picture
            return None
        self._metrics.time("decode", time.perf_counter() - started)
        return Job(classifier, pixels, lambda: not future.cancelled(), deliver)

    def _reserve(self, size: int) -> AbstractContextManager[None]:
        if size > self._decode_memory.capacity:
            raise ImageTooLargeError(
                f"Decoding the image would take {size / MEGABYTE:,.0f} MB. The limit "
                f"(max-decode-mb) is {self._decode_memory.capacity / MEGABYTE:,.0f} MB."
            )
        return self._decode_memory.holding(size)


def _resolve(future: asyncio.Future[Outcome], outcome: Outcome) -> None:
    if not future.done():
        future.set_result(outcome)
