"""One JSON object a line, on standard error."""

import logging

from pythonjsonlogger.json import JsonFormatter


def configure_logging(level: str) -> None:
    """Send every logger's lines, and Python's warnings, through one handler."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(
            "%(levelname)s %(name)s %(message)s",
            rename_fields={"levelname": "level", "name": "logger"},
            timestamp="time",
        )
    )
    handler.addFilter(_without_colours)
    # Only our own loggers go below warning: Pillow's and the form parser's debug lines hold data.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in ("sircplus", "sircplus_service"):
        logging.getLogger(name).setLevel(level.upper())
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # a closed pipe or a full disk cannot be logged


def _without_colours(record: logging.LogRecord) -> bool:
    vars(record).pop("color_message", None)  # uvicorn's second, coloured copy of a message
    return True
