"""Scores for many rows at once."""

from collections.abc import Iterable, Sequence

import numpy as np

from sircplus.arrays import Tensors
from sircplus.backends.base import Backend, Outputs
from sircplus.parallel import threaded_map
from sircplus.scores import SCORES, Batch, Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus.statistics import Statistics

_ROWS_PER_BATCH = 512


class Scorer:
    def __init__(self, statistics: Statistics, parameters: Parameters, backend: Backend) -> None:
        self._statistics = statistics
        self._parameters = parameters
        self._algebra = backend.algebra(statistics)
        self._threads = backend.threads

    def table(self, outputs: Outputs, names: Iterable[str]) -> ScoreTable:
        """The named scores, the log gap of each bounded one, and `predicted`."""
        names = list(dict.fromkeys(names))

        def score(start: int) -> Tensors:
            logits, features = (array[start : start + _ROWS_PER_BATCH] for array in outputs)
            batch = Batch(logits, features, self._statistics, self._algebra, self._parameters)
            bounded = (name for name in names if SCORES[name].upper_bound is not None)
            return (
                {name: batch[name] for name in names}
                | {f"log_gap.{name}": batch.log_gap(name) for name in bounded}
                | {"predicted": logits.argmax(axis=1)}
            )

        first = score(0)  # alone, since it loads or fits the statistics that the rest share
        starts = range(_ROWS_PER_BATCH, len(outputs.logits), _ROWS_PER_BATCH)
        return join_tables([first, *threaded_map(score, starts, self._threads)])


def join_tables(parts: Sequence[Tensors]) -> ScoreTable:
    """The rows of tables with the same columns, one after another."""
    return ScoreTable({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
