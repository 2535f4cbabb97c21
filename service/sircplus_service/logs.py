"""One JSON object a line, on standard error."""

import asyncio
import logging
import sys
from contextlib import suppress

from pythonjsonlogger.json import JsonFormatter

REQUEST_LOGGER = "sircplus_service.requests"

# Up to this size a write to a pipe stays in one piece, so workers cannot split each other's lines.
_WHOLE_WRITE_BYTES = 4096


class _GatheringHandler(logging.Handler):
    """Writes requests' lines once a turn of the event loop, as every write hands the GIL around."""

    def __init__(self) -> None:
        super().__init__()
        self._text = ""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"
        except Exception:
            self.handleError(record)
            return
        if len(self._text) + len(line) > _WHOLE_WRITE_BYTES:
            self.flush()
        is_first = not self._text
        self._text += line
        if record.name != REQUEST_LOGGER:
            self.flush()
        elif is_first:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        assert self.lock
        # A closed pipe or a full disk cannot be logged, and must not stop the answers.
        with self.lock, suppress(OSError):
            if self._text:
                text, self._text = self._text, ""
                sys.stderr.write(text)


def configure_logging(level: str) -> None:
    handler = _GatheringHandler()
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
    # What no line shows need not be gathered; these switches are from logging's own HOWTO.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


def _without_colours(record: logging.LogRecord) -> bool:
    vars(record).pop("color_message", None)  # uvicorn's second, coloured copy of a message
    return True
