"""Limits on a file's structure, which bound the work of decoding it.

Each is well above what cameras and editors write, and is checked before any pixel is decoded.
"""

from sircplus.errors import ImageTooLargeError

MAX_PIXELS = 120_000_000
MAX_SIDE = 100_000
# Tiles overhang the picture, and alpha or a gain map is a second picture of the same size.
CODED_PIXELS_FACTOR = 3
# Writers may store a blank tile once, and point to it often.
_SHARED_TILE_BYTES = 1 << 24

# By name: the most that is allowed, and what is counted.
LIMITS = {
    "jpeg-scans": (64, "scans"),
    "jpeg-markers": (10_000, "markers"),
    "jpeg-padding": (16_000_000, "bytes of value 255 between its markers"),
    "png-chunks": (150_000, "chunks"),
    "png-compressed-chunks": (32, "compressed texts and profiles"),
    "png-metadata-bytes": (32 << 20, "bytes of metadata"),
    "gif-blocks": (100_000, "blocks before its first frame"),
    "webp-chunks": (150_000, "frames and other chunks"),
    "bmp-rle-pixels": (16_000_000, "run-length encoded pixels"),
    "bmp-rle-bytes": (16 << 20, "bytes of run-length code"),
    "tiff-tags": (4096, "tags"),
    "tiff-values": (300_000, "numbers in its tags, such as the places of strips and tiles"),
    "tiff-rereads": (4, "times its own size in strips or tiles"),
    "heif-parts": (100_000, "boxes, extents, references and coded units"),
    "heif-tiles": (4096, "tiles and layers"),
    "heif-frames": (100_000, "frames"),
    "heif-rereads": (4, "times its own size in tiles and metadata"),
    "exif-bytes": (1 << 20, "bytes of EXIF data"),
    "icc-bytes": (16 << 20, "bytes of colour profile"),
    "icc-steps": (16, "steps in a conversion or curve of its colour profile"),
}


def check(name: str, count: float) -> None:
    """Refuse a file whose `count` is past the limit called `name`."""
    most, counted = LIMITS[name]
    if count > most:
        raise ImageTooLargeError(f"The image has more than {most:,} {counted} (limit: {name}).")


def check_rereads(name: str, read_bytes: int, file_bytes: int) -> None:
    """Refuse a file whose parts point to the same bytes again and again."""
    check(name, read_bytes / (file_bytes + _SHARED_TILE_BYTES))


def check_pixels(size: tuple[int, int], coded_pixels: int, max_pixels: int) -> None:
    """Refuse a picture that is too large, or whose tiles, layers and hidden frames are."""
    width, height = size
    if width * height > max_pixels or max(size) > MAX_SIDE:
        raise ImageTooLargeError(
            f"The image has {width:,} × {height:,} pixels. The limit (max-pixels) "
            f"is {max_pixels:,} in all, and {MAX_SIDE:,} on a side."
        )
    if coded_pixels > CODED_PIXELS_FACTOR * max_pixels:
        raise ImageTooLargeError(
            f"The image's tiles and layers hold {coded_pixels:,} pixels. The limit is "
            f"{CODED_PIXELS_FACTOR} times max-pixels, which is {max_pixels:,}."
        )
