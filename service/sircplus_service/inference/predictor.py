"""From a request's image files to their outcomes, within the limits."""

import asyncio
from collections.abc import Sequence
from typing import Any

from sircplus.classifier import Outcome
from sircplus.errors import SircplusError
from sircplus.images.preprocessing import Thumbnail
from sircplus_service.errors import OverloadedError, TooManyImagesError
from sircplus_service.inference.batcher import Batcher
from sircplus_service.inference.decoders import Decoders
from sircplus_service.inference.order import Order, Upload, thumbnail_for
from sircplus_service.inference.served_bundle import ServedBundle
from sircplus_service.memory import Budget
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import Settings


class Predictor:
    """Admits images to the decoders and the engine. Call it only from the event loop.

    It refuses at once when the queue is full, so that overload never turns into delay.
    """

    def __init__(
        self, settings: Settings, bundle: ServedBundle, memory: Budget, metrics: Metrics
    ) -> None:
        self._bundle = bundle
        self._metrics = metrics
        self._max_queue = settings.max_queue
        self.max_images = min(settings.max_batch_images, settings.max_queue)
        self._admitted = {False: 0, True: 0}  # images, by whether they came in a batch
        backend = bundle.classifier.backend
        self.batcher = Batcher(backend, metrics, self._queued)
        self.decoders = Decoders(
            backend.threads, memory, settings.max_pixels, metrics, self.batcher.submit
        )
        metrics.queue_capacity.set(settings.max_queue)

    def check_room(self, *counts: int) -> None:
        """Raise unless a request with one of these numbers of images would be admitted now."""
        if not any(map(self._has_room, counts)):
            raise OverloadedError(
                f"The queue is full: its limit (max-queue) is {self._max_queue} images. "
                "Try again shortly."
            )

    def predict(self, uploads: Sequence[Upload]) -> asyncio.Future[list[Outcome]]:
        """An outcome for each image, in order. Cancelling the future drops what has not started."""
        return self._admit(uploads)

    async def preview(self, file: bytes, side: int) -> bytes:
        """A PNG or JPEG of at most `side` pixels each way, decoded within the same limits."""
        thumbnail = thumbnail_for(self._bundle.classifier.manifest.preprocessing, side)
        (outcome,) = await self._admit([file], thumbnail)
        if isinstance(outcome, SircplusError):
            raise outcome
        return bytes(outcome)

    def close(self) -> None:
        """Stop the threads."""
        self.decoders.close()
        self.batcher.close()

    def _admit(
        self, uploads: Sequence[Upload], thumbnail: Thumbnail | None = None
    ) -> asyncio.Future[list[Any]]:
        count = len(uploads)
        if count > self.max_images:
            raise TooManyImagesError(
                f"The request has more than {self.max_images} images, which is the limit "
                "(max-batch-images, and at most max-queue)."
            )
        self.check_room(count)
        self._count(count, +1)
        order = Order(self._bundle.classifier, uploads, thumbnail)
        order.outcomes.add_done_callback(lambda _: self._count(count, -1))
        for place, upload in enumerate(uploads):
            if isinstance(upload, SircplusError):
                order.deliver(place, upload)
            else:
                self.decoders.submit(order, place, len(upload))
        return order.outcomes

    def _has_room(self, images: int) -> bool:
        """Single images and batches each have the whole limit, so neither keeps the other out."""
        return self._admitted[images > 1] + images <= self._max_queue

    def _count(self, images: int, sign: int) -> None:
        self._admitted[images > 1] += sign * images
        self._metrics.queue.set(self._queued())

    def _queued(self) -> int:
        return sum(self._admitted.values())
