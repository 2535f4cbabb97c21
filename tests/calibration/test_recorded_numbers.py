"""Each kind of bundle has the thresholds and stored scores that release 71bc62d gave it.

The networks are those of the released bundles, so that no training run changes the numbers. Change
the record only together with the method, and with a line in the changelog. That release had other
probes.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from sircplus_calibration import calibrate, recalibrate

RELEASED = Path(__file__).parents[1] / "core/released"
RECORD = RELEASED / "recorded-numbers.json"
SMALL = RELEASED / "format-2/bundle/main-fp32.onnx"
OPINION = {"second_opinion": RELEASED / "format-2/bundle/opinion-fp32.onnx"}
KINDS = {
    "plain": {},
    "int8": {"precision": "int8"},
    "cross-fitted": {"train": None, "classes": list("0123456789"), "recipe": "paper"},
    "second opinion": OPINION,
    "cascade": {"fast_model": SMALL},
    "recalibrated": {},
    "recalibrated cascade with a second opinion": {"fast_model": SMALL, **OPINION},
}


def write_digits(folder):
    """At the network's own size, so that no library's resize changes their hashes."""
    data = load_digits()
    for number, (counts, label) in enumerate(zip(data.images, data.target, strict=True)):
        path = folder / ("train", "val", "test")[number % 3] / str(label) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 - counts * 255 / 16)).save(path)
    return folder


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("digits"))


def make(kind, digits, folder):
    options = {"train": digits / "train", "val": digits / "val", "precision": "fp32"} | KINDS[kind]
    raw_pixels = {"mean": 0, "std": 1 / 255, "resize": "squash", "bgr": False}
    out = folder / "bundle"
    bundle = calibrate(SMALL, out=out, device="cpu", **options, **raw_pixels)
    if not kind.startswith("recalibrated"):
        return bundle
    (turned := folder / "turned").mkdir()
    for number, path in enumerate(sorted((digits / "train").glob("[2457]/*"))[::10]):
        Image.open(path).rotate(90).save(turned / f"{number}.png")
    return recalibrate(out, val=digits / "test", outliers=turned, out=out, device="cpu")


def numbers(bundle):
    """The last precision's thresholds, and the quartiles of each stage's stored confidences."""
    point = bundle.manifest.operating_points[bundle.manifest.fastest_precision]
    found = {"threshold": [point.threshold], "exit": [point.exit_confidence or 0]}
    for index, stage in enumerate(bundle.scored_variants(point)):
        for part, columns in vars(stage.scores).items():
            if part != "probes" and len(confidence := columns.get("confidence", ())):
                found[f"{index}/{part}"] = np.quantile(confidence, [0.25, 0.5, 0.75]).tolist()
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_numbers_are_as_recorded(kind, digits, tmp_path):
    recorded, found = json.loads(RECORD.read_text())[kind], numbers(make(kind, digits, tmp_path))
    expected = {name: values for name, values in recorded.items() if "probes" not in name}
    # Other CPUs round differently, and in INT8 an activation may then land on another level.
    tolerance = 0.05 if kind == "int8" else 2e-3
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=tolerance, abs=tolerance), name
