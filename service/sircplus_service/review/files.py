"""Writing to a folder that other workers and replicas write to as well."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sircplus_service.errors import ReviewFolderError

_COUNT_DIGITS = 20
_BUFFER_BYTES = 4096  # a given size saves asking the system


@contextmanager
def using_the_folder() -> Iterator[None]:
    """Turns the disk's errors into one that tells a client to try again."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or "it stays locked"
        raise ReviewFolderError(f"The review folder cannot be used: {cause}.") from error


def replace_file(path: Path, content: bytes, *, durably: bool = False) -> None:
    """A reader sees the old file or the new, never a part. `durably` also survives a power cut."""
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
    """None if the file was removed, or never written to a full disk."""
    try:
        return int(path.read_text())
    except (FileNotFoundError, ValueError):
        return None


def write_count(path: Path, count: int) -> None:
    """In place, which needs no room on the disk. The caller holds a lock."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
        file.write(str(count).ljust(_COUNT_DIGITS))
        file.truncate()
