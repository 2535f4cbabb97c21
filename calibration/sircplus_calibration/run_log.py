"""What a long job tells its user while it runs, and the notes that it keeps for the summary."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

logger = logging.getLogger("sircplus.calibration")

_FILES_NAMED = 20


def name_images(finding: str, paths: Sequence[Path]) -> None:
    """Name the images that a warning counts. The warning itself is stored, so it names none."""
    for path in paths[:_FILES_NAMED]:
        logger.warning("%s: %r", finding, str(path))


class RunLog:
    """Messages must name no file: they are stored in the bundle. `logger` is for the rest."""

    def __init__(self, *, progress: bool = False) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.unreadable: set[Path] = set()
        self._progress = progress

    def note(self, message: str) -> None:
        """Keep a message for the summary."""
        if message not in self.notes:
            self.notes.append(message)

    def warn(self, message: str) -> None:
        """Show a warning now, and keep it for the summary."""
        if message not in self.warnings:
            logger.warning("%s", message)
            self.warnings.append(message)

    def skip(self, path: Path, cause: str) -> None:
        """Report a file that cannot be read, once however many passes meet it."""
        if path not in self.unreadable:
            self.unreadable.add(path)
            logger.warning("Skipping %r. %s", str(path), cause)

    @contextmanager
    def step(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Show a progress bar on standard error; yields the function that advances it."""
        console = Console(stderr=True)
        if self._progress and not console.is_terminal:
            logger.info("%s%s", description, f" ({total:,} images)" if total else "")
        counts = [MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)]
        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            *(counts if total else []),
            console=console,
            transient=not total,
            disable=not (self._progress and console.is_terminal),
        ) as bar:
            task = bar.add_task(description, total=total)
            yield lambda count: bar.advance(task, count)
