"""Labels on the disk: one file each, so that a correction takes no more room and no lock."""

from pathlib import Path

import filelock

from sircplus.review.folder import Label
from sircplus.review.layout import ONLY_COUNTED, REVIEWED, VOLUNTEERED, LabelFile
from sircplus_service.review.files import (
    read_count,
    replace_file,
    sync_folder,
    using_the_folder,
    write_count,
)
from sircplus_service.settings import MEGABYTE

# Labels of images that were not stored may take a sixteenth of the folder's size, at a block each.
_BYTES_FOR_A_STRAY, _FEWEST_STRAYS = 16 * 4096, 100
_LOCK_SECONDS = 10


class Labels:
    """Each method returns once the change is on the disk, or raises ReviewFolderError."""

    def __init__(self, folder: Path, max_mb: float) -> None:
        self._folder = folder
        self._most_strays = max(_FEWEST_STRAYS, max_mb * MEGABYTE // _BYTES_FOR_A_STRAY)
        self._lock = filelock.FileLock(folder / ".feedback-lock", timeout=_LOCK_SECONDS)

    def put(self, prediction_id: str, label: Label, *, image_stored: bool = True) -> bool:
        """Whether the label was kept. Past the limit on those without an image it is counted."""
        path = self._path(prediction_id, label.volunteered)
        with using_the_folder():
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
                sync_folder(self._folder)
            if not (image_stored or path.exists() or self._admit_stray(path.parent)):
                return False
            replace_file(path, LabelFile(label=label.name).model_dump_json().encode(), durably=True)
        return True

    def remove(self, prediction_id: str, *, volunteered: bool) -> None:
        """It is no mistake if there is none."""
        path = self._path(prediction_id, volunteered)
        with using_the_folder():
            if path.exists():
                path.unlink(missing_ok=True)
                sync_folder(path.parent)

    def is_reviewed(self, prediction_id: str) -> bool:
        """Now, whichever worker took the label."""
        return self._path(prediction_id, volunteered=False).exists()

    def _path(self, prediction_id: str, volunteered: bool) -> Path:
        return self._folder / (VOLUNTEERED if volunteered else REVIEWED) / f"{prediction_id}.json"

    def _admit_stray(self, folder: Path) -> bool:
        with self._lock:
            admitted = (read_count(folder / ".strays") or 0) < self._most_strays
            tally = folder / (".strays" if admitted else ONLY_COUNTED)
            write_count(tally, (read_count(tally) or 0) + 1)
        return admitted
