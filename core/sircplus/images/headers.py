"""Reading a file's header, without decoding its pixels."""

import io
import struct

from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from sircplus.errors import ImageError

_BASELINE_FRAMES, _SCAN, _APP2 = (0xC0, 0xC1), 0xDA, 0xE2
_TABLES_AND_METADATA = (0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE)
_ORDINARY_HEADER_BYTES, _ORDINARY_SEGMENTS = 1 << 18, 64
# By a WebP's first chunk: the width's offset, the bits from there to the height, the bits of each,
# and the size that 0 stands for.
_WEBP_SIZES = {b"VP8 ": (26, 16, 14, 0), b"VP8L": (21, 14, 14, 1), b"VP8X": (24, 24, 24, 1)}


def is_ordinary_jpeg(jpeg: bytes) -> bool:
    """Whether a JPEG is baseline, with a short, regular header and all its colours in one scan.

    libjpeg decodes that scan row by row and no other, so the size bounds both time and memory.
    """
    start, components = 2, None
    for _ in range(_ORDINARY_SEGMENTS):
        end = start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])
        if end > min(len(jpeg), _ORDINARY_HEADER_BYTES) or jpeg[start] != 0xFF:
            break
        marker, content, start = jpeg[start + 1], jpeg[start + 4 : end], end
        if marker == _SCAN:
            return content[:1] == components
        if marker in _BASELINE_FRAMES:
            components = content[5:6]
        # With `mpet` tags, a colour profile can ask for any number of steps.
        elif marker not in _TABLES_AND_METADATA or (marker == _APP2 and b"mpet" in content):
            break
    return False


def canvas_size(data: bytes, kind: str) -> tuple[int, int]:
    """The size of a PNG, GIF or WebP, whose canvas Pillow may allocate on opening; else 0 × 0."""
    start = data[:30].ljust(30, b"\0")
    if kind == "PNG" and start[12:16] == b"IHDR":
        return struct.unpack_from(">II", start, 16)
    if kind == "GIF":
        return struct.unpack_from("<HH", start, 6)
    if kind == "WEBP":
        offset, stride, bits, least = _WEBP_SIZES[start[12:16]]
        fields = int.from_bytes(start[offset:], "little")
        return fields % 2**bits + least, (fields >> stride) % 2**bits + least
    return 0, 0


def open_picture(data: bytes, kind: str) -> Image.Image:
    """The first picture of a file in this format, not yet loaded."""
    try:
        if kind == "JPEG":
            jpeg = JpegImagePlugin.JpegImageFile(io.BytesIO(data))  # skips an MPO's other frames
            # One call, without the GIL. Fed in blocks, libjpeg reads padding again with each.
            jpeg.decodermaxblock = len(data)
            return jpeg
        # To load a PNG, Pillow takes a bare BytesIO's buffer, which copies the whole file.
        file = io.BufferedReader(io.BytesIO(data)) if kind == "PNG" else io.BytesIO(data)
        picture = Image.open(file, formats=(kind, "HEIF"))  # HEIC may pass for AVIF
    except (UnidentifiedImageError, SyntaxError) as error:
        raise ImageError(
            f"The {kind} file's header is damaged, or of a kind that cannot be read."
        ) from error
    if kind in ("AVIF", "HEIF"):
        # Primaries and transfer curve from the `nclx` box, which Pillow hides.
        fields = data[: 1 << 16].partition(b"mdat")[0].partition(b"colrnclx")[2][:4]
        picture.info["code_points"] = struct.unpack(">HH", fields) if len(fields) == 4 else None
    return picture
