"""Answers for files and folders, streamed in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path

from sircplus.backends.base import Backend
from sircplus.bundle.reading import Bundle
from sircplus.classifier import Outcome, PrecisionChoice, SelectiveClassifier
from sircplus.errors import UsageError
from sircplus.images.files import walk_images
from sircplus.parallel import batched
from sircplus_calibration.execution.tasks import FILES_PER_TASK, Workers


@dataclass(frozen=True)
class _PredictionJob:
    bundle: Bundle
    precision: PrecisionChoice

    def __call__(self, backend: Backend) -> Callable[[list[Path]], list[Outcome]]:
        classifier = SelectiveClassifier.from_bundle(self.bundle, backend, self.precision)
        return lambda paths: [
            outcome
            for batch in batched(paths, backend.batch_size)
            for outcome in classifier.predict_batch(batch)
        ]


def predict_files(
    bundle: Bundle, sources: list[Path], workers: Workers, precision: PrecisionChoice = "auto"
) -> Iterator[tuple[Path, Outcome]]:
    """One answer or error for each file, and for each image below each folder, in order."""
    if missing := next((source for source in sources if not source.exists()), None):
        raise UsageError(f"{missing} does not exist.")
    for_workers, for_names = tee(batched(_files(sources), FILES_PER_TASK))
    results = workers.map(_PredictionJob(bundle, precision), for_workers)
    for outcomes, paths in zip(results, for_names, strict=True):
        yield from zip(paths, outcomes, strict=True)


def _files(sources: Iterable[Path]) -> Iterator[Path]:
    for source in sources:
        yield from walk_images(source) if source.is_dir() else [source]
