"""Writing labels and counts to a review folder that other workers and replicas write to as well."""

import os
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from sircplus.prediction import Prediction
from sircplus.review import layout
from sircplus.review.folder import Label
from sircplus.review.layout import Decision, LabelFile, Missed, MissedFile
from sircplus_service.errors import ReviewFolderError
from sircplus_service.settings import MEGABYTE

# Labels of images that were not stored may take a sixteenth of the folder's size, at a block each.
_BYTES_PER_ORPHAN, _FEWEST_ORPHANS = 16 * 4096, 100
_LOCK_SECONDS = 10
_DAY, _HOUR, _SECOND = len("20240131"), len("20240131T23"), len("20240131T235959")
_COUNT_DIGITS = 20
_BUFFER_BYTES = 4096  # a given size saves asking the system


class Labels:
    """Stores each label as one file, so that a correction takes no more room and no lock.

    Each method returns once the change is on the disk, or raises ReviewFolderError.
    """

    def __init__(self, folder: Path, max_mb: float) -> None:
        self._folder = folder
        self._most_orphans = max(_FEWEST_ORPHANS, max_mb * MEGABYTE // _BYTES_PER_ORPHAN)
        self._lock = filelock.FileLock(folder / ".feedback-lock", timeout=_LOCK_SECONDS)

    def put(self, prediction_id: str, label: Label, *, image_stored: bool = True) -> bool:
        """Store a label. Returns False if it was only counted: too many have no image."""
        path = self._path(prediction_id, label.volunteered)
        with using_the_folder():
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
                sync_folder(self._folder)
            if not (image_stored or path.exists() or self._admit_orphan(path.parent)):
                return False
            replace_file(path, LabelFile(label=label.name).model_dump_json().encode(), durably=True)
        return True

    def remove(self, prediction_id: str, *, volunteered: bool) -> None:
        """Delete the label, if there is one."""
        path = self._path(prediction_id, volunteered)
        with using_the_folder():
            if path.exists():
                path.unlink(missing_ok=True)
                sync_folder(path.parent)

    def is_reviewed(self, prediction_id: str) -> bool:
        """Whether a reviewer's label is on the disk now, whichever worker took it."""
        return self._path(prediction_id, volunteered=False).exists()

    def _path(self, prediction_id: str, volunteered: bool) -> Path:
        name = layout.VOLUNTEERED if volunteered else layout.REVIEWED
        return self._folder / name / f"{prediction_id}.json"

    def _admit_orphan(self, folder: Path) -> bool:
        with self._lock:
            admitted = (read_count(folder / ".strays") or 0) < self._most_orphans
            tally = folder / (".strays" if admitted else layout.ONLY_COUNTED)
            write_count(tally, (read_count(tally) or 0) + 1)
        return admitted


class MissedAnswers:
    """Counts the answers that no stored image stands for, so that an audit can allow for them.

    Each process writes one file a day, with an entry for each hour, bundle and decision.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._writer = folder, secrets.token_hex(6)
        self._lock = threading.Lock()
        self._days: dict[str, dict[tuple[str, str, Decision], tuple[str, float]]] = {}
        self._changed: set[str] = set()

    def add(self, answer: Prediction, weight: float) -> None:
        """Count `weight` answers like this one. Any thread may call it."""
        time = str(answer.prediction_id)[:_SECOND]
        key = time[:_HOUR], answer.bundle_id, answer.decision
        with self._lock:
            hours = self._days.setdefault(time[:_DAY], {})
            until, answers = hours.get(key, (time, 0.0))
            hours[key] = max(until, time), answers + weight
            self._changed.add(time[:_DAY])

    def save(self) -> None:
        """Write the days that have changed. What fails is tried again by the next call."""
        for day in self._changed.copy():
            with self._lock:
                hours = self._days[day].copy()
            entries = [
                Missed(bundle_id=bundle_id, decision=decision, until=until, answers=answers)
                for (_, bundle_id, decision), (until, answers) in hours.items()
            ]
            path = self._folder / f"{layout.MISSED_PREFIX}{day}-{self._writer}"
            replace_file(path, MissedFile.dump_json(entries))
            with self._lock:
                if hours == self._days[day]:
                    self._changed.discard(day)


@contextmanager
def using_the_folder() -> Iterator[None]:
    """Turn the disk's errors into one that tells a client to try again."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or "it stays locked"
        raise ReviewFolderError(f"The review folder cannot be used: {cause}.") from error


def replace_file(path: Path, content: bytes, *, durably: bool = False) -> None:
    """Write a file atomically. With `durably` it also survives a power cut."""
    draft = path.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        with draft.open("wb", buffering=_BUFFER_BYTES) as file:
            file.write(content)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if durably:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Put a change of its entries on the disk. Windows cannot open a folder."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_count(path: Path) -> int | None:
    """The number in a counter's file. None if it was removed, or a full disk left it empty."""
    try:
        return int(path.read_text())
    except (FileNotFoundError, ValueError):
        return None


def write_count(path: Path, count: int) -> None:
    """Overwrite a counter in place, which needs no room on the disk. The caller holds a lock."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
        file.write(str(count).ljust(_COUNT_DIGITS))
        file.truncate()
