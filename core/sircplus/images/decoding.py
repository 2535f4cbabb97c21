"""The one decoder behind calibration, evaluation, batch prediction and the service."""

import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from sircplus.arrays import Array
from sircplus.errors import ImageError, ImageTooLargeError, SircplusError, UnsupportedImageError
from sircplus.images import colour, depth, limits
from sircplus.images.formats import chunked, heif, jpeg, tiff
from sircplus.images.formats.opened import Opened, area, stored_bytes
from sircplus.images.from_array import as_picture
from sircplus.images.pillow_warnings import reading
from sircplus.images.preprocessing import Preprocessing
from sircplus.images.showing import as_shown, showing_bytes

Image.init()

ImageSource = bytes | str | os.PathLike[str] | Image.Image | Array
Reserve = Callable[[int], AbstractContextManager[object]]

MAX_PIXELS = limits.MAX_PIXELS
SIGNATURE_BYTES = 16

_OPENERS = {
    "JPEG": jpeg.open_jpeg,
    "PNG": chunked.open_png,
    "WEBP": chunked.open_webp,
    "GIF": chunked.open_gif,
    "BMP": chunked.open_bmp,
    "TIFF": tiff.open_tiff,
    "AVIF": heif.open_heif,
    "HEIF": heif.open_heif,
}
FORMATS = tuple(_OPENERS)

# A JPEG is decoded at reduced size only while the final resize still has detail to filter.
_DRAFT_MARGIN = 1.4
_DRAFT_MIN_SIDE = 320
# For what is too small to count, and for the allocator's rounding.
_SPARE_BYTES, _SPARE_SHARE = 1 << 19, 0.02


def decode(
    source: ImageSource,
    preprocessing: Preprocessing,
    *,
    max_pixels: int = MAX_PIXELS,
    reserve: Reserve = nullcontext,
) -> Array:
    """The model's uint8 input for an image, as a viewer would show it.

    `reserve` is entered once, with the most bytes that the decode will take beside the file's own.
    That memory is freed before it is left.
    """
    return decode_views(source, [preprocessing], max_pixels=max_pixels, reserve=reserve)[0]


def decode_views(
    source: ImageSource,
    views: Sequence[Preprocessing],
    *,
    max_pixels: int = MAX_PIXELS,
    reserve: Reserve = nullcontext,
) -> list[Array]:
    """Like `decode`, for several networks. The first view alone decides how the file is decoded."""
    preprocessing = views[0]
    with _failures_as_image_errors(), reading(source):
        opened = _open(source, max_pixels, keep_depth=preprocessing.value_range is not None)
        ours = opened.picture is not source
        if ours and preprocessing.interpolation != "nearest":
            side = max(_DRAFT_MIN_SIDE, math.ceil(_DRAFT_MARGIN * max(preprocessing.resize)))
            opened.picture.draft(None, (side, side))
        with reserve(max(_peak_bytes(opened, view, ours=ours) for view in views)):
            try:
                if opened.before_loading:
                    opened.before_loading()
                return _viewed(as_shown(opened, preprocessing.value_range, ours=ours), views)
            finally:
                del opened


def deep_extremes(path: Path) -> tuple[depth.ValueRange, depth.ValueRange] | None:
    """The actual and the nominal range of a grey image of more than eight bits; else None."""
    with _failures_as_image_errors(), reading(path):
        picture = _open(path, MAX_PIXELS).picture
        if not depth.is_deep(picture):
            return None
        return depth.extremes(picture), depth.nominal_range(picture)


def format_of(data: bytes) -> str | None:
    """The supported format that the data's first bytes announce."""
    for name in FORMATS:
        accepts = Image.OPEN[name][1]
        if accepts and accepts(data[:SIGNATURE_BYTES]) is True:
            return name
    return None


def _viewed(picture: Image.Image, views: Sequence[Preprocessing]) -> list[Array]:
    return [view.apply(picture) for view in views]


def _peak_bytes(opened: Opened, preprocessing: Preprocessing, *, ours: bool) -> int:
    picture = opened.picture
    # The resize's first pass, its filter's weights, and the copies of its result.
    resizing = (4 * max(preprocessing.resize) + 80) * max(picture.size)
    resizing += 16 * math.prod(preprocessing.resize)
    if preprocessing.channels == 1 and picture.mode != "L":
        resizing += area(picture)
    after_loading = showing_bytes(opened, ours=ours) + resizing
    peak = stored_bytes(picture) + opened.kept_bytes + max(opened.loading_bytes, after_loading)
    return _SPARE_BYTES + int(peak * (1 + _SPARE_SHARE))


def _open(source: ImageSource, max_pixels: int, *, keep_depth: bool = False) -> Opened:
    if isinstance(source, JpegImagePlugin.JpegImageFile) and source.tile and source.fp:
        # Not loaded yet: take the file, so that it is decoded at the same size as everywhere else.
        source.fp.seek(0)
        source = source.fp.read()
    if isinstance(source, Image.Image):
        opened = Opened(source)
    elif isinstance(source, bytes | bytearray):
        opened = _open_bytes(bytes(source))
    elif isinstance(source, str | os.PathLike):
        opened = _open_bytes(_read(Path(source)))
    else:
        opened = Opened(as_picture(source, keep_depth=keep_depth))
    limits.check_pixels(opened.picture.size, opened.coded_pixels, max_pixels)
    return opened


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"The file cannot be read: {error.strerror}.") from error


def _open_bytes(data: bytes) -> Opened:
    if not data:
        raise ImageError("The image is empty: it has 0 bytes.")
    if (announced := format_of(data)) is None:
        raise UnsupportedImageError(
            "This is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC image."
        )
    try:
        opened = _OPENERS[announced](data)
    except (UnidentifiedImageError, LookupError, struct.error) as error:
        raise ImageError(
            f"The {announced} file's header is damaged, or of a kind that cannot be read."
        ) from error
    if isinstance(profile := opened.picture.info.get("icc_profile"), bytes):
        colour.check_profile(profile)
    return opened


@contextmanager
def _failures_as_image_errors() -> Iterator[None]:
    try:
        yield
    except SircplusError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(f"{error} (limit: PIL.Image.MAX_IMAGE_PIXELS)") from error
    except Exception as error:  # Pillow's plugins raise nearly every built-in type on damage
        raise ImageError(f"The image is damaged or incomplete: {error}") from error
