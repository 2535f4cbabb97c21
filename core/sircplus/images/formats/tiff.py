"""TIFF. Only the first page is read, so the number of pages costs nothing."""

import math
import struct
from itertools import pairwise
from typing import Any

from PIL import ExifTags, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from sircplus.images import limits
from sircplus.images.formats.opened import Opened, area, open_with_pillow, stored_bytes

_BYTE_TYPES = (1, 2, 7)
_INTEGER_FORMATS = {3: "H", 4: "I", 6: "b", 8: "h", 9: "i", 13: "I", 16: "Q"}
_SUBDIRECTORIES = (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop)
_BYTES_PER_VALUE = 200  # as Python objects, and as Pillow's list of tiles
_UNCOMPRESSED, _YCBCR, _JPEG, _OLD_JPEG = 1, 6, 7, 6


def open_tiff(data: bytes) -> Opened:
    """The first page."""
    kept = _check_directories(data)
    picture = open_with_pillow(data, "TIFF")
    assert isinstance(picture, TiffImagePlugin.TiffImageFile)
    tags: Any = picture.tag_v2
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    across = int(tags.get(Tag.TileWidth, width))
    down = int(tags.get(Tag.TileLength, min(height, tags.get(Tag.RowsPerStrip, height))))
    if min(across, down) < 1:
        raise ValueError("its strips or tiles have no size")
    samples = int(tags.get(Tag.SamplesPerPixel, 1))
    planes = samples if tags.get(Tag.PlanarConfiguration) == 2 else 1
    listed = max(len(tags.get(tag, ())) for tag in (Tag.StripOffsets, Tag.TileOffsets))
    pieces = max(listed // planes, math.ceil(width / across) * math.ceil(height / down))
    limits.check("tiff-values", pieces)
    lengths = [*tags.get(Tag.StripByteCounts, ()), *tags.get(Tag.TileByteCounts, ())]
    read = sum(min(length, len(data)) for length in lengths if length > 0)
    limits.check_rereads("tiff-rereads", read, len(data))

    pixel_bytes = samples * math.ceil(max(tags.get(Tag.BitsPerSample, (1,))) / 8)
    compression = tags.get(Tag.Compression, _UNCOMPRESSED)
    if compression == _UNCOMPRESSED:
        # Pillow reads from one strip to the next, even if that is most of the file.
        offsets = sorted(tile.offset for tile in picture.tile)
        gaps = [after - before for before, after in pairwise(offsets)]
        loading = 2 * min(len(data), max(gaps, default=0)) + 2 * across * pixel_bytes
    else:
        if compression in (_JPEG, _OLD_JPEG):
            pixel_bytes *= 3  # a progressive strip keeps its coefficients
        elif tags.get(Tag.PhotometricInterpretation) == _YCBCR:
            pixel_bytes += 4
        loading = across * down * pixel_bytes + min(len(data), max(lengths, default=0))
    if picture.getexif().get(Tag.Orientation, 1) != 1:  # Pillow turns it as it loads
        loading = max(loading, stored_bytes(picture)) + (compression != _UNCOMPRESSED) * loading
    return Opened(picture, kept, loading, max(area(picture), pieces * across * down))


def _check_directories(data: bytes) -> int:
    """Bound the first page's tags, which Pillow unpacks in Python. Returns their memory."""
    order = "<" if data.startswith(b"II") else ">"
    big = 43 in data[2:4]
    word, counter = (struct.Struct(order + code) for code in ("QQ" if big else "IH"))
    entry = struct.Struct(order + ("HHQ8s" if big else "HHI4s"))
    pending = list(word.unpack_from(data, word.size))
    tags = values = raw_bytes = 0
    while pending:
        start = pending.pop() + counter.size
        if not counter.size <= start <= len(data):
            continue
        (count,) = counter.unpack_from(data, start - counter.size)
        count = min(count, (len(data) - start) // entry.size)
        tags += count
        limits.check("tiff-tags", tags)
        for tag, kind, length, value in entry.iter_unpack(data[start : start + count * entry.size]):
            if length > len(data):
                continue  # damaged, and skipped by the readers
            if kind in _BYTE_TYPES:
                raw_bytes += length
            else:
                values += length
            if tag in _SUBDIRECTORIES and kind in _INTEGER_FORMATS:
                pointer = struct.Struct(order + _INTEGER_FORMATS[kind])
                if length * pointer.size > len(value):  # too long for the entry, so kept elsewhere
                    (place,) = word.unpack(value)
                    value = data[place : place + pointer.size]
                pending += pointer.unpack_from(value.ljust(pointer.size, b"\0"))
        limits.check("tiff-values", values)
    return 4 * min(raw_bytes, len(data)) + _BYTES_PER_VALUE * values
