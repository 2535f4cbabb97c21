"""The one decoder behind calibration, evaluation, batch prediction and the service."""

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, UnidentifiedImageError

from sircplus.arrays import Array
from sircplus.errors import ImageError, ImageTooLargeError, SircplusError, UnsupportedImageError
from sircplus.images import colour, depth
from sircplus.images.preprocessing import Preprocessing

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.init()

ImageSource = bytes | str | os.PathLike[str] | Image.Image | Array
Reserve = Callable[[int], AbstractContextManager[object]]

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
MAX_PIXELS = 120_000_000
MAX_SIDE = 100_000
SIGNATURE_BYTES = 16

# A decoded picture takes four bytes a pixel, and at most three copies of it live at once.
_BYTES_PER_PIXEL = 12
# A JPEG is decoded at reduced size only while the final resize still has detail to filter.
_DRAFT_MARGIN = 1.4
_DRAFT_MIN_SIDE = 320

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(
    source: ImageSource,
    preprocessing: Preprocessing,
    *,
    max_pixels: int = MAX_PIXELS,
    reserve: Reserve = nullcontext,
) -> Array:
    """The model's uint8 input for an image, as a viewer would show it.

    `reserve` is entered with the bytes of memory that the decode is about to take.
    """
    with _failures_as_image_errors():
        picture, code_points = _open(source, max_pixels)
        # Progressive JPEGs keep every coefficient in memory, however small the output.
        coefficients = 6 * math.prod(picture.size) if picture.info.get("progressive") else 0
        if picture is not source and preprocessing.interpolation != "nearest":
            side = max(_DRAFT_MIN_SIDE, math.ceil(_DRAFT_MARGIN * max(preprocessing.resize)))
            picture.draft(None, (side, side))
        with reserve(_BYTES_PER_PIXEL * math.prod(picture.size) + coefficients):
            return preprocessing.apply(_as_shown(picture, code_points, preprocessing.value_range))


def deep_extremes(path: Path) -> tuple[depth.ValueRange, depth.ValueRange] | None:
    """The actual and the nominal range of a grey image of more than eight bits; else None."""
    with _failures_as_image_errors():
        picture, _ = _open(path, MAX_PIXELS)
        if not depth.is_deep(picture):
            return None
        samples = np.asarray(picture)
        return (float(samples.min()), float(samples.max())), depth.nominal_range(picture)


def format_of(data: bytes) -> str | None:
    """The supported format that the data's first bytes announce."""
    for name in FORMATS:
        accepts = Image.OPEN[name][1]
        if accepts and accepts(data[:SIGNATURE_BYTES]) is True:
            return name
    return None


class _Stream(io.BytesIO):
    """Keeps truncation an error in a program that has told Pillow to pad such files with grey."""

    strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.strict and size and not data:
            raise ValueError("image file is truncated")
        return data


def _open(source: ImageSource, max_pixels: int) -> tuple[Image.Image, colour.CodePoints | None]:
    code_points = None
    if isinstance(source, JpegImagePlugin.JpegImageFile) and source.tile and source.fp:
        # Not loaded yet: take the file, so that it is decoded at the same size as everywhere else.
        source.fp.seek(0)
        source = source.fp.read()
    if isinstance(source, Image.Image):
        picture = source
    elif isinstance(source, np.ndarray):
        picture = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    else:
        data = bytes(source) if isinstance(source, bytes | bytearray) else _read(Path(source))
        picture = _open_bytes(data)
        if picture.format in ("AVIF", "HEIF"):
            code_points = colour.read_code_points(data)
    if math.prod(picture.size) > max_pixels or max(picture.size) > MAX_SIDE:
        raise ImageTooLargeError(
            f"The image has {picture.width:,} × {picture.height:,} pixels. The limit (max-pixels) "
            f"is {max_pixels:,} in all, and {MAX_SIDE:,} on a side."
        )
    return picture, code_points


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"The file cannot be read: {error.strerror}.") from error


def _open_bytes(data: bytes) -> Image.Image:
    if not data:
        raise ImageError("The image is empty: it has 0 bytes.")
    if (announced := format_of(data)) is None:
        raise UnsupportedImageError(
            "This is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC image."
        )
    stream = _Stream(data)
    try:
        picture = Image.open(stream, formats=FORMATS)
    except UnidentifiedImageError as error:
        raise ImageError(
            f"The {announced} file's header is damaged, or of a kind that cannot be read."
        ) from error
    stream.strict = ImageFile.LOAD_TRUNCATED_IMAGES
    if stream.strict and announced == "HEIF":
        pillow_heif.read_heif(data)  # its plugin has the whole file already, and would pad it
    return picture


def _as_shown(
    picture: Image.Image,
    code_points: colour.CodePoints | None,
    value_range: depth.ValueRange | None,
) -> Image.Image:
    """The first frame: upright, in sRGB, over white."""
    picture.load()
    turn = None
    with suppress(Exception):  # viewers show a picture whose EXIF block is damaged
        turn = _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    # A stated value range means measurements, to which no colour space applies.
    metadata = {} if value_range and depth.is_deep(picture) else picture.info
    if depth.is_deep(picture):
        picture = depth.to_eight_bits(picture, value_range)

    grey = picture.mode in ("1", "L", "LA", "La")
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("LA" if grey else "RGBA")
        alpha = picture.getchannel("A")
    if picture.mode not in ("L", "RGB", "CMYK", "LAB"):
        picture = picture.convert("L" if grey else "RGB")
    picture = colour.to_srgb(
        picture,
        profile=metadata.get("icc_profile"),
        code_points=code_points,
        gamma=0 if "srgb" in metadata else metadata.get("gamma", 0),
    )
    if alpha is not None:
        picture = Image.composite(picture, Image.new(picture.mode, picture.size, "white"), alpha)
    return picture if turn is None else picture.transpose(turn)


@contextmanager
def _failures_as_image_errors() -> Iterator[None]:
    try:
        yield
    except SircplusError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(str(error)) from error
    except Exception as error:  # Pillow's plugins raise nearly every built-in type on damage
        raise ImageError(f"The image is damaged or incomplete: {error}") from error
