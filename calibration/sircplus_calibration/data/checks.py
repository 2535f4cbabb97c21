"""Checks that catch the usual mistakes before they end up in a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from sircplus.arrays import Array
from sircplus.errors import ImageError, UsageError
from sircplus.images.decoding import deep_extremes
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.data.datasets import Dataset
from sircplus_calibration.run_log import RunLog

_RANGE_SAMPLE = 64
_SUSPICIOUS_ACCURACY = 0.995
_LARGE_GAIN = 0.15
_IMAGES_PER_CLASS_TO_JUDGE_ORDER = 3
_FOLDS = 3
_PREPROCESSING = "--input-size, --resize, --mean, --std, --bgr"
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


@dataclass(frozen=True)
class Claim:
    """The accuracy that the checkpoint records, and the options that were assumed, as typed."""

    accuracy: float | None = None
    assumed: str = ""


def check_value_range(paths: Sequence[Path]) -> None:
    """Stop where scaling deep images by their file's range would turn them black or white."""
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
    """Stop at a folder of several sets. One such name is not enough: `train` may be a class."""
    splits = [name for name in dataset.class_folders if name.casefold() in _SPLITS]
    if len(splits) > 1:
        raise UsageError(
            f"{dataset.source} holds several sets ({', '.join(splits)}), not a folder for each "
            "class. Give the path of one of them."
        )


def check_not_one_class(dataset: Dataset, class_names: Sequence[str]) -> None:
    """Stop at an unlabelled folder that is one class among others, and so one level too low."""
    folder = dataset.source.absolute()
    if dataset.labels is None and folder.name in class_names:
        siblings = (folder.parent / name for name in class_names if name != folder.name)
        if folder.name.casefold() not in _SPLITS and any(map(Path.is_dir, siblings)):
            raise UsageError(
                f"{dataset.source} holds only the class {folder.name!r}, so every other class "
                f"would look unfamiliar. Give the folder above it, {folder.parent}."
            )


def check_classes_present(labels: Array, classes: Classes, option: str, log: RunLog) -> None:
    """Warn if the set that fills the bank lacks some classes."""
    absent = np.setdiff1d(np.arange(len(classes.names)), labels)
    if 0 < len(absent) < len(classes.names):
        log.warn(
            f"{option} has no image of {len(absent):,} of the model's {len(classes.names):,} "
            f"classes, such as {classes.names[absent[0]]!r}, so the service may reject those as "
            "unfamiliar. To have them answered, add their images to --train."
        )


def check_accuracy(predicted: Array, labels: Array, classes: Classes, log: RunLog) -> None:
    """Stop where the model does no better than guessing, or better in another class order."""
    right, total, count = int((predicted == labels).sum()), len(labels), len(classes.names)
    accuracy, chance = right / total, 1 / count
    reordered = _in_best_order(predicted, labels)
    best = float((reordered == labels).mean())
    # Wrong preprocessing also confuses classes, but then no order makes the model good.
    gain = best - accuracy if best > chance + (1 - chance) / 3 else 0
    remedy = "the order of the model's outputs with --classes FILE"
    evidence = _describe_misplaced(predicted, labels, classes) if gain > 0 else ""
    if finding := _as_good_as_guessing(predicted, labels, classes):
        if gain > _LARGE_GAIN and not _as_good_as_guessing(reordered, labels, classes):
            raise UsageError(
                f"{finding} The likely cause is the class order, not the preprocessing: in "
                f"another order it gets {best:.0%}. {evidence} Give {remedy}."
            )
        raise UsageError(
            f"{finding} Likely causes: the class order (assumed: {', '.join(classes.names[:4])}, "
            f"…; give {remedy}); the preprocessing ({_PREPROCESSING}); or weights that are not "
            "the trained ones (--checkpoint)."
        )
    clear = gain > 0 and _clearly_better(reordered == labels, predicted == labels)
    if gain > 0.05 or (clear and classes.guessed):
        finding = (
            f"The model gets {accuracy:.1%} of --val right, but would get {best:.0%} if some "
            f"classes swapped places. {evidence} Give {remedy}."
        )
        if (clear and classes.guessed) or (gain > _LARGE_GAIN and (clear or classes.guessed)):
            raise UsageError(finding)
        log.warn(finding)  # the model itself may confuse those classes
    elif accuracy < 0.5:
        log.warn(
            f"The model gets only {accuracy:.1%} of --val right. If it did better in training, "
            f"check the preprocessing ({_PREPROCESSING}) and the class order."
        )
    if accuracy >= _SUSPICIOUS_ACCURACY:
        log.warn(
            f"The model gets {accuracy:.1%} of --val right, so it may have trained on them. "
            "If so, the service will reject more than promised: calibrate on unseen images."
        )


