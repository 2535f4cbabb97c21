"""An opt-in folder with a sample of the images served, each beside its answer."""

import logging
import queue
import random
import threading
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import filelock

from sircplus.errors import UsageError
from sircplus.images.decoding import format_of
from sircplus.prediction import Prediction
from sircplus_service.budget import Budget
from sircplus_service.errors import OverloadedError
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)

_FOLDERS = {"accept": "accepted", "reject": "rejected"}
_SUFFIXES = {"JPEG": "jpg", "HEIF": "heic"}
_BACKLOG_BYTES = 256 * MEGABYTE
_RECOUNT_SECONDS = 10


class ReviewFolder:
    """Written by a thread of its own. Once full it takes no more, and it never deletes anything."""

    def __init__(self, folder: Path, settings: Settings, metrics: Metrics) -> None:
        self._folder = folder
        self._capacity = settings.review_max_mb * MEGABYTE
        self._shares = {"accept": settings.review_accepted, "reject": settings.review_rejected}
        self._metrics = metrics
        self._backlog = Budget(_BACKLOG_BYTES, "The disk is behind.")
        self._samples: queue.SimpleQueue[tuple[bytes, Prediction] | None] = queue.SimpleQueue()
        # Workers and replicas share the running total in this file, under its lock.
        self._total = folder / ".size"
        self._lock = filelock.FileLock(folder / ".lock")
        self._counted_at = 0.0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self._lock:
                self._total.write_text(str(self._count()))
        except OSError as error:
            raise UsageError(
                f"Cannot write to the review folder {folder}: {error.strerror}."
            ) from error
        self._writer = threading.Thread(target=self._write_samples, name="review", daemon=True)
        self._writer.start()

    def offer(self, image: bytes, answer: Prediction) -> None:
        if random.random() >= self._shares[answer.decision]:
            return
        try:
            self._backlog.take(len(image))
        except OverloadedError:
            self._metrics.review.labels("behind").inc()
        else:
            self._samples.put((image, answer))

    def close(self) -> None:
        self._samples.put(None)
        self._writer.join(timeout=10)

    def _write_samples(self) -> None:
        while sample := self._samples.get():
            try:
                result = "stored" if self._store(*sample) else "full"
            except OSError as error:
                logger.warning("Cannot write to the review folder: %s", error)
                result = "failed"
            self._metrics.review.labels(result).inc()
            self._backlog.give_back(len(sample[0]))

    def _store(self, image: bytes, answer: Prediction) -> bool:
        record = answer.model_dump_json(indent=1).encode()
        folder = self._folder / _FOLDERS[answer.decision]
        folder.mkdir(parents=True, exist_ok=True)  # a reviewer may have moved it away
        if not self._claim(len(image) + len(record)):
            return False
        # Nothing that a caller sent goes into the name.
        stem = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:12]}"
        kind = format_of(image) or "image"
        (folder / f"{stem}.json").write_bytes(record)
        hidden = folder / f".{stem}"
        hidden.write_bytes(image)
        hidden.rename(folder / f"{stem}.{_SUFFIXES.get(kind, kind.lower())}")
        return True

    def _claim(self, size: int) -> bool:
        with self._lock:
            try:
                total = int(self._total.read_text())
            except (FileNotFoundError, ValueError):  # removed, or cut short by a full disk
                total = self._count()
            if (
                total + size > self._capacity
                and time.monotonic() > self._counted_at + _RECOUNT_SECONDS
            ):
                total = self._count()  # sorting the folder makes room
            fits = total + size <= self._capacity
            self._total.write_text(str(total + size * fits))
        return fits

    def _count(self) -> int:
        self._counted_at = time.monotonic()
        files = (path for name in _FOLDERS.values() for path in (self._folder / name).rglob("*"))
        return sum(path.stat().st_size for path in files if path.is_file())
