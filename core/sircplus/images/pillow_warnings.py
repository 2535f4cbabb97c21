"""Pillow's warnings, such as about damaged EXIF data, with the file that they are about."""

import functools
import logging
import os
import warnings
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger(__name__)

# The image that this thread is decoding.
reading: ContextVar[object] = ContextVar("reading", default=None)


def log_with_file_names() -> None:
    """From now on, log warnings about files by name. Drop those about uploads, which have none."""
    usual = warnings.showwarning

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if (source := reading.get()) is None:
            usual(message, *details, **more)
        elif isinstance(source, str | os.PathLike):
            _log_once(str(source), " ".join(str(message).split()))

    warnings.showwarning = show
    warnings.filterwarnings("always", category=UserWarning, module=r"PIL\.")


@functools.lru_cache(maxsize=4096)  # a job reads a file in several passes
def _log_once(path: str, message: str) -> None:
    logger.warning("%r: %s", path, message)
