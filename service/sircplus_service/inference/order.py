"""The images of one request, on their way through the decoders and the lanes."""

import asyncio
import io
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import Image

from sircplus.arrays import Array
from sircplus.classifier import Outcome, SelectiveClassifier
from sircplus.errors import SircplusError
from sircplus.images.decoding import Reserve, decode_views
from sircplus.images.preprocessing import Preprocessing, Thumbnail

_LONGEST_LOSSLESS_SIDE = 256

# An image as it was sent, or why it could not be taken out of the request.
Upload = bytes | SircplusError


def thumbnail_for(preprocessing: Preprocessing, side: int) -> Thumbnail:
    """What `decode` takes in the place of the bundle's preprocessing."""
    size = side, side
    return Thumbnail(
        size=size, resize=size, mean=(0,) * 3, std=(1,) * 3, value_range=preprocessing.value_range
    )


def encoded(pixels: Array) -> bytes:
    """A PNG if it is so small that a page will enlarge it, and otherwise a JPEG."""
    file, kind = io.BytesIO(), "PNG" if max(pixels.shape) <= _LONGEST_LOSSLESS_SIDE else "JPEG"
    Image.fromarray(pixels).save(file, kind, quality=90)
    return file.getvalue()


class Order:
    """It stays with the classifier that admitted it, also across a reload.

    With a `thumbnail` it ends at the decoders, and an outcome is a small image file or an error.
    """

    def __init__(
        self,
        classifier: SelectiveClassifier,
        uploads: Sequence[Upload],
        thumbnail: Thumbnail | None = None,
    ) -> None:
        self.classifier = classifier
        self.thumbnail = thumbnail
        self.size = len(uploads)
        self.outcomes: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        # Emptied at the end, so that a queue in which the order still stands holds no file.
        files = self.files = {n: file for n, file in enumerate(uploads) if isinstance(file, bytes)}
        self.outcomes.add_done_callback(lambda _: files.clear())
        self._delivered: dict[int, Outcome | bytes] = {}
        self._lock = threading.Lock()

    @property
    def is_wanted(self) -> bool:
        return not self.outcomes.done()

    def decode(self, file: bytes, *, max_pixels: int, reserve: Reserve) -> list[Array]:
        """The pixels that the networks take, or those of the thumbnail."""
        if self.thumbnail:
            return decode_views(file, [self.thumbnail], max_pixels=max_pixels, reserve=reserve)
        return self.classifier.decode(file, max_pixels=max_pixels, reserve=reserve)

    def deliver(self, place: int, outcome: Outcome | bytes) -> None:
        """From any thread. Only the last image wakes the event loop."""
        with self._lock, suppress(RuntimeError):  # the loop has closed
            self._delivered[place] = outcome
            if len(self._delivered) == self.size:
                self.outcomes.get_loop().call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        if self.is_wanted:
            self.outcomes.set_result([self._delivered[place] for place in range(self.size)])
