"""Checks that catch the usual mistakes before they end up in a bundle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from sircplus.arrays import Array
from sircplus.errors import ImageError, UsageError
from sircplus.images.decoding import deep_extremes
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.journal import Journal

_RANGE_SAMPLE = 64
_SUSPICIOUS_ACCURACY = 0.995
_IMAGES_PER_CLASS_TO_JUDGE_ORDER = 3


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


def check_accuracy(predicted: Array, labels: Array, classes: Classes, journal: Journal) -> None:
    right, total, count = int((predicted == labels).sum()), len(labels), len(classes.names)
    accuracy, chance = right / total, 1 / count
    gain = _accuracy_in_best_order(predicted, labels) - accuracy
    order = (
        f"the class order (assumed: {', '.join(classes.names[:4])}, …; give the order of the "
        "model's outputs with --classes FILE)"
    )
    beats_guessing = binom.sf(right - 1, total, chance) < 0.01
    if accuracy < chance + 0.05 * (1 - chance) or (not beats_guessing and accuracy < 0.75):
        raise UsageError(
            f"The model gets {accuracy:.1%} of --val right, which is near chance ({chance:.1%}). "
            f"Likely causes: {order}; the preprocessing (--mean, --std, --resize, --bgr); "
            "or weights that are not the trained ones (--checkpoint)."
        )
    if gain > 0.05:
        finding = (
            f"The model gets {accuracy:.1%} of --val right, but would get {accuracy + gain:.1%} if "
            f"some classes swapped places. Check {order}."
        )
        if classes.guessed and gain > 0.15:
            raise UsageError(finding)
        journal.warn(finding)
    elif accuracy < 0.5:
        journal.warn(
            f"The model gets only {accuracy:.1%} of --val right. If it did better in training, "
            "check the preprocessing: --mean, --std, --resize, --bgr."
        )
    if accuracy >= _SUSPICIOUS_ACCURACY:
        journal.warn(
            f"The model gets {accuracy:.1%} of --val right, so it may have trained on them. "
            "If so, the service will reject more than promised: calibrate on unseen images."
        )


def _accuracy_in_best_order(predicted: Array, labels: Array) -> float:
    """Zero where there are so few images that any model could be made to look right."""
    present, rows = np.unique(labels, return_inverse=True)
    if len(labels) < _IMAGES_PER_CLASS_TO_JUDGE_ORDER * len(present):
        return 0.0
    answers, columns = np.unique(predicted, return_inverse=True)
    confusion = np.zeros((len(present), len(answers)), np.int32)
    np.add.at(confusion, (rows, columns), 1)
    return float(confusion[linear_sum_assignment(confusion, maximize=True)].sum() / len(labels))
