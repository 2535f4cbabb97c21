"""Inputs that can be read in two ways, of which one is silently wrong."""

import numpy as np
import pytest
from PIL import Image

from sircplus.images.from_array import as_picture
from sircplus_calibration.data.class_list import read_class_list
from sircplus_calibration.data.datasets import read_dataset
from sircplus_calibration.sources.records import _names


@pytest.mark.parametrize("kind", [np.int16, np.int32, np.int64])
def test_a_signed_grey_array_of_levels_keeps_them(kind):
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    picture = as_picture(levels.astype(kind))
    assert picture.mode == "L"
    np.testing.assert_array_equal(picture, levels)


def test_yaml_maps_numeric_names_to_indices_as_image_folder_wrote_them(tmp_path):
    names, path = sorted(map(str, range(12))), tmp_path / "classes.yaml"
    text = "class_to_idx:\n" + "".join(f"  '{name}': {at}\n" for at, name in enumerate(names))
    path.write_text(text)
    assert list(read_class_list(path, 12, bool).values()) == names


@pytest.mark.parametrize("recorded", [{0: 1, 1: 2, 2: 3}, {1: 0, 2: 1, 3: 2}])
def test_a_checkpoints_indices_are_the_side_that_starts_at_zero(recorded):
    assert _names(recorded) == ("1", "2", "3")


def test_valid_and_invalid_can_be_one_hot_classes(tmp_path):
    for name in "ab":
        Image.new("L", (2, 2)).save(tmp_path / f"{name}.png")
    (tmp_path / "labels.csv").write_text("filename,invalid,valid\na.png,1,0\nb.png,0,1\n")
    assert read_dataset(tmp_path / "labels.csv").labels == ["invalid", "valid"]
