import io
import struct
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from timm.data import create_transform

from sircplus.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from sircplus.images.decoding import decode, decode_views
from sircplus.images.files import walk_images
from sircplus.images.preprocessing import Preprocessing
from tests.support.heavy_images import saved

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"]


def sized(height, width, **changes):
    options = {
        "size": (height, width),
        "resize": (height, width),
        "mean": (0,) * 3,
        "std": (1,) * 3,
    }
    return Preprocessing(**options | changes)


def photo(width=96, height=64):
    coarse = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def difference(first, second):
    return np.abs(np.int16(first) - np.int16(second)).mean()


SAME = sized(64, 96)
FILES = {kind: saved(photo(), kind) for kind in FORMATS}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_known_by_its_content(kind, tmp_path):
    (tmp_path / "misnamed.txt").write_bytes(FILES[kind])
    assert difference(decode(tmp_path / "misnamed.txt", SAME), photo()) < 8


@pytest.mark.parametrize("kind", ["PPM", "TGA", "PCX", "JPEG2000", "ICO", "EPS"])
def test_other_decoders_stay_off(kind):
    with pytest.raises(UnsupportedImageError):
        decode(saved(photo(), kind), SAME)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_every_orientation_gives_the_same_pixels(kind, orientation):
    upright = np.asarray(photo())
    # Where the EXIF standard puts the stored first row and column, undone by hand.
    swapped = upright.transpose(1, 0, 2)
    stored = [
        *(upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]),
        *(swapped, swapped[::-1], swapped[::-1, ::-1], swapped[:, ::-1]),
    ][orientation - 1]
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(Image.fromarray(stored), kind, exif=exif, lossless=True)
    cropped = sized(24, 24, resize=(29, 29))
    assert (decode(data, cropped) == decode(upright, cropped)).all()


