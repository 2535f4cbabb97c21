"""The statistics of one graph, and validation scores that they have not seen."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.runtime.hardware import Hardware
from sircplus.scores import Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.features.extraction import Features
from sircplus_calibration.fitting.scoring import Scorer, join_tables
from sircplus_calibration.fitting.split import Split
from sircplus_calibration.fitting.statistics import StatisticsFit
from sircplus_calibration.fitting.sums import TrainingSums

FOLDS = 5


def sum_rows(
    parts: Iterable[tuple[Features, Array]], head: Tensors, bank_size: int
) -> TrainingSums:
    class_count, length = head["weight"].shape
    sums = TrainingSums(class_count, length, bank_size)
    for rows, labels in parts:
        sums.add(rows.digests, rows.logits, rows.features, labels)
    return sums.finish()


@dataclass(frozen=True)
class CrossFit:
    """Without training images, the unreserved validation rows stand in for them.

    A row scored against a bank that holds it looks too familiar, and the service would then
    reject far more than promised. So each is scored against the other folds.
    """

    validation: Features
    split: Split
    head: Tensors
    bank_size: int

    def sums(self, without_fold: int | None = None) -> TrainingSums:
        used = ~self.split.reserved & (self._folds != without_fold)
        rows = (self.validation.rows(used), self.split.labels[used])
        return sum_rows([rows], self.head, self.bank_size)

    def table(
        self, whole: Scorer, parameters: Parameters, hardware: Hardware, names: list[str]
    ) -> ScoreTable:
        parts, order = [], []
        for fold in np.unique(self._folds):
            scorer = whole
            if fold >= 0:
                statistics = StatisticsFit(self.sums(fold), self.head).statistics
                scorer = Scorer(statistics, parameters, hardware)
            order.append(np.flatnonzero(self._folds == fold))
            parts.append(scorer.table(self.validation.rows(order[-1]).outputs, names))
        return join_tables(parts).rows(np.argsort(np.concatenate(order)))

    @property
    def _folds(self) -> Array:
        """−1 for a reserved row."""
        return np.where(self.split.reserved, -1, np.cumsum(~self.split.reserved) % FOLDS)
