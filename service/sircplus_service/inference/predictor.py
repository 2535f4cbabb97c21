"""From a request's image files to their outcomes, within the limits."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from sircplus.classifier import Outcome
from sircplus.errors import ImageTooLargeError, SircplusError
from sircplus.images.decoding import decode
from sircplus_service.budget import Budget
from sircplus_service.errors import TooManyImagesError
from sircplus_service.inference.batcher import Batcher, DecodedImage
from sircplus_service.inference.order import Order, Upload
from sircplus_service.inference.served_bundle import ServedBundle
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import MEGABYTE, Settings


class Predictor:
    def __init__(self, settings: Settings, bundle: ServedBundle, metrics: Metrics) -> None:
        self._settings = settings
        self._bundle = bundle
        self._metrics = metrics
        self.max_images = min(settings.max_batch_images, settings.max_queue)
        self._queue = Budget(
            settings.max_queue,
            f"The queue is full: its limit (max-queue) is {settings.max_queue} images.",
        )
        self._decode_memory = Budget(
            settings.decode_bytes,
            f"Decodes fill the limit (max-decode-mb) of {settings.decode_bytes // MEGABYTE} MB.",
        )
        backend = bundle.classifier.backend
        # One more than the cores, so that a few huge images do not hold up all the small ones.
        self._decoders = ThreadPoolExecutor(backend.threads + 1, thread_name_prefix="decode")
        self.batcher = Batcher(backend, metrics, admitted=lambda: self._queue.used)
        metrics.queue_capacity.set(settings.max_queue)

    def check_room(self) -> None:
        """Raise if not even one image would be admitted."""
        self._queue.check(1)

    def check_count(self, images: int) -> None:
        """Raise if so many images would never be admitted."""
        if images > self.max_images:
            raise TooManyImagesError(
                f"The request has more than {self.max_images} images, which is the limit "
                "(max-batch-images, and at most max-queue)."
            )

    def predict(self, uploads: Sequence[Upload]) -> asyncio.Future[list[Outcome]]:
        """Admit the images or refuse at once. Cancelling the future drops what has not started."""
        self.check_count(len(uploads))
        self._queue.take(len(uploads))
        self._metrics.queue.set(self._queue.used)
        order = Order(self._bundle.classifier, uploads)
        order.outcomes.add_done_callback(lambda _: self._release(len(uploads)))
        for index, upload in enumerate(uploads):
            if isinstance(upload, SircplusError):
                order.deliver(index, upload)
            else:
                self._decoders.submit(self._decode, order, index, upload)
        return order.outcomes

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self.batcher.close()

    def _release(self, images: int) -> None:
        self._queue.give_back(images)
        self._metrics.queue.set(self._queue.used)

    def _decode(self, order: Order, index: int, file: bytes) -> None:
        """Runs on a decoder thread, and hands over to a lane without waking the event loop."""
        if not order.is_wanted:
            return
        started, preprocessing = time.perf_counter(), order.classifier.manifest.preprocessing
        try:
            pixels = decode(
                file, preprocessing, max_pixels=self._settings.max_pixels, reserve=self._reserve
            )
        except SircplusError as error:
            order.deliver(index, type(error)(str(error)))  # its traceback would hold the picture
        else:
            self._metrics.time("decode", time.perf_counter() - started)
            self.batcher.submit(DecodedImage(order, index, pixels, time.perf_counter()))

    def _reserve(self, size: int) -> AbstractContextManager[None]:
        if size > self._decode_memory.capacity:
            raise ImageTooLargeError(
                f"Decoding the image would take {size / MEGABYTE:,.0f} MB. The limit "
                f"(max-decode-mb) is {self._decode_memory.capacity / MEGABYTE:,.0f} MB."
            )
        return self._decode_memory.holding(size)
