"""A newcomer's mistakes, each of which must be noticed and get the right advice."""

import numpy as np
import pytest

from sircplus.errors import UsageError
from sircplus_calibration.data.checks import check_accuracy
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.inputs import load_inputs
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog
from sircplus_calibration.sources.input_options import (
    InputOptions,
    resolve_preprocessing,
)
from sircplus_calibration.sources.source import Declared

DECLARED = Declared(size=(8, 8), channels=1, fit="squash", mean=[0.5], std=[0.25])


@pytest.fixture
def load(digit_onnx, digits):
    def run(**changes):
        options = {"val": digits / "val", "out": "out", "mean": 1, "std": 1, "resize": "squash"}
        options |= changes
        options |= {name: [options[name]] for name in ("val", "train") if name in options}
        load_inputs(digit_onnx, CalibrateOptions(digit_onnx, **options), log := RunLog())
        return log.warnings

    return run


@pytest.mark.parametrize(
    ("option", "folder", "advice"),
    [
        ("val", ".", r"several sets \(test, train, val\)"),
        ("train", ".", "several sets"),
        ("val", "val/3", "the folder above it"),
        ("train", "train/3", "only the class '3'.*the folder above it"),
    ],
)
def test_a_folder_one_level_off(load, digits, option, folder, advice):
    with pytest.raises(UsageError, match=advice):
        load(**{option: digits / folder})


def test_classes_that_the_bank_lacks(load, digits, tmp_path):
    for name in "03":
        (tmp_path / name).symlink_to(digits / "val" / name)
    assert "no image of 8 of the model's 10 classes, such as '1'" in load(val=tmp_path)[0]
    assert load(val=tmp_path, train=digits / "train") == []


def test_a_wrong_order_names_the_outputs():
    labels = np.arange(60) % 3
    with pytest.raises(UsageError, match=r"gets 100%.*output 0 looks like 'c', not 'a'"):
        check_accuracy((labels + 1) % 3, labels, Classes.from_entries("abc"), RunLog())


def test_two_swapped_classes_among_many_stop_a_guessed_order():
    labels = np.arange(1000) % 50
    predicted = np.where(labels < 2, 1 - labels, labels)
    classes = Classes.from_entries([f"c{n}" for n in range(50)], guessed=True)
    with pytest.raises(UsageError, match=r"96.0%.*output 0 looks like 'c1'"):
        check_accuracy(predicted, labels, classes, RunLog())


@pytest.mark.parametrize("answer", [0, 1])
def test_one_answer_for_everything_is_refused_however_common(answer):
    labels, predicted = (np.arange(1000) < 50).astype(int), np.full(1000, answer)
    predicted[:2] = predicted[-3:] = 1 - answer
    finding = r"94.9%.*'good' would get 95.0%.* 50 other images it gets 2" if not answer else ""
    with pytest.raises(UsageError, match=finding + ".*Likely causes"):
        check_accuracy(predicted, labels, Classes.from_entries(["good", "bad"]), RunLog())


def test_a_model_that_finds_the_rare_class_may_be_less_accurate_than_its_share():
    labels = (np.arange(1000) < 50).astype(int)
    predicted = np.where(np.arange(1000) % 10 == 0, 1 - labels, labels)
    check_accuracy(predicted, labels, Classes.from_entries(["good", "bad"]), log := RunLog())
    assert log.warnings == []


def test_one_mistyped_folder_does_not_cost_the_labels(load, digits, tmp_path):
    for name in "0123":
        (tmp_path / name.replace("3", "three")).symlink_to(digits / "val" / name)
    with pytest.raises(UsageError, match="'three'"):
        load(val=tmp_path, train=digits / "train", coverage=0.9)


def test_a_weak_model_is_not_blamed_on_the_order():
    labels, random = np.arange(120) % 30, np.random.default_rng(0)
    classes, log = Classes.from_entries([f"c{n}" for n in range(30)]), RunLog()
    for _ in range(20):
        predicted = np.where(random.random(120) < 0.5, labels, random.integers(30, size=120))
        check_accuracy(predicted, labels, classes, log)
    assert not any("swapped" in note for note in log.warnings)


def test_a_mean_for_bytes_leaves_the_models_deviation_alone():
    used = resolve_preprocessing("net", DECLARED, InputOptions(mean=102))
    assert (used.mean, used.std) == ((0.4,), (0.25,))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"mean": 0.485, "std": 58}, "one scale"),
        ({"mean": 127.5, "std": 1 / 255}, "one scale"),
        ({"mean": (0.4, 0.5, 0.6)}, "takes 1 channel"),
        ({"std": 0}, "write 1"),
        ({"resize": 4}, "at least 8"),
    ],
)
def test_preprocessing_that_cannot_be_meant(options, advice):
    with pytest.raises(UsageError, match=advice):
        resolve_preprocessing("net", DECLARED, InputOptions(**options))
