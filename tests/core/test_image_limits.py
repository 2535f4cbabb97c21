import io
import struct
import sys
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import pytest
from PIL import Image, ImageOps

from sircplus.errors import ImageError, ImageTooLargeError
from sircplus.images import child, showing
from sircplus.images.decoding import decode, decode_views
from sircplus.images.preprocessing import Preprocessing
from tests.support import heavy_images as heavy
from tests.support.heavy_images import HOSTILE, saved, small

SAME = Preprocessing(size=(64, 64), resize=(64, 64), mean=(0,) * 3, std=(1,) * 3)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 4), dtype=np.uint8))

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has both limits")


def by_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def jpeg_with(segments):
    return b"\xff\xd8" + segments + small("JPEG")[2:]


@pytest.fixture
def child_calls(monkeypatch):
    calls, call = [], child.call
    monkeypatch.setattr(child, "call", lambda *a, **k: calls.append(k) or call(*a, **k))
    return calls


@on_linux
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file_is_refused_or_decoded_within_limits_and_harms_no_other(name):
    with suppress(ImageError):
        decode_views(HOSTILE[name](), [SAME], max_pixels=50_000_000)
    assert (decode(small("PNG"), SAME) == (0, 128, 128)).all()


@on_linux
@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("TIFF of wide tiles", "seconds of CPU time"),
        ("TIFF with a gigapixel tile", "MB that its size allows"),
        ("HEIC whose tiles share 1 MB", "MB that its size allows"),
        ("animated PNG of 3.6 gigapixels", "max-pixels"),
    ],
)
def test_a_refusal_names_the_limit(name, limit):
    with pytest.raises(ImageTooLargeError, match=limit):
        decode(HOSTILE[name](), SAME)


@pytest.mark.parametrize(
    ("make", "in_child"),
    [
        (lambda: small("JPEG"), False),
        (lambda: saved(NOISE.convert("L"), "JPEG", restart_marker_rows=1), False),
        (lambda: jpeg_with(segment(0xFE, bytes(60_000)) * 3), False),
        (lambda: jpeg_with(segment(0xFE, bytes(60_000)) * 9), True),
        (lambda: jpeg_with(segment(0xFE, b"") * 500), True),
        (lambda: jpeg_with(b"\xff" * 500), True),
        (lambda: small("JPEG", progressive=True), True),
        (lambda: small("JPEG", icc_profile=heavy.profile_with_steps(3)), True),
        (lambda: small("PNG"), True),
    ],
)
def test_only_an_ordinary_jpeg_is_decoded_in_this_process(make, in_child, child_calls):
    data = make()
    assert (decode(data, SAME) == by_pillow(data)).all()
    assert bool(child_calls) == in_child


def test_a_jpeg_with_a_scan_for_each_colour_goes_to_the_child(data, child_calls):
    decode(data / "formats/jpeg/flower_small.q85_420_non_interleaved.jpg", SAME)
    assert child_calls


def test_a_lossless_jpeg_is_decoded_at_full_size():
    header = segment(0xC3, struct.pack(">BHHB", 8, 1024, 1024, 1) + b"\1\x11\0")
    header += segment(0xC4, b"\0\1" + bytes(16)) + segment(0xDA, b"\1\1\0\1\0\0")
    # One bit for each pixel: no change from the standard's first prediction.
    assert (decode(b"\xff\xd8" + header + bytes(1 << 17) + b"\xff\xd9", SAME) == 128).all()


LARGE = {
    "PNG": ("PNG", "RGBA", {"compress_level": 1}),
    "animated PNG": ("PNG", "RGBA", {"save_all": True, "disposal": 1, "compress_level": 1}),
    "animated GIF": ("GIF", "RGB", {"save_all": True, "disposal": 2}),
    "lossy WebP": ("WEBP", "RGB", {"method": 0}),
    "lossless WebP": ("WEBP", "RGB", {"lossless": True, "method": 0}),
    "extended WebP": ("WEBP", "RGBA", {"method": 0}),
    "TIFF": ("TIFF", "RGB", {"compression": "tiff_lzw"}),
    "progressive JPEG": ("JPEG", "RGB", {"progressive": True}),
    "AVIF": ("AVIF", "RGB", {"speed": 10}),
    "HEIC": ("HEIF", "RGB", {"tile_size": 512, "enc_params": {"preset": "ultrafast"}}),
}


