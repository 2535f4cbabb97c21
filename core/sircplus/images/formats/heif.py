"""AVIF and HEIC. The size that the container shows says little of what is coded inside it."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import pillow_heif
from PIL import Image, ImageFile

from sircplus.images import limits
from sircplus.images.formats.boxes import Container, Fields
from sircplus.images.formats.opened import Opened, area, open_with_pillow, stored_bytes

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

_AV1_SEQUENCE, _AV1_FRAMES = 1, (3, 6)
_HEVC_FIRST_OTHER_UNIT = 32  # lower types are slices of a picture
_SAMPLES_BY_CHROMA = (1, 1.5, 2, 3)  # grey, 4:2:0, 4:2:2 and 4:4:4
_MOVES = {b"irot", b"imir", b"clap"}
_CODEC_BYTES, _BYTES_PER_TILE = 12 << 20, 1 << 13
_DAV1D_BYTES_PER_PIXEL = 0.6  # its notes on each block


@dataclass(frozen=True)
class _Coded:
    """A coded picture or, in a grid or an overlay, a canvas."""

    pixels: int
    bytes_per_pixel: float = 0

    @property
    def size(self) -> float:
        return self.pixels * self.bytes_per_pixel

    @property
    def is_canvas(self) -> bool:
        return not self.bytes_per_pixel


def open_heif(data: bytes) -> Opened:
    """The primary picture of an AVIF or HEIC file."""
    container = Container(data)
    items, frames = list(container.primary_items()), list(container.first_frames(b"av01"))
    read = _check_reading(container, items, frames, len(data))
    coded = [part for item in items for part in _item_pictures(container, item)]
    coded += [part for frame in frames for part in _av1_pictures(container, frame)]
    picture = open_with_pillow(data, "AVIF", "HEIF")
    if picture.format == "AVIF":
        kept, loading = _libavif_bytes(picture, coded)
    else:
        changes = {kind for item in items for kind, _ in container.properties.get(item, [])}
        kept, loading = _libheif_bytes(picture, coded, moved=bool(changes & _MOVES))
    # Told to pad truncated files, the HEIF plugin would; the library itself does not.
    padding = ImageFile.LOAD_TRUNCATED_IMAGES and picture.format == "HEIF"
    return Opened(
        picture,
        int(kept) + _CODEC_BYTES + _BYTES_PER_TILE * len(coded) + len(data) + 2 * read,
        int(loading),
        # The first canvas is the picture itself.
        sum(part.pixels for part in coded) - area(picture) * any(p.is_canvas for p in coded),
        code_points=_code_points(data),
        before_loading=(lambda: pillow_heif.open_heif(data).data) if padding else None,
    )


def _check_reading(
    container: Container, items: list[int], frames: list[memoryview], file_bytes: int
) -> int:
    """Bound the bytes that a decode reads, since many items may point to the same ones."""
    lengths = {item: sum(map(len, places)) for item, places in container.places.items()}
    read = sum(lengths.get(item, 0) for item in items) + sum(map(len, frames))
    for item, kind in container.types.items():
        if kind == b"Exif":
            limits.check("exif-bytes", lengths.get(item, 0))
        if kind in (b"Exif", b"mime", b"uri "):
            read += lengths.get(item, 0)
    limits.check_rereads("heif-rereads", read, file_bytes)
    return read


def _libavif_bytes(picture: Image.Image, coded: list[_Coded]) -> tuple[float, float]:
    """What is kept, and what is held while loading."""
    frames = sum(part.size + _DAV1D_BYTES_PER_PIXEL * part.pixels for part in coded)
    canvas = 0.0
    if any(part.pixels != area(picture) or part.is_canvas for part in coded):
        # Tiles are copied to it, and a frame of another size is scaled to it.
        deepest = max(part.bytes_per_pixel for part in coded)
        canvas = area(picture) * (deepest + 2 * picture.has_transparency_data)
    return frames + canvas, 4 * area(picture)


def _libheif_bytes(
    picture: Image.Image, coded: list[_Coded], *, moved: bool
) -> tuple[float, float]:
    """What is kept, and what is held while loading. A picture is copied to be `moved`."""
    bands, depth = len(picture.getbands()), 2 if picture.info["bit_depth"] > 8 else 1
    result = area(picture) * (bands if bands > 1 else depth)
    canvases = max(area(picture), sum(part.pixels for part in coded if part.is_canvas))
    planes = sum(part.size for part in coded) + canvases * bands * depth * (1 + moved)
    # The planes are freed before Pillow copies the result, but not all go back to the system.
    loading = result + max(planes - stored_bytes(picture), 0) + planes / 8
    return result * getattr(picture, "is_animated", False), loading


def _code_points(data: bytes) -> tuple[int, int] | None:
    """Primaries and transfer curve from the `nclx` box, which Pillow hides."""
    header = data[: 1 << 16].partition(b"mdat")[0]
    fields = header.partition(b"colrnclx")[2][:4]
    return struct.unpack(">HH", fields) if len(fields) == 4 else None


def _item_pictures(container: Container, item: int) -> Iterator[_Coded]:
    kind = container.types.get(item)
    properties = dict(reversed(container.properties.get(item, [])))
    content = memoryview(b"".join(container.places.get(item, [])))
    width, height = struct.unpack_from(">4xII", properties.get(b"ispe", bytes(12)))
    if kind == b"av01":  # libavif decodes whatever size it finds, and scales it to fit
        for frame in _av1_pictures(container, content):
            yield _Coded(max(frame.pixels, width * height), frame.bytes_per_pixel)
    elif kind == b"hvc1":  # libheif refuses a picture that is larger than its item says
        setup = properties[b"hvcC"]
        depth = 2 if setup[17] & 7 else 1
        picture = _Coded(width * height, _SAMPLES_BY_CHROMA[setup[16] & 3] * depth)
        yield from [picture] * _hevc_pictures(container, content, 1 + (setup[21] & 3))
    elif kind in (b"grid", b"iovl"):
        canvas = Fields(content[1:])
        side_bits = 32 if canvas.bits(8) & 1 else 16
        canvas.bits(16 if kind == b"grid" else 64)  # rows and columns, or the background
        yield _Coded(canvas.bits(side_bits) * canvas.bits(side_bits))
    elif kind != b"iden":
        yield _Coded(width * height, 8)


def _hevc_pictures(container: Container, stream: memoryview, length_bytes: int) -> int:
    pictures = 0
    while len(stream) > length_bytes + 2:
        container.count_parts()
        unit = stream[length_bytes:]
        pictures += unit[0] >> 1 & 63 < _HEVC_FIRST_OTHER_UNIT and unit[2] >> 7  # a first slice
        stream = unit[int.from_bytes(stream[:length_bytes]) :]
    return max(pictures, 1)


def _av1_pictures(container: Container, stream: memoryview) -> Iterator[_Coded]:
    """One for each frame, shown or not, at the size that its sequence header allows."""
    picture = None
    while stream:
        container.count_parts()
        header = stream[0]
        start, length = 2 if header & 4 else 1, len(stream)
        if header & 2:  # a length follows, seven bits to a byte
            length = 0
            for index, byte in enumerate(stream[start : start + 8]):
                length |= (byte & 127) << 7 * index
                start += 1
                if byte < 128:
                    break
        if header >> 3 & 15 == _AV1_SEQUENCE:
            picture = _av1_sequence(Fields(stream[start : start + length]))
        elif header >> 3 & 15 in _AV1_FRAMES and picture:
            yield picture
        stream = stream[start + length :]


def _av1_sequence(header: Fields) -> _Coded:
    """Section 5.5 of the AV1 specification, as far as the bit depth."""
    bits = header.bits
    profile, _, reduced = bits(3), bits(1), bits(1)
    if reduced:
        bits(5)
    else:
        _skip_av1_operating_points(header)
    width_bits, height_bits = bits(4) + 1, bits(4) + 1
    pixels = (bits(width_bits) + 1) * (bits(height_bits) + 1)
    if not reduced and bits(1):  # frame numbers
        bits(7)
    bits(3)
    if not reduced:
        order_hints = bits(5) & 1
        bits(2 * order_hints)
        if (bits(1) or bits(1)) and not bits(1):  # screen content, and whole-pixel motion
            bits(1)
        bits(3 * order_hints)
    bits(3)
    depth = 1 + bits(1)
    if profile == 0:
        return _Coded(pixels, depth * (1 if bits(1) else 1.5))  # grey or 4:2:0
    return _Coded(pixels, depth * 3)


def _skip_av1_operating_points(header: Fields) -> None:
    bits = header.bits
    delay_bits = 0
    if bits(1):  # timing
        bits(64)
        if bits(1):
            bits(next((zeros for zeros in range(32) if bits(1)), 0))
        if bits(1):  # a decoder model
            delay_bits = bits(5) + 1
            bits(42)
    display_delays = bits(1)
    for _ in range(bits(5) + 1):
        if bits(17) & 31 > 7:  # a level that has tiers
            bits(1)
        if delay_bits and bits(1):
            bits(2 * delay_bits + 1)
        if display_delays and bits(1):
            bits(4)
