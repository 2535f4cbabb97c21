"""The one decoder behind calibration, evaluation, batch prediction and the service.

An ordinary JPEG is decoded in this process. Any other file may cost far more than its size
suggests, so a child process decodes it, within limits that follow its pixel count.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

import pillow_heif
from PIL import AvifImagePlugin, Image, ImageFile, JpegImagePlugin

from sircplus.arrays import Array
from sircplus.errors import ImageError, ImageTooLargeError, SircplusError, UnsupportedImageError
from sircplus.images import child
from sircplus.images.from_array import as_picture
from sircplus.images.headers import canvas_size, is_ordinary_jpeg, open_picture
from sircplus.images.pillow_warnings import reading
from sircplus.images.preprocessing import Preprocessing
from sircplus.images.showing import ValueRange, as_shown, deep_ranges

Image.init()
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

ImageSource = bytes | str | os.PathLike[str] | Image.Image | Array
Reserve = Callable[[int], AbstractContextManager[int]]
Result = TypeVar("Result")
Size = tuple[int, int]

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
SIGNATURE_BYTES = 16
MAX_PIXELS, MAX_SIDE = 120_000_000, 100_000

# A JPEG is decoded at reduced size only while the final resize still has detail to filter.
_DRAFT_MARGIN = 1.4
_DRAFT_MIN_SIDE = 320

# What a child may use. `benchmarks/decoding.py` shows how much of it real files need.
_BASE_BYTES, _FILE_COPIES = 32 << 20, 3
_BYTES_PER_PIXEL = dict.fromkeys(FORMATS, 24) | {"PNG": 13, "GIF": 13, "BMP": 13, "JPEG": 16}
_BASE_SECONDS, _SECONDS_PER_MEGAPIXEL, _SECONDS_PER_MEGABYTE = 0.1, 0.3, 0.1
_FIRST_SIZE = (640, 480)  # assumed until a child has read the header
_SLOW_PIXELS = 12_000_000  # a smaller picture that reaches a limit is tried as one of this size
_PIXELS_PER_THREAD, _MOST_THREADS = 3_000_000, 4  # each thread's stack counts as memory
_OUT_OF_MEMORY = re.compile(r"(?i)memory|alloc|error -9")  # as the codecs word it


def decode(source: ImageSource, preprocessing: Preprocessing) -> Array:
    """The model's uint8 input for an image, as a viewer would show it."""
    return decode_views(source, [preprocessing])[0]


def decode_views(
    source: ImageSource,
    views: Sequence[Preprocessing],
    *,
    max_pixels: int = MAX_PIXELS,
    reserve: Reserve = nullcontext,
) -> list[Array]:
    """Like `decode`, for several networks. The first view alone decides how the file is decoded.

    Each attempt at a file runs inside `reserve`. That is given the bytes of memory that the
    attempt may use, and yields how many of them it grants.
    """
    with _decoding(source):
        image = _file_or_picture(source, keep_depth=views[0].value_range is not None)
        if isinstance(image, Image.Image):
            _check_size(image.size, max_pixels)
            return _viewed(image, views)
        # A program may tell Pillow to pad truncated files with grey. The child never does.
        padding = ImageFile.LOAD_TRUNCATED_IMAGES
        if format_of(image) == "JPEG" and is_ordinary_jpeg(image) and not padding:
            picture = open_picture(image, "JPEG")
            _check_size(picture.size, max_pixels)
            _draft(picture, views[0])
            wanted = _picture_bytes("JPEG", picture.size, views)
            with reserve(wanted) as granted, closing(picture):
                if granted >= wanted:
                    return _viewed(picture, views)
        return _in_child(partial(_viewed, views=views), image, views, max_pixels, reserve)


def deep_extremes(path: Path) -> tuple[ValueRange, ValueRange] | None:
    """The actual and the nominal range of an image of more than eight bits; else None."""
    with _decoding(path):
        if format_of(data := _read(path)) == "JPEG":
            return None
        return _in_child(deep_ranges, data, [], MAX_PIXELS, nullcontext)


def format_of(data: bytes) -> str | None:
    """The supported format that the data's first bytes announce."""
    for name in FORMATS:
        accepts = Image.OPEN[name][1]
        if accepts and accepts(data[:SIGNATURE_BYTES]) is True:
            return name
    return None