def check_numbering(predicted: Array, labels: Array, classes: Classes) -> None:
    """Stop where numbered labels of --id seem to count the classes in another order.

    A low accuracy alone is a finding, so only classes that swap places with each other count.
    """
    reordered = _in_best_order(predicted, labels)
    swapped = np.isin(predicted, labels) & (reordered == labels)
    right = predicted == labels
    if swapped.mean() > max(0.5, right.mean() + _LARGE_GAIN) and _clearly_better(swapped, right):
        raise UsageError(
            f"The model gets {right.mean():.1%} of --id right, but would get {swapped.mean():.0%} "
            f"if some classes swapped places. {_describe_misplaced(predicted, labels, classes)} "
            "The labels are numbers, and may count the classes in another order. Give each image "
            "its class's name; from Python, as a string."
        )


def _clearly_better(new: Array, old: Array) -> bool:
    wins, losses = (new & ~old).sum(), (old & ~new).sum()
    return bool(wins > 4 * losses and binom.sf(wins - 1, wins + losses, 0.5) < 0.001)


def check_claim(right: Array, claim: Claim, log: RunLog) -> None:
    """Compare with training's own figure, which may have been measured on other images."""
    if (recorded := claim.accuracy) is None:
        return

    def short_by(points: float) -> bool:
        return bool(binom.cdf(right.sum(), len(right), max(0, recorded - points)) < 0.01)

    finding = (
        f"The model gets {right.mean():.1%} of --val right, but its checkpoint records "
        f"{recorded:.1%}."
    )
    if claim.assumed and short_by(0.05):
        raise UsageError(
            f"{finding} sircplus had to assume {claim.assumed}. Give what training used instead; "
            "or, if these are right and --val is just harder, give them as they are."
        )
    if short_by(0.02):
        log.warn(
            f"{finding} Unless --val is harder than the images behind that figure, check the "
            f"preprocessing ({_PREPROCESSING})."
        )
    else:
        log.note(finding.replace("but", "and"))


def _as_good_as_guessing(predicted: Array, labels: Array, classes: Classes) -> str | None:
    """The finding, if a guess at random or of the commonest class would do as well."""
    hits, chance = predicted == labels, 1 / len(classes.names)
    accuracy, sizes = hits.mean(), np.bincount(labels)

    def beats(share: float) -> bool:
        return bool(binom.sf(hits.sum() - 1, len(hits), share) < 0.01)

    finding = f"The model gets {accuracy:.1%} of --val right"
    if accuracy < chance + 0.05 * (1 - chance) or (not beats(chance) and accuracy < 0.75):
        return f"{finding}, which is near chance ({chance:.1%})."
    # A model trained on balanced classes may fall short of the commonest one's share, and still
    # be of use: it finds the rare classes.
    recalls = np.bincount(labels, hits)[sizes > 0] / sizes[sizes > 0]
    blind, commonest = 1 / len(recalls), int(sizes.argmax())
    share = sizes[commonest] / len(labels)
    if not beats(share) and recalls.mean() < blind + (1 - blind) / 4 and len(recalls) > 1:
        others = hits[labels != commonest]
        return (
            f"{finding}, but always answering {classes.names[commonest]!r} would get {share:.1%}. "
            f"Of the {len(others):,} other images it gets {others.sum():,} right."
        )
    return None


def _in_best_order(predicted: Array, labels: Array) -> Array:
    """The predictions under the class order that fits best; −1 for an output without a class.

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


def _describe_misplaced(predicted: Array, labels: Array, classes: Classes) -> str:
    moved = sorted((new, old) for old, new in _best_order(predicted, labels).items() if new != old)
    examples = (
        f"output {new} looks like {classes.names[old]!r}, not {classes.names[new]!r}"
        for new, old in moved[:3]
    )
    return f"Counting from 0, {'; '.join(examples)}."
