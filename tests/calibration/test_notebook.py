"""Data that is in memory gives what its files give."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from sircplus import SelectiveClassifier
from sircplus.bundle.reading import read_manifest
from sircplus.errors import ImageError, UsageError
from sircplus.images.decoding import decode
from sircplus.images.files import each_image
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration import evaluate
from sircplus_calibration.data.in_memory import as_sources

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
WHOLE = Preprocessing(size=(6, 9), resize=(6, 9), fit="squash", mean=(0, 0, 0), std=(1, 1, 1))


def test_pairs_a_subset_and_ids_give_one_bundle(calibrate_digits, digits, tmp_path):
    whole = ImageFolder(digits / "val")
    subset = torch.utils.data.Subset(whole, range(0, len(whole), 6))
    rows = [whole.samples[at] for at in subset.indices]
    ids = [f"{path.rpartition('val/')[2].removesuffix('.png')},{label}\n" for path, label in rows]
    (tmp_path / "ids.csv").write_text("id,digit\n" + "".join(ids))
    tensors = ((to_tensor(image), torch.tensor(label)) for image, label in subset)
    options = {"train": None, "recipe": "paper", "images": digits / "val"}
    points = [
        read_manifest(calibrate_digits(val=val, **options)).operating_points["fp32"]
        for val in (tmp_path / "ids.csv", subset, tensors)
    ]
    assert points[0] == points[1] == points[2]


def test_evaluation_takes_pairs_and_names_what_calibration_saw(bundle, digits, caplog):
    paths = [*sorted((digits / "test").glob("*/*"))[::20], min((digits / "val").glob("*/*"))]
    pairs = [(Image.open(path), path.parent.name) for path in paths]
    result = evaluate(bundle, id=pairs, ood=np.zeros((1, 8, 8), np.uint8))
    assert (result.id_set.name, result.id_set.images, result.id_set.used_in_calibration) == (
        "id",
        len(pairs),
        1,
    )
    assert [(facts.name, facts.images) for facts in result.ood_sets] == [("ood", 1)]
    assert f"Used in calibration: {str(paths[-1])!r}" in caplog.text


def test_a_picture_is_written_as_it_is_shown(tmp_path):
    turned = Image.fromarray(PIXELS)
    turned.getexif()[0x0112] = 3
    pictures = [
        turned,
        Image.fromarray(PIXELS).convert("CMYK"),
        PIXELS[..., 0] / 255,
        PIXELS[..., 0] * 1.0,
    ]
    (dataset,) = as_sources(pictures, tmp_path / "val")
    for picture, path in zip(pictures, dataset.paths, strict=True):
        np.testing.assert_array_equal(decode(path, WHOLE), decode(picture, WHOLE))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([(PIXELS, 0), (PIXELS / 64 - 2, 1)], "Item 1 of `val`.*before any normalization"),
        ([(PIXELS[..., 0] / 64 - 2, 1)], "Item 0 of `val`.*before any normalization"),
        ([(PIXELS, [0, 1])], "name or number"),
        ([(PIXELS, 0), PIXELS], "Only 1 of the 2"),
        (torch.utils.data.DataLoader([1]), r"\.dataset"),
        (3, "pairs"),
    ],
)
def test_data_that_cannot_be_used_says_why(data, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        as_sources(data, tmp_path / "val")


@pytest.mark.parametrize(
    "image",
    [
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.transpose(2, 0, 1),
        torch.tensor(PIXELS),
        to_tensor(PIXELS)[None].requires_grad_(),
    ],
)
def test_arrays_and_tensors_give_their_pixels(image):
    np.testing.assert_array_equal(decode(image, WHOLE), PIXELS)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (PIXELS / 127.5 - 1, "before any normalization"),
        (PIXELS / 100, "before any normalization"),
        (np.full((6, 9, 3), np.nan), "nan"),
        (np.stack([PIXELS] * 2), "predict_many"),
        (PIXELS.tolist(), "A list is not an image"),
    ],
)
def test_a_doubtful_array_says_what_is_needed(image, cause):
    with pytest.raises(ImageError, match=cause):
        decode(image, WHOLE)


def test_many_from_a_folder_or_one_image(bundle, digits):
    classifier, folder = SelectiveClassifier.load(bundle), digits / "samples"
    paths = sorted(folder.glob("*/*.png"))
    expected = [classifier.predict(path).prediction.label for path in paths]
    assert [a.prediction.label for a in classifier.predict_many(str(folder))] == expected
    for one in (str(paths[0]), paths[0].read_bytes(), np.asarray(Image.open(paths[0]))):
        assert [a.prediction.label for a in classifier.predict_many(one)] == expected[:1]


def test_one_array_with_its_channels_first_is_not_taken_apart(bundle):
    first = PIXELS.transpose(2, 0, 1)
    (only,) = each_image(first, channels=3)
    assert only is first
    assert len(list(each_image(np.zeros((5, 6, 9)), channels=3))) == 5
    with pytest.raises(UsageError, match=r"one image .* or 3 grey ones"):
        list(SelectiveClassifier.load(bundle).predict_many(first))


def test_an_integer_is_an_outputs_number_where_the_names_are_numbers_too(
    calibrate_digits, digits, tmp_path
):
    names = sorted(str(number) for number in [*range(9), 10])  # as ImageFolder orders them
    paths = sorted((digits / "test").glob("*/*"))
    pairs = [(path, int(path.parent.name)) for path in paths]
    bundle = calibrate_digits(train=None, val=pairs[::2], classes=names, precision="fp32")
    named = [(path, names[output]) for path, output in pairs[1::2]]
    by_number, by_name = (evaluate(bundle, id=given).at_threshold for given in (pairs[1::2], named))
    assert by_number == by_name
    misread = [(path, str(output)) for path, output in pairs[1::2] if output < 9]
    with pytest.raises(UsageError, match="may count the classes in another order"):
        evaluate(bundle, id=misread)
