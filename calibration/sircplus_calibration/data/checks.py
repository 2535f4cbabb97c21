"""Checks that catch the usual mistakes before they end up in a bundle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import binom

from sircplus.arrays import Array
from sircplus.errors import ImageError, UsageError
from sircplus.images.decoding import deep_extremes
from sircplus_calibration.data.class_order import accuracy_in_best_order, describe_misplaced
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.data.datasets import Dataset
from sircplus_calibration.run_log import RunLog

_RANGE_SAMPLE = 64
_SUSPICIOUS_ACCURACY = 0.995
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def check_value_range(paths: Sequence[Path]) -> None:
    """Stop where scaling deep grey images by their file's range would turn them black or white."""
    found = []
    for path in paths[:: max(1, len(paths) // _RANGE_SAMPLE)]:
        try:
            found.append(deep_extremes(path))
        except ImageError:
            continue  # listed later, with the other unreadable images
    deep = [extremes for extremes in found if extremes]
    if 2 * len(deep) <= len(found):
        return
    low = min(actual[0] for actual, _ in deep)
    high = max(actual[1] for actual, _ in deep)
    full = max(nominal[1] for _, nominal in deep)
    if low >= -0.01 * full and full / 4 < high <= 1.01 * full:
        return
    bits = int(np.ceil(np.log2(max(high, 1) + 1)))
    likely = f"0 {2**bits - 1}" if low >= 0 and high > 1 else f"{low:g} {high:g}"
    raise UsageError(
        f"The images' values run from {low:g} to {high:g}, but their format implies 0 to {full:g}. "
        f"Give the values that were black and white in training, as in --value-range {likely}."
    )


def check_not_a_parent(dataset: Dataset) -> None:
    """One such name proves nothing: a train is also a vehicle."""
    splits = [name for name in dataset.class_folders if name.casefold() in _SPLITS]
    if len(splits) > 1:
        raise UsageError(
            f"{dataset.source} holds several sets ({', '.join(splits)}), not a folder for each "
            "class. Give the path of one of them."
        )


def check_not_one_class(dataset: Dataset, class_names: Sequence[str]) -> None:
    """A folder without labels that is named as a class, beside others, is one level too low."""
    folder = dataset.source.absolute()
    if dataset.labels is None and folder.name in class_names:
        siblings = (folder.parent / name for name in class_names if name != folder.name)
        if folder.name.casefold() not in _SPLITS and any(map(Path.is_dir, siblings)):
            raise UsageError(
                f"{dataset.source} holds only the class {folder.name!r}, so every other class "
                f"would look unfamiliar. Give the folder above it, {folder.parent}."
            )


def check_classes_present(labels: Array, classes: Classes, option: str, log: RunLog) -> None:
    """For the set that fills the bank."""
    absent = np.setdiff1d(np.arange(len(classes.names)), labels)
    if 0 < len(absent) < len(classes.names):
        log.warn(
            f"{option} has no image of {len(absent):,} of the model's {len(classes.names):,} "
            f"classes, such as {classes.names[absent[0]]!r}, so the service may reject those as "
            "unfamiliar. To have them answered, add their images to --train."
        )


def check_accuracy(predicted: Array, labels: Array, classes: Classes, log: RunLog) -> None:
    right, total, count = int((predicted == labels).sum()), len(labels), len(classes.names)
    accuracy, chance = right / total, 1 / count
    best = accuracy_in_best_order(predicted, labels)
    # Wrong preprocessing also confuses classes, but then no order makes the model good.
    gain = best - accuracy if best > chance + (1 - chance) / 3 else 0
    remedy = "the order of the model's outputs with --classes FILE"
    evidence = describe_misplaced(predicted, labels, classes) if gain > 0.05 else ""
    beats_guessing = binom.sf(right - 1, total, chance) < 0.01
    if accuracy < chance + 0.05 * (1 - chance) or (not beats_guessing and accuracy < 0.75):
        finding = (
            f"The model gets {accuracy:.1%} of --val right, which is near chance ({chance:.1%})."
        )
        if gain > 0.15:
            raise UsageError(
                f"{finding} The likely cause is the class order, not the preprocessing: in "
                f"another order it gets {best:.0%}. {evidence} Give {remedy}."
            )
        raise UsageError(
            f"{finding} Likely causes: the class order (assumed: {', '.join(classes.names[:4])}, "
            f"…; give {remedy}); the preprocessing (--mean, --std, --resize, --bgr); or weights "
            "that are not the trained ones (--checkpoint)."
        )
    if gain > 0.05:
        finding = (
            f"The model gets {accuracy:.1%} of --val right, but would get {best:.0%} if some "
            f"classes swapped places. {evidence} Give {remedy}."
        )
        if classes.guessed and gain > 0.15:
            raise UsageError(finding)
        log.warn(finding)
    elif accuracy < 0.5:
        log.warn(
            f"The model gets only {accuracy:.1%} of --val right. If it did better in training, "
            "check the preprocessing (--mean, --std, --resize, --bgr) and the class order."
        )
    if accuracy >= _SUSPICIOUS_ACCURACY:
        log.warn(
            f"The model gets {accuracy:.1%} of --val right, so it may have trained on them. "
            "If so, the service will reject more than promised: calibrate on unseen images."
        )
