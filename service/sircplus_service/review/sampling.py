"""Storing a random sample of the images served in the review folder, each beside its answer."""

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
from sircplus_service.review.store import MissedAnswers, read_count, replace_file, write_count
from sircplus_service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)

_SUFFIXES = {"JPEG": "jpg", "HEIF": "heic"}
_RECOUNT_SECONDS, _IDLE_SECONDS = 10, 0.5
# Waking up and taking the lock cost more than writing a small image, so those are gathered.
_GATHER_SECONDS = 0.25
# Images leave this much of the disk, or a tenth of a small one, to labels and the missed tally.
_SPARE_BYTES = 64 * MEGABYTE


class Sampler:
    """Stores images on a thread of its own. A full folder takes no more; nothing is deleted."""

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

    def offer(self, image: bytes, answer: Prediction, manifest: Manifest) -> None:
        """Keep the image with the probability set for its decision. This never waits."""
        if manifest.id not in self._notes:
            self._notes[manifest.id] = BundleNote.of(manifest)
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
        is_open = True
        while is_open:
            samples = []
            with suppress(queue.Empty):
                samples.append(self._samples.get(timeout=_IDLE_SECONDS))
                samples += [self._samples.get_nowait() for _ in range(self._samples.qsize())]
            is_open, before = None not in samples, self._handled
            self._write([sample for sample in samples if sample])
            del samples
            if is_open and self._handled - before < MEGABYTE:
                time.sleep(_GATHER_SECONDS)

    def _write(self, samples: list[tuple[bytes, Prediction]]) -> None:
        results = ["failed"] * len(samples)
        try:
            if samples:
                self._store(samples, results)
                self._is_failing = False
        except OSError as error:
            self._warn(error)
        for (image, answer), result in zip(samples, results, strict=True):
            self._handled += len(image)
            self._on_their_way.discard(answer.prediction_id)
            self._finish(answer, result)
        try:
            self._missed.save()
        except OSError as error:
            self._warn(error)

    def _finish(self, answer: Prediction, result: str) -> None:
        if result != "stored":
            self._missed.add(answer, 1 / self._shares[answer.decision])
        self._metrics.review.labels(result).inc()

    def _warn(self, error: OSError) -> None:
        if not self._is_failing:
            logger.warning("Cannot write to the review folder: %s", error)
        self._is_failing = True

    def _store(self, samples: list[tuple[bytes, Prediction]], results: list[str]) -> None:
        """Write the samples and set each one's result, up to the first that fails."""
        for decision, bundle_id in {(answer.decision, answer.bundle_id) for _, answer in samples}:
            # A reviewer may have moved them away.
            (self._folder / IMAGE_FOLDERS[decision]).mkdir(parents=True, exist_ok=True)
            if not (note := self._folder / f"{BUNDLE_PREFIX}{bundle_id}").exists():
                replace_file(note, self._notes[bundle_id].model_dump_json().encode())
        records = [self._record(answer) for _, answer in samples]
        sizes = [len(image) + len(text) for (image, _), text in zip(samples, records, strict=True)]
        claimed = self._claim(sizes)
        try:
            for place, (image, answer) in enumerate(samples):
                if claimed[place]:
                    self._write_files(image, answer, records[place])
                results[place] = "stored" if claimed[place] else "full"
        except OSError:
            self._claim([-sum(claimed[place:])])
            raise

    def _record(self, answer: Prediction) -> bytes:
        kept = Record(**vars(answer), kept_probability=self._shares[answer.decision])
        return kept.model_dump_json(indent=1).encode()

    def _write_files(self, image: bytes, answer: Prediction, record: bytes) -> None:
        kind = format_of(image) or "image"
        # Nothing that a caller sent goes into the name.
        name = f"{answer.prediction_id}.{_SUFFIXES.get(kind, kind.lower())}"
        path = self._folder / IMAGE_FOLDERS[answer.decision] / name
        try:
            replace_file(path, image)
            replace_file(path.with_suffix(".json"), record)
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def _claim(self, sizes: list[int]) -> list[int]:
        """Add the sizes that fit to the shared total. Returns them, with 0 for the others."""
        disk, claimed = shutil.disk_usage(self._folder), []
        with self._lock:
            may_count = time.monotonic() > self._counted_at + _RECOUNT_SECONDS
            if (total := read_count(self._total)) is None:
                total = self._counted if self._is_failing and not may_count else self._count()
            if total + sum(sizes) > self._capacity and may_count:
                total = self._count()  # clearing the folder makes room
            limit = min(self._capacity, total + disk.free - min(_SPARE_BYTES, disk.total / 10))
            for size in sizes:
                claimed.append(size if size < 0 or total + size <= limit else 0)
                total += claimed[-1]
            write_count(self._total, total)
        return claimed

    def _count(self) -> int:
        started, self._counted = time.thread_time(), 0
        for name in IMAGE_FOLDERS.values():
            for path in (self._folder / name).rglob("*"):
                with suppress(FileNotFoundError):  # just renamed by another worker, or sorted
                    self._counted += path.stat().st_size if path.is_file() else 0
        # A full folder is counted again and again, so a large one is counted more seldom.
        self._counted_at = time.monotonic() + 100 * (time.thread_time() - started)
        return self._counted
