"""An opt-in folder with a sample of the images served, each beside its answer."""

import errno
import logging
import queue
import random
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import filelock

from sircplus.bundle.manifest import Manifest
from sircplus.errors import UsageError
from sircplus.images.decoding import format_of
from sircplus.prediction import Prediction
from sircplus.review.layout import BUNDLE_PREFIX, IMAGE_FOLDERS, BundleNote, Record
from sircplus_service.observability.metrics import Metrics
from sircplus_service.review.files import read_count, replace_file, write_count
from sircplus_service.review.missed import MissedAnswers
from sircplus_service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)

_SUFFIXES = {"JPEG": "jpg", "HEIF": "heic"}
_RECOUNT_SECONDS, _SAVE_SECONDS = 10, 0.5
# Images leave this much of the disk, or a tenth of a small one, to labels and the missed tally.
_SPARE_BYTES = 64 * MEGABYTE


class Sampler:
    """Writes on a thread of its own. A full folder takes no more, and nothing is ever deleted."""

    def __init__(self, folder: Path, settings: Settings, backlog: int, metrics: Metrics) -> None:
        self._folder = folder
        self._capacity = settings.review_max_mb * MEGABYTE
        self._shares = {"accept": settings.review_accepted, "reject": settings.review_rejected}
        self._metrics = metrics
        # Their difference waits in memory. Only one thread adds to each, so they need no lock.
        self._backlog, self._offered, self._handled = backlog, 0, 0
        self._samples: queue.SimpleQueue[tuple[bytes, Prediction] | None] = queue.SimpleQueue()
        self._on_their_way: set[str | None] = set()
        self._missed = MissedAnswers(folder)
        self._notes: dict[str, BundleNote] = {}
        # Workers and replicas share the running total in this file, under its lock.
        self._total = folder / ".size"
        self._lock = filelock.FileLock(folder / ".lock")
        self._counted_at, self._counted, self._is_failing = 0.0, 0, False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self._lock:
                write_count(self._total, self._count())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise UsageError(
                    f"Cannot write to the review folder {folder}: {error.strerror}."
                ) from error
            self._warn(error)  # answers matter more than their samples
        self._writer = threading.Thread(target=self._write_samples, name="review", daemon=True)
        self._writer.start()

    def serving(self, manifest: Manifest) -> None:
        """Call it before offering this bundle's answers."""
        self._notes[manifest.id] = BundleNote.of(manifest)

    def offer(self, image: bytes, answer: Prediction) -> None:
        """Keep it with the probability of its decision. This never waits."""
        if not (share := self._shares[answer.decision]):
            self._missed.add(answer, 1)
        elif random.random() < share:
            if self._offered - self._handled + len(image) > self._backlog:
                self._finish(answer, "behind")
            else:
                self._offered += len(image)
                self._on_their_way.add(answer.prediction_id)
                self._samples.put((image, answer))

    def holds(self, prediction_id: str) -> bool:
        """Whether this answer is in the folder, or on its way there from this process."""
        return prediction_id in self._on_their_way or any(
            (self._folder / name / f"{prediction_id}.json").exists()
            for name in IMAGE_FOLDERS.values()
        )

    def close(self) -> None:
        """Write what is waiting."""
        self._samples.put(None)
        self._writer.join(timeout=10)

    def _write_samples(self) -> None:
        saved_at, is_open = 0.0, True
        while is_open:
            with suppress(queue.Empty):
                is_open = self._write_next()
            if not is_open or time.monotonic() >= saved_at + _SAVE_SECONDS:
                saved_at = time.monotonic()
                try:
                    self._missed.save()
                except OSError as error:
                    self._warn(error)

    def _write_next(self) -> bool:
        if (sample := self._samples.get(timeout=_SAVE_SECONDS)) is None:
            return False
        image, answer = sample
        try:
            result = "stored" if self._store(image, answer) else "full"
            self._is_failing = False
        except OSError as error:
            self._warn(error)
            result = "failed"
        self._handled += len(image)
        self._on_their_way.discard(answer.prediction_id)
        self._finish(answer, result)
        return True

    def _finish(self, answer: Prediction, result: str) -> None:
        if result != "stored":
            self._missed.add(answer, 1 / self._shares[answer.decision])
        self._metrics.review.labels(result).inc()

    def _warn(self, error: OSError) -> None:
        if not self._is_failing:
            logger.warning("Cannot write to the review folder: %s", error)
        self._is_failing = True

    def _store(self, image: bytes, answer: Prediction) -> bool:
        kept = Record(**vars(answer), kept_probability=self._shares[answer.decision])
        record = kept.model_dump_json(indent=1).encode()
        folder = self._folder / IMAGE_FOLDERS[answer.decision]
        folder.mkdir(parents=True, exist_ok=True)  # a reviewer may have moved it away
        note = self._folder / f"{BUNDLE_PREFIX}{answer.bundle_id}"
        if not note.exists():
            replace_file(note, self._notes[answer.bundle_id].model_dump_json().encode())
        size, disk = len(image) + len(record), shutil.disk_usage(folder)
        if disk.free - size < min(_SPARE_BYTES, disk.total / 10) or not self._claim(size):
            return False
        kind = format_of(image) or "image"
        # Nothing that a caller sent goes into the name.
        path = folder / f"{answer.prediction_id}.{_SUFFIXES.get(kind, kind.lower())}"
        try:
            replace_file(path, image)
            replace_file(path.with_suffix(".json"), record)
        except OSError:
            path.unlink(missing_ok=True)
            self._claim(-size)
            raise
        return True

    def _claim(self, size: int) -> bool:
        with self._lock:
            may_count = time.monotonic() > self._counted_at + _RECOUNT_SECONDS
            if (total := read_count(self._total)) is None:
                total = self._counted if self._is_failing and not may_count else self._count()
            if total + size > self._capacity and may_count:
                total = self._count()  # clearing the folder makes room
            fits = size < 0 or total + size <= self._capacity
            write_count(self._total, total + size * fits)
        return fits

    def _count(self) -> int:
        started, self._counted = time.thread_time(), 0
        for name in IMAGE_FOLDERS.values():
            for path in (self._folder / name).rglob("*"):
                with suppress(FileNotFoundError):  # just renamed by another worker, or sorted
                    self._counted += path.stat().st_size if path.is_file() else 0
        # A full folder is counted again and again, so a large one is counted more seldom.
        self._counted_at = time.monotonic() + 100 * (time.thread_time() - started)
        return self._counted
