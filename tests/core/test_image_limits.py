import io
import struct
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image, ImageOps

from sircplus.errors import ImageError, ImageTooLargeError
from sircplus.images import limits, strips
from sircplus.images.decoding import decode
from sircplus.images.preprocessing import Preprocessing
from tests.support import heavy_images as heavy
from tests.support.heavy_images import PAST_A_LIMIT, saved, small

SAME = Preprocessing(size=(64, 64), resize=(64, 64), mean=(0,) * 3, std=(1,) * 3)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 4), dtype=np.uint8))


def by_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_by_name_before_it_is_decoded(name, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as in the service
    limit, make = PAST_A_LIMIT[name]
    with pytest.raises(ImageTooLargeError, match=limit):
        decode(make(), SAME, reserve=pytest.fail)


def test_every_limit_has_such_a_file():
    assert {limit for limit, _ in PAST_A_LIMIT.values()} == {*limits.LIMITS, "max-pixels"}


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
    """The reservation trusts libheif for this."""
    tile = saved(Image.new("RGB", (1024, 1024)), "HEIF", enc_params={"preset": "ultrafast"})
    with pytest.raises(ImageError, match=r"(?i)security limit"):
        decode(heavy.grid(tile, 1, 1), SAME)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_are_put_together_as_the_whole_would_turn(orientation, monkeypatch):
    monkeypatch.setattr(strips, "STRIP_PIXELS", 500)
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(NOISE.crop((0, 0, 64, 45)), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    expected = Image.new("RGB", upright.size, "white")
    expected.paste(upright, mask=upright)
    assert (decode(data, SAME) == decode(expected, SAME)).all()


def test_only_the_decoders_own_picture_is_overwritten(monkeypatch):
    data = heavy.png_with(heavy.png_chunk(b"gAMA", struct.pack(">I", 100_000)))
    whole = decode(data, SAME)
    monkeypatch.setattr(strips, "STRIP_PIXELS", 500)
    picture = Image.open(io.BytesIO(data))
    assert (decode(picture, SAME) == whole).all()
    assert (decode(data, SAME) == whole).all()
    assert picture.getpixel((0, 0)) == (0, 128, 128) != tuple(whole[0, 0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_the_picture_is_freed_before_its_reservation_ends(kind, monkeypatch):
    load, pictures = Image.Image.load, []
    data = small(kind)
    monkeypatch.setattr(Image.Image, "load", lambda s: pictures.append(weakref.ref(s)) or load(s))

    @contextmanager
    def reserve(_):
        yield
        assert pictures
        assert not any(picture() for picture in pictures)

    decode(data, SAME, reserve=reserve)
