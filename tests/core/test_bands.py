"""16-bit colour and TIFFs of several bands, as tifffile writes them."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from sircplus.errors import ImageError, UsageError
from sircplus.images.decoding import decode
from sircplus_calibration.data.checks import check_value_range
from tests.core.test_images import sized

TWELVE = np.random.default_rng(0).integers(0, 4096, (20, 24, 3)).astype("u2")
EIGHT = np.rint(TWELVE * (255 / 4095)).astype("u1")
PLAIN, RANGED = sized(20, 24), sized(20, 24, value_range=(0, 4095))
PLANES = {"photometric": "rgb", "planarconfig": "separate"}
BANDS = {"photometric": "minisblack", "planarconfig": "separate"}


def tiff(values, **options):
    if options.get("planarconfig") == "separate":
        values = values.transpose(2, 0, 1)
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def png(values):
    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values.astype(">u2")))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(f">I{len(each)}sI", len(each) - 4, each, zlib.crc32(each)) for each in chunks
    )


WRITERS = {
    "png": png,
    "png with alpha": lambda v: png(np.dstack([v, np.full((20, 24), 65535)])),
    "tiff": tiff,
    "big-endian": lambda v: tiff(v, byteorder=">", rowsperstrip=3),
    "compressed": lambda v: tiff(v, compression="zlib", predictor=True),
    "compressed big-endian": lambda v: tiff(v, compression="zlib", byteorder=">"),
    "planes": lambda v: tiff(v, rowsperstrip=7, **PLANES),
    "big-endian planes in tiles": lambda v: tiff(v, byteorder=">", tile=(16, 16), **PLANES),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_value_range_scales_colour_and_is_asked_for(kind, tmp_path):
    (path := tmp_path / "image").write_bytes(WRITERS[kind](TWELVE))
    np.testing.assert_array_equal(decode(path, RANGED), EIGHT)
    for opened in [Image.open(path)] * 2:
        np.testing.assert_array_equal(decode(opened, RANGED), EIGHT)
    with pytest.raises(UsageError, match="--value-range 0 4095"):
        check_value_range([path])


@pytest.mark.parametrize("kind", WRITERS)
def test_without_one_the_whole_range_is_shown(kind, tmp_path):
    (path := tmp_path / "image").write_bytes(WRITERS[kind](TWELVE * 16))
    check_value_range([path])
    np.testing.assert_array_equal(decode(path, PLAIN), TWELVE >> 4)


@pytest.mark.parametrize("file", [tiff(TWELVE, compression="zlib", **PLANES), png(TWELVE[..., :2])])
def test_a_value_range_is_never_ignored(file):
    with pytest.raises(ImageError, match="Only the top 8"):
        decode(file, RANGED)


@pytest.mark.parametrize(
    "file",
    [
        tiff(TWELVE, compression="zlib", **BANDS),
        tiff(EIGHT, compression="zlib", **BANDS),
        tiff(EIGHT.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX", "mode": "composite"}),
        tiff(
            EIGHT.transpose(2, 0, 1), ome=True, photometric="minisblack", metadata={"axes": "CYX"}
        ),
        tiff(np.zeros((8, 20, 24), "u1")),
        tiff(np.zeros((1, 5, 20, 24), "u1")),
    ],
)
def test_bands_that_would_be_lost_are_refused(file):
    with pytest.raises(ImageError, match="several bands or channels"):
        decode(file, PLAIN)


def test_one_band_from_the_same_tools_is_read():
    for options in ({}, {"imagej": True}, {"ome": True}, {"description": 'SizeC="2"'}):
        assert (decode(tiff(EIGHT[..., 0], **options), PLAIN) == EIGHT[..., :1]).all()


def test_a_fourth_band_is_dropped_and_a_mask_is_not():
    infrared = tiff(np.dstack([EIGHT, EIGHT[..., 0]]), photometric="rgb")
    np.testing.assert_array_equal(decode(infrared, PLAIN), EIGHT)
    mask = np.where(np.arange(24) < 9, 0, 255).astype("u1") * np.ones((20, 1), "u1")
    shown = decode(tiff(np.dstack([EIGHT, mask]), photometric="rgb"), PLAIN)
    np.testing.assert_array_equal(shown, np.where(mask[..., None], EIGHT, 255))
