"""Files made to cost far more than their size suggests, for the decoder's tests and benchmark."""

import io
import struct
import zlib

import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def saved(picture, kind="PNG", **options):
    stream = io.BytesIO()
    picture.save(stream, kind, **options)
    return stream.getvalue()


def small(kind, **options):
    return saved(Image.new("RGB", (64, 64), "teal"), kind, **options)


def jpeg_with_scans(extra, side=64):
    data = saved(Image.new("L", (side, side), 128), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xc4") : -2] * extra + data[-2:]


def png_chunk(kind, content=b""):
    body = kind + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def png_with(chunks):
    data = small("PNG")
    return data[:-12] + chunks + data[-12:]


def webp_with(chunks):
    body = small("WEBP")[8:] + chunks
    return b"RIFF" + struct.pack("<I", len(body)) + body


def gif_with(blocks):
    data = small("GIF")
    place = data.index(b",\0\0\0\0")
    return data[:place] + blocks + data[place:]


def run_length_bmp(side, code):
    header = struct.pack("<IiiHHIIiiII", 40, side, side, 1, 8, 1, len(code), 0, 0, 1, 0)
    return b"BM" + struct.pack("<IHHI", 58 + len(code), 0, 0, 58) + header + b"\0\0\xff\0" + code


def tiff(changes, content=bytes(64 * 64)):
    """A grey image of 64 × 64 pixels, with these tags changed. The content starts at byte 8."""
    tags = {256: [64], 257: [64], 258: [8], 259: [1], 262: [1], 273: [8], 279: [4096]} | changes
    entries = b""
    for tag, values in sorted(tags.items()):
        value = values[0] if len(values) == 1 else 8 + len(content)
        content += struct.pack(f"<{len(values)}I", *values)
        entries += struct.pack("<HHII", tag, 4, len(values), value)
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(content)) + content + directory


def tiff_of_wide_tiles(count):
    """A narrow picture, whose tiles all inflate the same bytes to 8 MB."""
    tile = zlib.compress(bytes(8 << 20))
    tiles = {322: [8 << 20], 323: [1], 324: [8] * count, 325: [len(tile)] * count}
    return tiff({257: [count], 259: [8], 273: [8] * count, 279: tiles[325]} | tiles, tile)


def box(kind, *parts):
    return struct.pack(">I", 8 + sum(map(len, parts))) + kind + b"".join(parts)


def box_in(data, kind):
    start = data.index(kind) - 4
    return data[start : start + int.from_bytes(data[start : start + 4])]


def grid(single, rows, columns, *, side=64, frames=1, padding=0):
    """An AVIF or HEIC grid that uses the picture of `single` as every tile, `side` pixels wide."""
    codec, setup = (b"av01", b"av1C") if b"av1C" in single else (b"hvc1", b"hvcC")
    stream = box_in(single, b"mdat")[8:] * frames + bytes(padding)
    layout = struct.pack(">BBBBHH", 0, 0, rows - 1, columns - 1, side * columns, side * rows)
    tiles, full = range(2, 2 + rows * columns), bytes(4)
    start = len(box_in(single, b"ftyp")) + 8
    count = struct.pack(">H", 1 + len(tiles))
    items = [(1, b"grid", start, len(layout), (1, 1))]
    items += [(tile, codec, start + len(layout), len(stream), (2, 0x83)) for tile in tiles]
    names = (box(b"infe", struct.pack(">B3xH2x4sx", 2, item, kind)) for item, kind, *_ in items)
    places = (struct.pack(">H2xHII", item, 1, at, length) for item, _, at, length, _ in items)
    links = (struct.pack(">HBBB", item, 2, *properties) for item, *_, properties in items)
    sizes = [(side * columns, side * rows), (side, side)]
    properties = [box(b"ispe", full, struct.pack(">II", *size)) for size in sizes]
    meta = box(
        b"meta",
        full,
        box_in(single, b"hdlr"),
        box(b"pitm", full, b"\0\1"),
        box(b"iloc", full, b"\x44\0", count, *places),
        box(b"iinf", full, count, *names),
        box(b"iref", full, box(b"dimg", struct.pack(f">{2 + len(tiles)}H", 1, len(tiles), *tiles))),
        box(
            b"iprp",
            box(b"ipco", *properties, box_in(single, setup)),
            box(b"ipma", full, b"\0\0", count, *links),
        ),
    )
    return box_in(single, b"ftyp") + box(b"mdat", layout, stream) + meta


