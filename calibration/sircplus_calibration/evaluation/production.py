"""Estimates the error in production from a review folder. The models are `audit`'s JSON."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel

from sircplus.bundle.manifest import Rate
from sircplus.review.estimates import Sample, error_floor, expected_error, is_unknown, is_wrong
from sircplus.review.folder import Review, StoredImage
from sircplus.review.layout import Missed

Verdict = Literal["kept", "broken", "kept_where_seen", "open"]

_MOST_PERIODS = 48
# Hours, days and months: how much of an id names one, and how it is shown.
_PERIODS = {11: "{}-{}-{} {}:00", 8: "{}-{}-{}", 6: "{}-{}"}


class Figures(BaseModel):
    """The estimates for one part of the traffic, from `labelled` accepted images.

    `unseen` is the share of accepted answers that no label represents. `accepted_error` allows
    for any error among those, and `accepted_error_seen` leaves them out.
    """

    accepted_answers: int
    labelled: int
    unseen: float
    accepted_error: Rate | None
    accepted_error_seen: Rate | None
    expected_error: float | None
    unknown_share: Rate | None

    @classmethod
    def of(cls, images: Sequence[StoredImage], missed: Sequence[Missed], **more: Any) -> Self:
        """Estimate the figures. `more` are a subclass's own fields."""
        sample = _accepted_sample(images, missed)
        return cls(
            accepted_answers=round(sample.answers),
            labelled=len(sample.images),
            unseen=sample.unseen_share,
            accepted_error=sample.share(is_wrong),
            accepted_error_seen=sample.share_seen(is_wrong),
            expected_error=expected_error(_accepted(images)),
            unknown_share=Sample.of(images, missed).share(is_unknown),
            **more,
        )


class Promise(BaseModel):
    """Whether a bundle keeps its promised error. `error_floor` is the alert's lower bound."""

    error: float
    verdict: Verdict
    labels_needed: int | None
    error_floor: float


class BundleFigures(Figures):
    promise: Promise | None


class Audit(Figures):
    """What `audit` finds. Classes are the predicted ones, worst first. Periods are in UTC."""

    stored: int
    waiting: int
    volunteered: int
    volunteered_wrong: int
    labels_without_image: int
    warnings: list[str]
    bundles: dict[str, BundleFigures]
    classes: dict[str, Figures]
    periods: dict[str, Figures]


def by_bundle(review: Review, max_error: float | None) -> dict[str, BundleFigures]:
    """Estimate by bundle, in serving order. `max_error` replaces the bundles' own promises."""
    found = {}
    groups = _grouped(review.images, lambda image: image.bundle_id)
    for key in dict.fromkeys([*groups, *(gap.bundle_id for gap in review.missed)]):
        images, missed = groups[key], [gap for gap in review.missed if gap.bundle_id == key]
        note = review.bundles.get(key)
        limit = max_error or (note.promised_error if note else None)
        promise = None if limit is None else _judge(images, missed, limit)
        found[key] = BundleFigures.of(images, missed, promise=promise)
    return found


def by_class(review: Review) -> dict[str, Figures]:
    """Estimate by predicted class, from stored images alone: missed answers have no class."""
    groups = _grouped(review.images, lambda image: image.predicted)
    found = {name: Figures.of(images, []) for name, images in groups.items()}

    def severity(name: str) -> tuple[float, float]:
        error = found[name].accepted_error_seen
        return (error.low, error.value) if error else (-1, -1)

    return {name: found[name] for name in sorted(sorted(found), key=severity, reverse=True)}


def by_period(review: Review) -> dict[str, Figures]:
    """Estimate by hour, day or month, whichever is the shortest that gives few enough rows."""
    times = {image.prediction_id[:11] for image in review.images} | {m.until for m in review.missed}
    length = next((n for n in _PERIODS if len({time[:n] for time in times}) <= _MOST_PERIODS), 6)
    groups = _grouped(review.images, lambda image: image.prediction_id[:length])
    return {
        _PERIODS[length].format(key[:4], key[4:6], key[6:8], key[9:]): Figures.of(
            groups[key], [gap for gap in review.missed if gap.until.startswith(key)]
        )
        for key in sorted({time[:length] for time in times})
    }


def _judge(images: Sequence[StoredImage], missed: Sequence[Missed], limit: float) -> Promise:
    sample = _accepted_sample(images, missed)
    seen, whole = sample.share_seen(is_wrong), sample.share(is_wrong)
    verdict: Verdict = "open"
    if seen and seen.low > limit:
        verdict = "broken"
    elif seen and whole and seen.high <= limit:
        verdict = "kept" if whole.high <= limit else "kept_where_seen"
    return Promise(
        error=limit,
        verdict=verdict,
        labels_needed=sample.labels_to_settle(is_wrong, limit),
        error_floor=error_floor(_accepted(images)),
    )


def _accepted(images: Iterable[StoredImage]) -> list[StoredImage]:
    return [image for image in images if image.decision == "accept"]


def _accepted_sample(images: Sequence[StoredImage], missed: Sequence[Missed]) -> Sample:
    return Sample.of(_accepted(images), (gap for gap in missed if gap.decision == "accept"))


def _grouped(
    images: Iterable[StoredImage], key: Callable[[StoredImage], str]
) -> dict[str, list[StoredImage]]:
    groups = defaultdict(list)
    for image in images:
        groups[key(image)].append(image)
    return groups
