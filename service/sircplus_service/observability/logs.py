"""One JSON object a line, on standard error."""

import logging

from pythonjsonlogger.core import RESERVED_ATTRS
from pythonjsonlogger.json import JsonFormatter


def configure_logging(level: str) -> None:
    """Send every logger's lines, and Python's warnings, through one handler."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(
            "%(levelname)s %(name)s %(message)s",
            rename_fields={"levelname": "level", "name": "logger"},
            timestamp="time",
            reserved_attrs=[*RESERVED_ATTRS, "color_message"],  # uvicorn's coloured copy
        )
    )
    # Only our own loggers go below warning: Pillow's and the form parser's debug lines hold data.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in ("sircplus", "sircplus_service"):
        logging.getLogger(name).setLevel(level.upper())
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # a closed pipe or a full disk cannot be logged
