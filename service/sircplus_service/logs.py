"""One JSON object a line, on standard error."""

import asyncio
import logging
import sys

from pythonjsonlogger.json import JsonFormatter


class _GatheringHandler(logging.Handler):
    """Writes once for each turn of the event loop, since every write hands the GIL around."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record) + "\n")
        try:
            asyncio.get_running_loop().call_soon(self.flush)
        except RuntimeError:  # not on the event loop
            self.flush()

    def flush(self) -> None:
        assert self.lock
        with self.lock:
            if self._lines:
                text, self._lines = "".join(self._lines), []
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
