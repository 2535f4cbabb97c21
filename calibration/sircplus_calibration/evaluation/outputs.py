"""The files that an evaluation writes."""

import os
import tempfile
from pathlib import Path

from sircplus.errors import UsageError


def check_outputs(paths: list[Path], bundle: Path | None = None) -> None:
    """Refuse, before the long run, what could not be written after it."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("--json and --html name the same file. Give each its own.")
    for path in paths:
        if bundle and path.resolve().is_relative_to(bundle.resolve()):
            raise UsageError(f"{path} is inside the bundle, which must not change. Put it beside.")
        try:
            if path.is_dir():
                raise UsageError(f"{path} is a folder. Give the name of a file.")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=path.parent).close()
            elif not os.access(path, os.W_OK):
                raise UsageError(f"Cannot write {path}: it is read-only. Choose another file.")
        except OSError as error:
            raise _unwritable(path, error) from error


def write_output(path: Path, text: str) -> None:
    """Write a result file, or say why it cannot be written."""
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.")
