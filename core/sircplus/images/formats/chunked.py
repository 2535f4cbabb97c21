"""PNG, GIF, WebP and BMP."""

import re
import struct

from sircplus.images import limits
from sircplus.images.formats.opened import Opened, area, open_with_pillow

_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_KIND = re.compile(rb"\w{4}")
_PNG_ORIENTATION = re.compile(
    rb"eXIf|(?:tEXt|zTXt|iTXt)(?:exif\0|Raw profile type exif\0|(XML|xmp))"
)
_PNG_COLOUR = re.compile(rb"iCCP|gAMA|tRNS|(?:tEXt|zTXt|iTXt)(?:transparency|icc_profile)\0")
_PNG_COMPRESSED = re.compile(rb"iCCP|zTXt|iTXt[^\0]*+\0[^\0]")
_MOST_INFLATED_BYTES = 1 << 20  # of one chunk, in Pillow
_BMP_RUN_LENGTHS = (1, 2)


def open_png(data: bytes) -> Opened:
    """A PNG, without its animation: Pillow would fill a canvas for that as it opens the file."""
    place, count, compressed, metadata, longest = 8, 0, 0, 0, 0
    late, animation = False, []
    while place + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, place)
        end = min(place + 12 + length, len(data))
        # Pillow too stops at what is no chunk, such as the zeros that end an interrupted copy.
        if kind == b"IEND" or (kind == b"fcTL" and longest) or not _PNG_KIND.match(kind):
            break
        count += 1
        limits.check("png-chunks", count)
        if kind in (b"IDAT", b"fdAT"):
            longest = max(longest, end - place)
        else:
            metadata += end - place
            limits.check("png-metadata-bytes", metadata)
            compressed += bool(_PNG_COMPRESSED.match(data, place + 4, end))
            limits.check("png-compressed-chunks", compressed)
            orientation = _PNG_ORIENTATION.match(data, place + 4, end)
            if orientation and not orientation[1]:
                limits.check("exif-bytes", length)
            late = late or bool(orientation or (longest and _PNG_COLOUR.match(data, place + 4)))
            if kind == b"acTL":
                animation.append((place, end))
        place = end
    kept = 3 * metadata + 2 * compressed * _MOST_INFLATED_BYTES
    if animation or data.startswith(b"fcTL", place + 4):
        edges = [0, *(edge for chunk in animation for edge in chunk), place]
        parts = [memoryview(data)[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
        data = b"".join([*parts, _PNG_END])
        kept += len(data)
    picture = open_with_pillow(data, "PNG")
    # Two rows of up to eight bytes a pixel; and data past the last row is read in one piece.
    return Opened(picture, kept, 16 * picture.width + longest, late_metadata=late)


def open_gif(data: bytes) -> Opened:
    """A GIF's first frame, without its disposal, for which Pillow would fill a canvas at once."""
    flags = data[10]
    place = header_end = 13 + (3 << (flags & 7) + 1 if flags & 128 else 0)
    blocks, control, in_extension = 0, b"", False
    while in_extension or data[place] not in b",;":
        blocks += 1
        limits.check("gif-blocks", blocks)
        if in_extension:
            in_extension = data[place] > 0
            place += 1 + data[place]
        elif data[place] == ord("!"):
            if data[place + 1] == 0xF9 and data[place + 3] & 1:  # names a transparent colour
                control = b"!\xf9\4\1\0\0%c\0" % data[place + 6]
            in_extension, place = True, place + 2
        else:
            place += 1
    data = b"".join([data[:header_end], control, memoryview(data)[place:]])
    return Opened(open_with_pillow(data, "GIF"), len(data))


def open_webp(data: bytes) -> Opened:
    """A WebP's first frame. libwebp indexes every chunk of every frame before it decodes one."""
    place, count = 12, 0
    end = min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while place + 8 <= end:
        kind, length = struct.unpack_from("<4sI", data, place)
        count += 1
        limits.check("webp-chunks", count)
        if kind == b"EXIF":
            limits.check("exif-bytes", length)
        place += 8 + (16 if kind == b"ANMF" else length + length % 2)  # a frame holds chunks
    picture = open_with_pillow(data, "WEBP")
    # It keeps the file and two canvases, and hands Pillow a copy of one.
    return Opened(picture, 8 * area(picture) + 2 * len(data) + 128 * count, 4 * area(picture))


def open_bmp(data: bytes) -> Opened:
    """A BMP. Pillow undoes run-length coding in Python, which is a hundred times slower."""
    picture = open_with_pillow(data, "BMP")
    if picture.info["compression"] not in _BMP_RUN_LENGTHS:
        return Opened(picture, loading_bytes=16 * picture.width)
    limits.check("bmp-rle-pixels", area(picture))
    limits.check("bmp-rle-bytes", len(data))
    return Opened(picture, loading_bytes=area(picture) * 9 // 4)