def test_transparency_is_over_white():
    picture = Image.new("RGBA", (2, 1), (200, 0, 0, 0))
    picture.putpixel((1, 0), (0, 0, 0, 128))
    assert decode(saved(picture), sized(1, 2)).tolist() == [[[255] * 3, [127] * 3]]
    keyed = saved(Image.new("P", (1, 1)), "GIF", transparency=0)
    assert decode(keyed, sized(1, 1)).tolist() == [[[255] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled(kind):
    grey = np.asarray(photo().convert("L"))
    deep = saved(Image.fromarray(grey.astype(np.uint16) * 257), kind)
    assert (decode(deep, SAME) == grey[..., None]).all()


def test_a_value_range_scales_sensor_and_float_images():
    sensor = saved(Image.fromarray(np.array([[0, 819, 4095]], np.uint16)))
    assert decode(sensor, sized(1, 3, value_range=(0, 4095)))[0, :, 0].tolist() == [0, 51, 255]
    floats = saved(Image.fromarray(np.array([[-50, -30, 50]], np.float32)), "TIFF")
    assert decode(floats, sized(1, 3, value_range=(-50, 50)))[0, :, 0].tolist() == [0, 51, 255]
    with pytest.raises(ImageError, match="--value-range"):
        decode(floats, sized(1, 3))


def test_a_linear_png_is_shown_in_srgb():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    linear = saved(Image.new("L", (1, 1), 55), pnginfo=chunks)
    assert decode(linear, sized(1, 1))[0, 0, 0] == 128  # sRGB's middle grey is 21.6% of the light


def test_a_broken_profile_is_ignored():
    assert (decode(saved(photo(), icc_profile=b"nonsense"), SAME) == photo()).all()


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
@pytest.mark.parametrize("size", [(1, 1), (20_000, 8), (8, 20_000)])
def test_extreme_shapes(size, fit, monkeypatch):
    resize, made = Image.Image.resize, []
    monkeypatch.setattr(
        Image.Image, "resize", lambda s, to, *a, **k: made.append(to) or resize(s, to, *a, **k)
    )
    picture, view = Image.new("RGB", size, "red"), sized(224, 224, fit=fit)
    pixels = decode(picture, view)
    assert (decode(saved(picture), view) == pixels).all()
    assert pixels.shape == (224, 224, 3)
    assert pixels[111:113, 111:113, 0].max() == 255
    assert max(max(made)) <= 224


@pytest.mark.parametrize("padding_allowed", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_an_error(kind, padding_allowed, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", padding_allowed)
    decode(FILES[kind], SAME)
    with pytest.raises(ImageError) as caught:
        decode(FILES[kind][: len(FILES[kind]) * 3 // 4], SAME)
    assert caught.value.code == "bad_image"


def test_too_many_pixels_are_refused_by_name():
    with pytest.raises(ImageTooLargeError, match=r"96 × 64 .*max-pixels"):
        decode_views(FILES["PNG"], [SAME], max_pixels=6000)


def test_a_large_jpeg_is_decoded_small_however_it_is_given():
    large, reserved = saved(photo(4000, 3000), "JPEG"), []
    model = sized(224, 224, resize=(256, 256))
    (pixels,) = decode_views(large, [model], reserve=lambda n: nullcontext(reserved.append(n) or n))
    assert max(reserved) < 4000 * 3000 / 2
    assert difference(pixels, decode(np.asarray(Image.open(io.BytesIO(large))), model)) < 1
    assert (decode(Image.open(io.BytesIO(large)), model) == pixels).all()


@pytest.mark.parametrize(
    ("mode", "fit"), [("center", "crop"), ("squash", "squash"), ("border", "pad")]
)
@pytest.mark.parametrize(("size", "resize"), [((56, 56), (64, 64)), ((35, 70), (40, 80))])
@pytest.mark.parametrize("shape", [(333, 250), (101, 203)])
def test_resizing_matches_timm(mode, fit, size, resize, shape):
    theirs = create_transform(
        (3, *size),
        crop_pct=0.875,
        crop_mode=mode,
        interpolation="bicubic",
        mean=(0,) * 3,
        normalize=False,
    )
    ours = sized(*size, resize=resize, fit=fit, interpolation="bicubic")
    assert (
        difference(decode(photo(*shape), ours), theirs(photo(*shape)).permute(1, 2, 0).numpy())
        < 0.05
    )


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400)
@given(
    st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 700), st.integers(0, 255), max_size=6)
)
def test_a_damaged_file_gives_pixels_or_an_image_error(kind, changes):
    data = bytearray(FILES[kind])
    for place, value in changes.items():
        data[place % len(data)] = value
    with suppress(ImageError):
        (pixels,) = decode_views(bytes(data), [SAME], max_pixels=1_000_000)
        assert (pixels.shape, pixels.dtype) == ((64, 96, 3), np.uint8)


def test_every_awkward_file_decodes(data):
    paths = list(walk_images(data / "formats"))
    assert {decode(path, SAME).shape for path in paths} == {(64, 96, 3)}


@pytest.mark.parametrize(
    ("awkward", "plain", "limit"),
    [
        *(
            (f"orientation/Landscape_{n}.jpg", "orientation/Landscape_1.jpg", 2)
            for n in range(2, 9)
        ),
        ("cmyk/flower_small.cmyk.jpg", "jpeg/flower_small.q85_420_non_interleaved.jpg", 5),
        ("heic/L_10__128x128.heif", "png16/L_8__128x128.png", 2),
        ("profiles/Nikon-D300-12bit_2020_g1_dt.png", "profiles/Nikon-D300-12bit_srgb8_dt.png", 2),
        (
            "profiles/kodim03_grayscale_gamma1.6.png",
            "profiles/kodim03_grayscale_gamma1.6-reference.png",
            3,
        ),
        ("pngsuite/tbwn0g16.png", "pngsuite/tbbn0g04.png", 5),
    ],
)
def test_an_awkward_file_looks_like_its_plain_twin(data, awkward, plain, limit):
    assert difference(*(decode(data / "formats" / name, SAME) for name in (awkward, plain))) < limit


def test_a_profile_that_swaps_channels_is_applied(data):
    path = data / "formats/profiles/rgb-to-gbr-test.jpg"
    shown, stored = decode(path, sized(50, 50)), ImageOps.fit(Image.open(path), (50, 50))
    # The word RED stands at the top.
    assert shown[3, 25].argmax() == 0
    assert np.argmax(stored.getpixel((25, 3))) != 0
