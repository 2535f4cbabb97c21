"""The files that `evaluate`, `compare` and `audit` write."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from sircplus.errors import UsageError
from sircplus_calibration.option_groups import ReportOptions


def check_outputs(options: ReportOptions, *bundles: Path) -> None:
    """Refuse, before the long run, what could not be written after it."""
    paths = options.outputs
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("--json and --html name the same file. Give each its own.")
    for path in paths:
        if any(path.resolve().is_relative_to(bundle.resolve()) for bundle in bundles):
            raise UsageError(f"{path} is inside the bundle, which must not change. Put it beside.")
        with _writing(path):
            if path.is_dir():
                raise UsageError(f"{path} is a folder. Give the name of a file.")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=path.parent).close()
            elif not os.access(path, os.W_OK):
                raise UsageError(f"Cannot write {path}: it is read-only. Choose another file.")


def write_outputs(options: ReportOptions, found: BaseModel, page: Callable[[], str]) -> None:
    """Write the figures and the page, as far as they were asked for."""
    if options.json:
        with _writing(options.json):
            options.json.write_text(found.model_dump_json(indent=1) + "\n", encoding="utf-8")
    if options.html:
        text = page()
        with _writing(options.html):
            options.html.write_text(text, encoding="utf-8")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
