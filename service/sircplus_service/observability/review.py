"""An opt-in folder with a sample of the images served, each beside its answer."""

import errno
import logging
import os
import queue
import random
import threading
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import filelock

from sircplus.errors import UsageError
from sircplus.images.decoding import format_of
from sircplus.prediction import Prediction
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)

_FOLDERS = {"accept": "accepted", "reject": "rejected"}
_SUFFIXES = {"JPEG": "jpg", "HEIF": "heic"}
_TOTAL_DIGITS = 20
_RECOUNT_SECONDS = 10


class ReviewFolder:
    """Written by a thread of its own. Once full it takes no more, and it never deletes anything."""

    def __init__(self, folder: Path, settings: Settings, backlog: int, metrics: Metrics) -> None:
        self._folder = folder
        self._capacity = settings.review_max_mb * MEGABYTE
        self._shares = {"accept": settings.review_accepted, "reject": settings.review_rejected}
        self._metrics = metrics
        # Their difference waits in memory. Only one thread adds to each, so they need no lock.
        self._backlog, self._offered, self._handled = backlog, 0, 0
        self._samples: queue.SimpleQueue[tuple[bytes, Prediction] | None] = queue.SimpleQueue()
        # Workers and replicas share the running total in this file, under its lock.
        self._total = folder / ".size"
        self._lock = filelock.FileLock(folder / ".lock")
        self._counted_at, self._counted, self._is_failing = 0.0, 0, False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self._lock:
                self._write_total(self._count())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise UsageError(
                    f"Cannot write to the review folder {folder}: {error.strerror}."
                ) from error
            self._warn(error)  # answers matter more than their samples
        self._writer = threading.Thread(target=self._write_samples, name="review", daemon=True)
        self._writer.start()

    def offer(self, image: bytes, answer: Prediction) -> None:
        if random.random() >= self._shares[answer.decision]:
            return
        if self._offered - self._handled + len(image) > self._backlog:
            self._metrics.review.labels("behind").inc()
        else:
            self._offered += len(image)
            self._samples.put((image, answer))

    def close(self) -> None:
        self._samples.put(None)
        self._writer.join(timeout=10)

    def _write_samples(self) -> None:
        while sample := self._samples.get():
            try:
                result = "stored" if self._store(*sample) else "full"
                self._is_failing = False
            except OSError as error:
                self._warn(error)
                result = "failed"
            self._handled += len(sample[0])
            del sample
            self._metrics.review.labels(result).inc()

    def _warn(self, error: OSError) -> None:
        if not self._is_failing:
            logger.warning("Cannot write to the review folder: %s", error)
        self._is_failing = True

    def _store(self, image: bytes, answer: Prediction) -> bool:
        record = answer.model_dump_json(indent=1).encode()
        folder = self._folder / _FOLDERS[answer.decision]
        folder.mkdir(parents=True, exist_ok=True)  # a reviewer may have moved it away
        if not self._claim(size := len(image) + len(record)):
            return False
        # Nothing that a caller sent goes into the name.
        stem = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:12]}"
        kind = format_of(image) or "image"
        files = {f"{stem}.json": record, f"{stem}.{_SUFFIXES.get(kind, kind.lower())}": image}
        try:
            for name, content in files.items():
                (folder / f".{name}").write_bytes(content)
            for name in files:
                (folder / f".{name}").rename(folder / name)
        except OSError:
            for name in files:
                (folder / f".{name}").unlink(missing_ok=True)
                (folder / name).unlink(missing_ok=True)
            self._claim(-size)
            raise
        return True

    def _claim(self, size: int) -> bool:
        with self._lock:
            may_count = time.monotonic() > self._counted_at + _RECOUNT_SECONDS
            try:
                total = int(self._total.read_text())
            except (FileNotFoundError, ValueError):  # removed, or never written to a full disk
                total = self._counted if self._is_failing and not may_count else self._count()
            if total + size > self._capacity and may_count:
                total = self._count()  # sorting the folder makes room
            fits = size < 0 or total + size <= self._capacity
            self._write_total(total + size * fits)
        return fits

    def _write_total(self, total: int) -> None:
        """In place, which needs no room on the disk."""
        with os.fdopen(os.open(self._total, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(str(total).ljust(_TOTAL_DIGITS))
            file.truncate()

    def _count(self) -> int:
        self._counted_at, self._counted = time.monotonic(), 0
        for name in _FOLDERS.values():
            for path in (self._folder / name).rglob("*"):
                with suppress(FileNotFoundError):  # just renamed by another worker, or sorted
                    self._counted += path.stat().st_size if path.is_file() else 0
        return self._counted
