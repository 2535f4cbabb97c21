import warnings

import pytest
from PIL import Image

from sircplus.images.decoding import decode
from sircplus.images.pillow_warnings import log_with_file_names
from sircplus.images.preprocessing import Preprocessing


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_warning_names_each_image_once(suffix, tmp_path, caplog):
    preprocessing = Preprocessing(size=(8, 8), resize=(8, 8), mean=(0, 0, 0), std=(1, 1, 1))
    paths = [tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"]
    for path in paths:
        Image.new("RGB", (9, 9)).save(path, exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0\x12\x01\x03\0")
    with warnings.catch_warnings():
        log_with_file_names()
        for path in 2 * paths:
            decode(path, preprocessing)
    named = [message.partition(": Corrupt EXIF")[0] for message in caplog.messages]
    assert named == [repr(str(path)) for path in paths]
