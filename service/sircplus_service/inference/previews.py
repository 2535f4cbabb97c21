"""An image of any format as a browser can show it, without its metadata."""

import io

import numpy as np
from PIL import Image

from sircplus.arrays import Array
from sircplus.images.preprocessing import Preprocessing

_LONGEST_LOSSLESS_SIDE = 256


class Thumbnail(Preprocessing):
    """The whole picture, no larger than `size`. Deep images get the bundle's range of values."""

    def apply(self, picture: Image.Image) -> Array:
        picture.thumbnail(self.size)
        return np.asarray(picture)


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
