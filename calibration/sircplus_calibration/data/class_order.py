"""Whether the model's answers fit the labels better in another order of the classes."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from sircplus.arrays import Array
from sircplus_calibration.data.classes import Classes

_IMAGES_PER_CLASS_TO_JUDGE_ORDER = 3
_FOLDS = 3


def in_best_order(predicted: Array, labels: Array) -> Array:
    """The answers under the order that fits best, with −1 for an output that gets no class.

    Cross-validated, since on the images that chose it some order always looks better.
    """
    reordered = predicted.copy()
    if len(labels) < _IMAGES_PER_CLASS_TO_JUDGE_ORDER * len(np.unique(labels)):
        return reordered
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
    for held in (folds == fold for fold in range(_FOLDS)):
        meanings = {new: old for old, new in _best_order(predicted[~held], labels[~held]).items()}
        reordered[held] = [meanings.get(answer, -1) for answer in predicted[held].tolist()]
    return reordered


def _best_order(predicted: Array, labels: Array) -> dict[int, int]:
    """The output for each label under which most answers are right. Ties keep the given one."""
    present, rows = np.unique(labels, return_inverse=True)
    answers, columns = np.unique(predicted, return_inverse=True)
    votes = np.float32(0.25) * (present[:, None] == answers)
    np.add.at(votes, (rows, columns), 1)
    rows, columns = linear_sum_assignment(votes, maximize=True)
    return dict(zip(present[rows].tolist(), answers[columns].tolist(), strict=True))


def describe_misplaced(predicted: Array, labels: Array, classes: Classes) -> str:
    moved = sorted((new, old) for old, new in _best_order(predicted, labels).items() if new != old)
    examples = (
        f"output {new} looks like {classes.names[old]!r}, not {classes.names[new]!r}"
        for new, old in moved[:3]
    )
    return f"Counting from 0, {'; '.join(examples)}."
