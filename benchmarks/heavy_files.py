"""Files that are costly to decode, or past a limit. Each is made on first use, and kept."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

FIFTY_MEGAPIXELS = (8660, 5774)


def heavy_file(name: str, folder: Path) -> bytes:
    if not (path := folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_MAKERS[name]())
    return path.read_bytes()


def _encoded(picture: Image.Image, kind: str, **options: Any) -> bytes:
    pillow_heif.register_heif_opener()
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def _photo(size: tuple[int, int], kind: str, **options: Any) -> bytes:
    """Soft shapes and a sensor's grain, so that it compresses about as a photograph does."""
    random = np.random.default_rng(0)
    shapes = Image.fromarray(random.integers(0, 248, (30, 40, 3), np.uint8))
    pixels = np.array(shapes.resize(size, Image.Resampling.BILINEAR))
    pixels += random.integers(0, 8, pixels.shape, np.uint8)
    return _encoded(Image.fromarray(pixels), kind, **options)


def _turned(side: int, kind: str, **options: Any) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return _encoded(Image.new("RGBA", (side, side), (40, 120, 60, 99)), kind, exif=exif, **options)


def _scans(extra: int, side: int = 10_000) -> bytes:
    """A progressive JPEG that repeats its last scan."""
    jpeg = _encoded(Image.new("L", (side, side), 128), "JPEG", progressive=True)
    content, end = jpeg[:-2], jpeg[-2:]
    return content + content[content.rindex(b"\xff\xc4") :] * extra + end


_MAKERS: dict[str, Callable[[], bytes]] = {
    "small.jpg": partial(_photo, (500, 375), "JPEG", quality=90),
    "small.png": partial(_photo, (500, 375), "PNG"),
    "50mp.jpg": partial(_photo, FIFTY_MEGAPIXELS, "JPEG", quality=92),
    "50mp.png": partial(_photo, FIFTY_MEGAPIXELS, "PNG", compress_level=1),
    "50mp.heic": partial(_photo, FIFTY_MEGAPIXELS, "HEIF", enc_params={"preset": "ultrafast"}),
    "turned.webp": partial(_turned, 7700, "WEBP", lossless=True, method=0),
    "turned-smaller.webp": partial(_turned, 5500, "WEBP", lossless=True, method=0),
    "turned.avif": partial(_turned, 6000, "AVIF", speed=10),
    "turned.png": partial(_turned, 10_900, "PNG", compress_level=1),
    "50-scans.jpg": partial(_scans, 44),
    "1000-scans.jpg": partial(_scans, 994),
    "small-scans.jpg": partial(_scans, 20_000, side=1400),
    "144mp.png": lambda: _encoded(Image.new("1", (12_000, 12_000)), "PNG"),
}