def _in_child(
    work: Callable[[Image.Image], Result],
    data: bytes,
    views: Sequence[Preprocessing],
    max_pixels: int,
    reserve: Reserve,
) -> Result:
    """What `work` makes of the opened file. One that proves larger or slower is tried again.

    Each attempt asks `reserve` anew, so that a service can move the file to a slower queue.
    """
    if not data:
        raise ImageError("The image is empty: it has 0 bytes.")
    if (kind := format_of(data)) is None:
        raise UnsupportedImageError(
            "This is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC image."
        )
    _check_size(size := canvas_size(data, kind), max_pixels)
    size = max(size, _FIRST_SIZE, key=math.prod)
    while True:
        wanted = _BASE_BYTES + _FILE_COPIES * len(data) + _picture_bytes(kind, size, views)
        seconds = _BASE_SECONDS + _SECONDS_PER_MEGAPIXEL * math.prod(size) / 1e6
        seconds += _SECONDS_PER_MEGABYTE * len(data) / 2**20
        with reserve(wanted) as granted:
            try:
                attempt = partial(_attempt, work, data, kind, size, max_pixels)
                return child.call(attempt, memory=granted - len(data), seconds=seconds)
            except _LargerError as larger:
                size = larger.args
                continue
            except TimeoutError:
                limit = f"{seconds:.1f} seconds of CPU time that its size allows"
            except SircplusError:
                raise
            except Exception as error:
                # Not every codec says that it lacked memory, so assume it where some was withheld.
                if granted == wanted and not _OUT_OF_MEMORY.search(repr(error)):
                    raise
                cause = "its size allows" if granted == wanted else "max-decode-mb leaves it"
                limit = f"{granted >> 20:,} MB that {cause}"
        if math.prod(size) >= _SLOW_PIXELS:
            raise ImageTooLargeError(f"Decoding the image takes more than the {limit}.")
        size = (side := max(*size, math.isqrt(_SLOW_PIXELS))), _SLOW_PIXELS // side + 1


class _LargerError(SircplusError):
    """Carries the width and height of a picture that is larger than the attempt allowed for."""


def _attempt(
    work: Callable[[Image.Image], Result], data: bytes, kind: str, size: Size, max_pixels: int
) -> Result:
    """Runs in the child, whose limits were set for a picture of this `size`."""
    Image.MAX_IMAGE_PIXELS = None
    threads = min(1 + math.prod(size) // _PIXELS_PER_THREAD, _MOST_THREADS)
    AvifImagePlugin.DEFAULT_MAX_THREADS = pillow_heif.options.DECODE_THREADS = threads
    picture = open_picture(data, kind)
    _check_size(picture.size, max_pixels)
    if math.prod(picture.size) > math.prod(size) or max(picture.size) > max(size):
        raise _LargerError(*picture.size)
    return work(picture)


def _picture_bytes(kind: str, size: Size, views: Sequence[Preprocessing]) -> int:
    """Memory for a picture and its copies, and for each resize's first pass, filter and result."""
    resizing = ((4 * max(v.resize) + 80) * max(size) + 16 * math.prod(v.resize) for v in views)
    return _BYTES_PER_PIXEL[kind] * math.prod(size) + sum(resizing)


def _draft(picture: Image.Image, view: Preprocessing) -> None:
    """Have a JPEG decoded at reduced size. A lossless one, which has no tables, cannot be."""
    if view.interpolation != "nearest" and getattr(picture, "quantization", None):
        side = max(_DRAFT_MIN_SIDE, math.ceil(_DRAFT_MARGIN * max(view.resize)))
        picture.draft(None, (side, side))


def _viewed(picture: Image.Image, views: Sequence[Preprocessing]) -> list[Array]:
    _draft(picture, views[0])
    shown = as_shown(picture, views[0].value_range)
    return [view.apply(shown) for view in views]


def _check_size(size: Size, max_pixels: int) -> None:
    if math.prod(size) > max_pixels or max(size) > MAX_SIDE:
        raise ImageTooLargeError(
            f"The image has {size[0]:,} × {size[1]:,} pixels. The limit (max-pixels) "
            f"is {max_pixels:,} in all, and {MAX_SIDE:,} on a side."
        )


def _file_or_picture(source: ImageSource, *, keep_depth: bool) -> bytes | Image.Image:
    if isinstance(source, ImageFile.ImageFile) and source.tile and source.fp:
        # Not loaded yet: take the file, which is decoded at the size and depth of everywhere else.
        deep = keep_depth and source.format in ("PNG", "TIFF") and not source.tell()
        if deep or isinstance(source, JpegImagePlugin.JpegImageFile):
            source.fp.seek(0)
            return source.fp.read()
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        return _read(Path(source))
    return as_picture(source, keep_depth=keep_depth)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"The file cannot be read: {error.strerror}.") from error


@contextmanager
def _decoding(source: ImageSource) -> Iterator[None]:
    """Name the source for warnings, and turn any failure into an ImageError."""
    token = reading.set(source)
    try:
        yield
    except SircplusError:
        raise
    except Exception as error:  # Pillow's plugins raise nearly every built-in type on damage
        raise ImageError(f"The image is damaged or incomplete: {error}") from error
    finally:
        reading.reset(token)
