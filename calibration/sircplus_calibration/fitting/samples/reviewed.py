"""The images that a recalibration is given, and a fair sample of those that were reviewed.

The service keeps rejected images far more often than accepted ones. Each reviewed image is drawn
with a chance in proportion to its weight, which leaves a plain random sample of the traffic. So
the threshold's rank, the guarantee and every interval hold as they do for any validation set.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sircplus.bundle.manifest import Target
from sircplus.errors import UsageError
from sircplus.review.estimates import Sample, is_unknown
from sircplus.review.folder import Review, StoredImage
from sircplus.review.layout import Missed
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.data.review_folder import read_review
from sircplus_calibration.fitting.table import OUTLIER, REVIEWED
from sircplus_calibration.inputs import Images, labelled_images, read_outliers, read_validation
from sircplus_calibration.options import RecalibrateOptions
from sircplus_calibration.run_log import RunLog, logger


@dataclass(frozen=True)
class Offered:
    """`traffic` is the fair sample of the reviewed images. Each outlier has its role in the table:
    those from the review folder were mostly rejected, so only a drawn one is a fair example."""

    val: Images | None
    traffic: Images | None
    outliers: dict[Path, str]
    needs_labels: bool


def read_offered(
    options: RecalibrateOptions, classes: Classes, target: Target, log: RunLog
) -> Offered:
    """List the images, with their labels as the bundle's outputs."""
    if (options.labels or options.since) and not options.review:
        raise UsageError("--labels and --since are for a review folder. Give --review too.")
    if not (options.val or options.outliers or options.review):
        raise UsageError(
            "Give something to learn from: --review, --outliers or --val. For a new target alone, "
            "use `sircplus retarget`."
        )
    val, needs_labels = None, target.kind != "coverage"
    if options.val:
        datasets = read_validation(options.val, options.images, need_labels=needs_labels)
        val = labelled_images(datasets, classes)
    outliers = dict.fromkeys(read_outliers(options.outliers, options.images), OUTLIER)

    known: list[tuple[Path, int]] = []
    if options.review:
        review = read_review(options.review, **options.reading)
        review = _without_outgrown_labels(review, classes, log)
        images = [_usable(image, classes) for image in review.images]
        drawn = fair_sample(images, review.missed)
        for image in images:
            if image.path and is_unknown(image):
                role = OUTLIER if image.prediction_id in drawn else REVIEWED
                outliers.setdefault(image.path, role)
            elif image.path and image.label and image.prediction_id in drawn:
                known.append((image.path, classes.candidates(image.label.name or "")[0]))
        _report(review, images, len(known), log)
    paths, labels = [path for path, _ in known], np.array([label for _, label in known])
    traffic = Images(paths, labels) if known else None
    return Offered(val, traffic, outliers, needs_labels)


def fair_sample(images: Sequence[StoredImage], missed: Sequence[Missed]) -> set[str]:
    """The ids that are drawn. Each bundle's time in service is a sample of its own."""
    periods = defaultdict(list)
    for image in images:
        periods[image.bundle_id].append(image)
    drawn = set()
    for bundle_id, own in periods.items():
        gaps = [gap for gap in missed if gap.bundle_id == bundle_id]
        samples = [
            Sample.of(
                (i for i in own if i.decision == side), (g for g in gaps if g.decision == side)
            )
            for side in ("accept", "reject")
        ]
        accepted, rejected = samples
        if not accepted.images or (rejected.answers and not rejected.images):
            continue  # no weight makes one side of the threshold stand for the other
        reviewed = [image for sample in samples for image in sample.images]
        weights = np.concatenate([s.weights / (1 - s.unseen_share) for s in samples])
        drawn |= {
            image.prediction_id
            for image, chance in zip(reviewed, weights / weights.max(), strict=True)
            if _lot(image.prediction_id) < chance
        }
    return drawn


def _lot(prediction_id: str) -> float:
    return int.from_bytes(hashlib.sha256(prediction_id.encode()).digest()[:6]) / 2**48


def _without_outgrown_labels(review: Review, classes: Classes, log: RunLog) -> Review:
    """An image of none of an earlier bundle's classes may be of one that has been added since."""
    images = review.images
    for key, note in review.bundles.items():
        earlier = Classes(note.classes, note.class_aliases)
        gained = [name for name in classes.names if not earlier.candidates(name)]
        doubtful = {i.prediction_id for i in images if i.bundle_id == key and is_unknown(i)}
        if gained and doubtful:
            images = [i._replace(label=None) if i.prediction_id in doubtful else i for i in images]
            log.warn(
                f"{len(doubtful):,} image(s) of no class were left out: bundle {key}, which "
                f"answered them, lacked the class {gained[0]!r}. Label them with their class, or "
                "give those that still have none as --outliers."
            )
    return replace(review, images=images)


def _usable(image: StoredImage, classes: Classes) -> StoredImage:
    """Without its label if that cannot be used, so that the others' weights make up for it."""
    name = image.label and image.label.name
    fits = name is None or len(classes.candidates(name)) == 1
    return image if image.file and fits else image._replace(label=None)


def _report(review: Review, images: list[StoredImage], drawn: int, log: RunLog) -> None:
    lost = [old for old, new in zip(review.images, images, strict=True) if old.label != new.label]
    if lost:
        logger.warning("Left out, for example: %s, %r.", lost[0].prediction_id, lost[0].label)
        log.warn(
            f"{len(lost):,} label(s) were left out: the image is gone, or the label does not name "
            "one class of this bundle."
        )
    if not any(image.label for image in images):
        log.warn("No image in the review folder has a label. Label some at /review, or --labels.")
    elif known := sum(image.reviewed and not is_unknown(image) for image in images):
        if drawn:
            log.note(
                f"Of {known:,} reviewed images of a class, {drawn:,} were drawn by their weights, "
                "as a fair sample of the traffic."
            )
        else:
            log.warn(
                f"The {known:,} reviewed images of a class cannot stand for the traffic, so they "
                "do not move the threshold. Label both accepted and rejected images."
            )
