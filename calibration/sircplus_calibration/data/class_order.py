"""Whether the model's answers fit the labels better in another order of the classes."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from sircplus.arrays import Array
from sircplus_calibration.data.classes import Classes

_IMAGES_PER_CLASS_TO_JUDGE_ORDER = 3
_FOLDS = 3


def accuracy_in_best_order(predicted: Array, labels: Array) -> float:
    """Cross-validated, since on the images that chose it some order always looks better."""
    if len(labels) < _IMAGES_PER_CLASS_TO_JUDGE_ORDER * len(np.unique(labels)):
        return 0.0
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
    right = 0
    for held in (folds == fold for fold in range(_FOLDS)):
        outputs = _best_order(predicted[~held], labels[~held])
        right += sum(
            outputs.get(label) == answer
            for label, answer in zip(labels[held], predicted[held], strict=True)
        )
    return right / len(labels)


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