@on_linux
@pytest.mark.parametrize("name", LARGE)
def test_a_large_image_gets_memory_for_its_size_and_no_more_than_is_granted(name):
    kind, mode, options = LARGE[name]
    picture = Image.new(mode, (4000, 2600), (255, 255, 255, 254))
    frames = [Image.new(mode, picture.size, "red")] if "save_all" in options else []
    data = saved(picture, kind, append_images=frames, **options)
    assert decode(data, SAME).min() > 250
    with pytest.raises(ImageTooLargeError, match="16 MB that max-decode-mb"):
        decode_views(data, [SAME], reserve=lambda _: nullcontext(16 << 20))


@on_linux
def test_an_ordinary_jpeg_that_is_granted_too_little_is_held_to_that():
    data = saved(Image.new("RGB", (4000, 2600), "white"), "JPEG")
    unscaled = SAME.model_copy(update={"interpolation": "nearest"})
    assert decode_views(data, [unscaled], reserve=lambda _: nullcontext(64 << 20))[0].min() == 255
    with pytest.raises(ImageTooLargeError, match="max-decode-mb"):
        decode_views(data, [unscaled], reserve=lambda _: nullcontext(16 << 20))


@pytest.mark.parametrize(
    "make",
    [
        lambda: heavy.jpeg_with_scans(30),
        # A motion photo's video, in which any two bytes turn up.
        lambda: small("JPEG", progressive=True) + b"\xff\xda\0\2" * 20_000,
        lambda: small("JPEG").replace(b"\xff\xdb", b"stray" + b"\xff" * 70_000 + b"\xdb", 1),
        lambda: heavy.png_with(heavy.png_chunk(b"tEXt", b"note\0text") * 500),
        lambda: small("PNG")[:-12] + bytes(2 << 20),
        lambda: heavy.gif_with(b"!\xfe" + b"\1a" * 5000 + b"\0"),
        lambda: heavy.run_length_bmp(64, b"\x40\0\0\0" * 64),
        lambda: heavy.tiff({273: list(range(8, 4104, 64)), 278: [1], 279: [64] * 64}),
        lambda: heavy.grid(small("HEIF"), 1, 1),
        lambda: heavy.grid(small("AVIF"), 1, 1),
    ],
)
def test_an_unusual_file_within_the_limits_is_decoded(make):
    data = make()
    assert (decode(data, SAME) == by_pillow(data)).all()


def test_an_interrupted_copy_that_ends_in_zeros_is_damaged_and_not_too_large():
    with pytest.raises(ImageError, match="damaged"):
        decode(saved(NOISE)[:5000] + bytes(2 << 20), SAME)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "AVIF", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    first = NOISE.convert("RGB")
    data = saved(first, kind, save_all=True, append_images=[first.rotate(90)] * 2, disposal=2)
    assert (decode(data, SAME) == by_pillow(data)).all()


def test_a_heic_tile_that_is_larger_than_stated_is_not_decoded():
    tile = saved(Image.new("RGB", (1024, 1024)), "HEIF", enc_params={"preset": "ultrafast"})
    with pytest.raises(ImageError):
        decode(heavy.grid(tile, 1, 1), SAME)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_are_put_together_as_the_whole_would_turn(orientation, monkeypatch):
    monkeypatch.setattr(showing, "STRIP_PIXELS", 500)
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(NOISE.crop((0, 0, 64, 45)), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    expected = Image.new("RGB", upright.size, "white")
    expected.paste(upright, mask=upright)
    assert (decode(Image.open(io.BytesIO(data)), SAME) == decode(expected, SAME)).all()


def test_the_callers_picture_is_not_overwritten(monkeypatch):
    data = heavy.png_with(heavy.png_chunk(b"gAMA", struct.pack(">I", 100_000)))
    whole = decode(data, SAME)
    monkeypatch.setattr(showing, "STRIP_PIXELS", 500)
    picture = Image.open(io.BytesIO(data))
    assert (decode(picture, SAME) == whole).all()
    assert picture.getpixel((0, 0)) == (0, 128, 128) != tuple(whole[0, 0])


def test_a_jpegs_pixels_are_freed_before_its_reservation_ends(monkeypatch):
    load, pictures, data = Image.Image.load, [], small("JPEG")
    monkeypatch.setattr(Image.Image, "load", lambda s: pictures.append(s) or load(s))

    @contextmanager
    def reserve(size):
        yield size
        with pytest.raises(ValueError, match="closed"):
            pictures[0].getpixel((0, 0))

    decode_views(data, [SAME], reserve=reserve)
