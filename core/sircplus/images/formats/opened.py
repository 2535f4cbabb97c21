"""What every format's opener returns."""

import io
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image, ImageFile


@dataclass(slots=True)
class Opened:
    """A picture whose pixels are not decoded yet, and the codec's memory beside those pixels.

    The openers' byte counts follow the codecs' buffers; `benchmarks/decoding.py` checks them.
    """

    picture: Image.Image
    # Held until the picture is dropped, and held only while it loads.
    kept_bytes: int = 0
    loading_bytes: int = 0
    # Of all the tiles, layers and hidden frames that loading decodes.
    coded_pixels: int = 0
    # Loading may yet find an orientation, a colour space or transparency.
    late_metadata: bool = False
    # Primaries and transfer curve, as ITU-T H.273 numbers them.
    code_points: tuple[int, int] | None = None
    # A check that takes as much memory as loading does, and so waits for the reservation.
    before_loading: Callable[[], object] | None = None


class _StrictStream(io.BytesIO):
    strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.strict and size and not data:
            raise ValueError("image file is truncated")
        return data


def stream_of(data: bytes) -> io.BytesIO:
    """Keeps truncation an error in a program that has told Pillow to pad such files with grey."""
    if not ImageFile.LOAD_TRUNCATED_IMAGES:
        return io.BytesIO(data)
    stream = _StrictStream(data)
    stream.strict = True
    return stream


def open_with_pillow(data: bytes, *formats: str) -> ImageFile.ImageFile:
    """Read a header. That may run into the file's end, which only the pixels must not."""
    stream = _StrictStream(data)
    picture = Image.open(stream, formats=formats)
    stream.strict = ImageFile.LOAD_TRUNCATED_IMAGES
    return picture


def area(picture: Image.Image) -> int:
    """The number of pixels."""
    return picture.width * picture.height


def stored_bytes(picture: Image.Image) -> int:
    """The memory in which Pillow holds a picture: every mode of several bands takes four bytes."""
    if picture.mode in ("1", "L", "P"):
        return area(picture)
    return area(picture) * (2 if picture.mode.startswith("I;16") else 4)
