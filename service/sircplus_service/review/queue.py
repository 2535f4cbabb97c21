"""A worker's view of the review folder: the images to label, and the dashboard's gauges."""

import heapq
import logging
import math
import random
import threading
import time
from pathlib import Path

from sircplus.review.estimates import Sample, error_floor, is_wrong
from sircplus.review.folder import Review, ReviewReader, StoredImage
from sircplus.review.layout import IMAGE_FOLDERS, BundleNote, Decision
from sircplus_service.errors import ReviewFolderError
from sircplus_service.inference.served_bundle import ServedBundle
from sircplus_service.observability.metrics import Metrics
from sircplus_service.review.sampling import Sampler
from sircplus_service.review.store import Labels, using_the_folder
from sircplus_service.settings import Settings

logger = logging.getLogger(__name__)

# Between two scans of the folder, as multiples of the time that a scan takes.
_REVIEWERS_PAUSE, _METRICS_PAUSE = 5, 200
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 300
_SHUFFLED = 200


class ReviewQueue:
    """The stored images that wait for a label. `sampler` adds to them, and `labels` takes away.

    The folder is the only state, so every worker and replica that shares it sees the same.
    """

    def __init__(
        self, folder: Path, settings: Settings, backlog: int, bundle: ServedBundle, metrics: Metrics
    ) -> None:
        self.sampler = Sampler(folder, settings, backlog, metrics)
        self.labels = Labels(folder, settings.review_max_mb)
        self._reader = ReviewReader(folder)
        self._bundle = bundle
        self._metrics = metrics
        self._lock = threading.Lock()
        self._review = Review([], {}, [], 0, [])
        self._fresh_until = 0.0
        self._closed = threading.Event()

    def find(self, prediction_id: str) -> StoredImage | None:
        """The stored image. A miss scans again, since another worker may have handed it out."""
        return self._review.find(prediction_id) or self._scan(now=True).find(prediction_id)

    def classes_of(self, bundle_id: str) -> tuple[str, ...]:
        """A bundle's classes, or the served bundle's if the folder has no note of this one."""
        note = self._review.bundles.get(bundle_id)
        return note.classes if note else self._bundle.classifier.manifest.classes

    def knows_class(self, name: str) -> bool:
        """Whether any bundle in the folder has this class."""
        return any(name in note.classes for note in self._review.bundles.values())

    def next_images(self, decision: Decision | None, count: int) -> tuple[list[StoredImage], int]:
        """Images to label, and about how many wait in all.

        They come in the order of their ids' random digits, so those labelled are at any moment a
        random sample, in which new traffic catches up with the old. The first of them are
        shuffled, so that two reviewers seldom get the same image.
        """
        waiting = _waiting(self._scan(), decision)
        line = heapq.nsmallest(5 * _SHUFFLED, waiting, key=_random_digits)
        left = [image for image in line if not self.labels.is_reviewed(image.prediction_id)]
        front = left[:_SHUFFLED]
        return random.sample(front, min(count, len(front))), len(waiting) - len(line) + len(left)

    def start(self) -> None:
        """Keep the gauges current until `close`, with half a percent of a core."""
        threading.Thread(target=self._watch, name="audit", daemon=True).start()

    def close(self) -> None:
        """Write the images that are waiting. A scan that is under way is not waited for."""
        self._closed.set()
        self.sampler.close()

    def _watch(self) -> None:
        pause = 0.0
        while not self._closed.wait(min(pause, _LONGEST_PAUSE_SECONDS)):
            started = time.thread_time()
            try:
                self._publish(self._scan())
                spent = time.thread_time() - started
                pause = max(_METRICS_PAUSE * spent, _SHORTEST_PAUSE_SECONDS)
            except ReviewFolderError as error:
                logger.warning("%s", error)
                pause = _LONGEST_PAUSE_SECONDS

    def _scan(self, *, now: bool = False) -> Review:
        with self._lock, using_the_folder():
            if now or time.monotonic() >= self._fresh_until:
                started = time.monotonic()
                self._review = self._reader.read()
                spent = time.monotonic() - started
                self._fresh_until = time.monotonic() + min(_REVIEWERS_PAUSE * spent, 30)
            return self._review

    def _publish(self, review: Review) -> None:
        for decision in IMAGE_FOLDERS:
            self._metrics.labels_waiting.labels(decision).set(len(_waiting(review, decision)))
        manifest = self._bundle.classifier.manifest
        served = manifest.id, "accept"
        images = [i for i in review.images if (i.bundle_id, i.decision) == served and i.probability]
        sample = Sample.of(
            images, (m for m in review.missed if (m.bundle_id, m.decision) == served)
        )
        rate = sample.share_seen(is_wrong)
        figures = {end: getattr(rate, end, None) for end in ("value", "low", "high")} | {
            "floor": error_floor(images),
            "promised": BundleNote.of(manifest).promised_error,
            "unseen": sample.unseen_share,
        }
        for name, figure in figures.items():
            self._metrics.accepted_error.labels(name).set(math.nan if figure is None else figure)


def _waiting(review: Review, decision: Decision | None) -> list[StoredImage]:
    """Images without a reviewer's label. Leaving out those that callers labelled is biased."""
    return [
        i for i in review.images if i.file and not i.reviewed and decision in (None, i.decision)
    ]


def _random_digits(image: StoredImage) -> str:
    return image.prediction_id.partition("-")[2]