def avif_with_frames(count):
    data = small("AVIF", save_all=True, append_images=[Image.new("RGB", (64, 64))])
    place = data.index(b"stsz") + 8
    return data[:place] + struct.pack(">II", 1, count) + data[place + 8 :]


def profile_with_steps(count):
    tag = b"mpet" + struct.pack(">4xHHI", 3, 3, count)
    return bytes(128) + struct.pack(">I4sII", 1, b"D2B0", 144, len(tag)) + tag


def _huge_gif():
    frame = struct.pack("<4H", 0, 0, 65535, 65535)
    return gif_with(b"!\xf9\4\x09\0\0\0\0").replace(b",\0\0\0\0@\0@\0", b"," + frame)


def _huge_animated_png():
    header = png_chunk(b"IHDR", struct.pack(">IIB4B", 60_000, 60_000, 8, 6, 0, 0, 0))
    frame = png_chunk(b"fcTL", struct.pack(">5IHHBB", 0, 60_000, 60_000, 0, 0, 1, 1, 1, 0))
    data = small("PNG")
    return data[:8] + header + png_chunk(b"acTL", struct.pack(">II", 2, 0)) + frame + data[33:]


def _flat(kind, side):
    return saved(Image.new("RGB", (side, side)), kind, speed=10)


# By what the file is: how to make it.
HOSTILE = {
    "JPEG with 1,000 scans": lambda: jpeg_with_scans(1000),
    "JPEG with 100,000 scans": lambda: jpeg_with_scans(100_000, side=1400),
    "JPEG of empty comments": lambda: b"\xff\xd8" + b"\xff\xfe\0\2" * 10**6 + small("JPEG")[2:],
    "JPEG of padding": lambda: b"\xff\xd8" + b"\xff" * 20_000_000,
    "PNG of empty chunks": lambda: png_with(png_chunk(b"abCd") * 10**6),
    "PNG of compressed texts": lambda: png_with(
        png_chunk(b"zTXt", b"\0\0" + zlib.compress(bytes(10**6))) * 1000
    ),
    "PNG with a 40 MB chunk": lambda: png_with(png_chunk(b"abCd", bytes(40_000_000))),
    "PNG with 2 MB of EXIF": lambda: png_with(png_chunk(b"eXIf", bytes(2 << 20))),
    "animated PNG of 3.6 gigapixels": _huge_animated_png,
    "GIF with an endless comment": lambda: gif_with(b"!\xfe" + b"\1a" * 10**6 + b"\0"),
    "GIF with a frame of 4 gigapixels": _huge_gif,
    "WebP of empty chunks": lambda: webp_with(b"abcd\0\0\0\0" * 10**6),
    "BMP of empty rows": lambda: run_length_bmp(9000, b"\1\0\0\0" * 9000),
    "BMP of idle codes": lambda: run_length_bmp(64, bytes(17 << 20)),
    "TIFF with 5,000 tags": lambda: tiff({40_000 + n: [0] for n in range(5000)}),
    "TIFF with a million strips": lambda: tiff({273: [8] * 10**6, 278: [1]}),
    "TIFF whose strips share 4 MB": lambda: tiff(
        {259: [32773], 273: [8] * 64, 278: [1], 279: [4 << 20] * 64}, bytes(4 << 20)
    ),
    "TIFF of wide tiles": lambda: tiff_of_wide_tiles(60_000),
    "TIFF with a gigapixel tile": lambda: tiff(
        {259: [8], 322: [32768], 323: [32768], 324: [8], 325: [4096]}
    ),
    "HEIC with 10,000 tiles": lambda: grid(small("HEIF"), 100, 100),
    "HEIC of empty boxes": lambda: small("HEIF") + box(b"free") * 10**6,
    "HEIC whose tiles share 1 MB": lambda: grid(small("HEIF"), 20, 20, padding=1 << 20),
    "AVIF whose tiles are larger than stated": lambda: grid(_flat("AVIF", 1024), 20, 20),
    "AVIF with 400 frames in one tile": lambda: grid(
        _flat("AVIF", 1024), 1, 1, side=1024, frames=400
    ),
    "AVIF with two million frames": lambda: avif_with_frames(2 * 10**6),
    "TIFF with a 17 MB profile": lambda: small("TIFF", icc_profile=bytes(17 << 20)),
    "JPEG with a profile of a million steps": lambda: small(
        "JPEG", icc_profile=profile_with_steps(10**6)
    ),
}
