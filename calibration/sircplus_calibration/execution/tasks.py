"""What a batch job hands to its workers, wherever they are."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from sircplus.backends.base import Backend

Result = TypeVar("Result")

# Given the backend, a job loads its model and returns the function that handles some files.
# Jobs are picklable, and give the same result for the same files wherever they run.
FileWork = Callable[[Backend], Callable[[list[Path]], Result]]

FILES_PER_TASK = 32


class Workers(Protocol):
    @property
    def backend(self) -> Backend:
        """This process's own backend."""

    def map(self, job: FileWork[Result], tasks: Iterable[list[Path]]) -> Iterator[Result]:
        """One result for each task, in order, with a bounded number under way."""
