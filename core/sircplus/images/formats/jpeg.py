"""JPEG. One walk over the markers both bounds the work and stands in for Pillow's slower one."""

import math
import re
import struct
from collections.abc import Iterator

from PIL import ImageFile, JpegImagePlugin, UnidentifiedImageError

from sircplus.images import limits
from sircplus.images.formats.opened import Opened, stream_of

# Stuffed zeros, restart markers and padding are passed over, as libjpeg does.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_SEARCH_BYTES = 1 << 20  # a search holds the GIL
_SCAN, _END, _APP1, _APP2 = 0xDA, 0xD9, 0xE1, 0xE2
_WITHOUT_LENGTH = frozenset({0x01, 0xD8, _END})
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = frozenset({0xC2, 0xC6, 0xCA, 0xCE})
_LOSSLESS = frozenset({0xC3, 0xC7, 0xCB, 0xCF})
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_EXIF, _XMP, _PROFILE = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0"
# libjpeg's buffers hold a few rows of blocks, across the picture's full width.
_BYTES_PER_COLUMN = 160

Segments = Iterator[tuple[int, int, int]]


def open_jpeg(data: bytes) -> Opened:
    """The first picture of a JPEG or MPO file."""
    picture = _Jpeg(data)
    loading = picture.coefficient_bytes + _BYTES_PER_COLUMN * picture.width
    return Opened(picture, loading_bytes=loading)


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """Pillow's JPEG plugin, with a header reader that takes only what decides the pixels."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.coefficient_bytes = 0
        try:
            super().__init__(stream_of(data))
        except SyntaxError as error:
            raise UnidentifiedImageError from error
        # One call, without the GIL. Fed in blocks, libjpeg reads padding again with each block.
        self.decodermaxblock = len(data)

    def _open(self) -> None:
        data, segments = self._data, _segments(self._data)
        kind, frame, exif = 0, b"", bytearray()
        profile_parts = []
        for marker, start, end in segments:
            if marker == _SCAN:
                break
            if marker in _FRAMES:
                kind, frame = marker, data[start:end]
            elif marker == _APP1 and data.startswith(_EXIF, start, end):
                exif += data[start + len(_EXIF) : end]
                limits.check("exif-bytes", len(exif))
            elif marker == _APP1 and data.startswith(_XMP, start, end):
                self.info["xmp"] = data[start + len(_XMP) : end]
            elif marker == _APP2 and not frame and data.startswith(_PROFILE, start, end):
                profile_parts.append(data[start + len(_PROFILE) : end])
                del profile_parts[256:]  # one more than a profile can number
        else:
            raise SyntaxError("no scan")
        bits, height, width, components = struct.unpack_from(">BHHB", frame)
        if bits != 8 or components not in _MODES:
            raise SyntaxError("not 8-bit grey, colour or CMYK")
        self._size, self._mode = (width, height), _MODES[components]
        raw_mode = "CMYK;I" if self.mode == "CMYK" else self.mode  # Adobe stores inks inverted
        self.tile = [ImageFile._Tile("jpeg", (0, 0, width, height), 0, (raw_mode, ""))]
        if kind in _LOSSLESS:
            self.decoderconfig = (1, 0)  # as if drafted already: libjpeg cannot scale these
        if exif:
            self.info["exif"] = bytes(exif)
        if profile_parts and min(profile_parts)[1] == len(profile_parts):
            self.info["icc_profile"] = b"".join(part[2:] for part in sorted(profile_parts))
        # Otherwise libjpeg decodes this one scan, row by row, and no other.
        if kind in _PROGRESSIVE or data[start] < components:
            _count_scans(segments)
            self.coefficient_bytes = _coefficient_bytes(width, height, frame[7::3])


def _segments(data: bytes) -> Segments:
    """Each marker, with the start and the end of its content."""
    place, count, padding = 2, 0, 0
    while place < len(data):
        found = _MARKER.search(data, place, place + _SEARCH_BYTES + 1)
        end = found.start() if found else place + _SEARCH_BYTES
        if end > place:
            padding += data.count(0xFF, place, end)  # the search slows down at each
            limits.check("jpeg-padding", padding)
        if found is None:
            place = end
            continue
        count += 1
        limits.check("jpeg-markers", count)
        start = place = found.end()
        marker = data[start - 1]
        if marker not in _WITHOUT_LENGTH:
            place += max(2, int.from_bytes(data[start : start + 2]))
        yield marker, start + 2, place


def _count_scans(later_segments: Segments) -> None:
    """A scan of a few bytes costs a pass over the whole picture."""
    scans = 1
    for marker, _, _ in later_segments:
        if marker == _END:
            return
        scans += marker == _SCAN
        limits.check("jpeg-scans", scans)


def _coefficient_bytes(width: int, height: int, sampling: bytes) -> int:
    """Between scans, every block is kept at full size, however small the output."""
    factors = [divmod(byte, 16) for byte in sampling]
    across, down = (8 * max(1, *axis) for axis in zip(*factors, strict=True))
    units = math.ceil(width / across) * math.ceil(height / down)
    return units * sum(h * v for h, v in factors) * 64 * 2
