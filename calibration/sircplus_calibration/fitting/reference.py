"""The statistics of one graph, and scores for rows that those statistics have not seen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Backend
from sircplus.scores import Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.scoring import Scorer, join_tables
from sircplus_calibration.fitting.split import Split
from sircplus_calibration.fitting.statistics import Examples, StatisticsFit
from sircplus_calibration.fitting.sums import TrainingSums

FOLDS = 5
NO_FOLD = -1

LabelledRows = tuple[Features, Array]


@dataclass
class Reference:
    """Without training rows, the unreserved validation rows stand in for them.

    A row scored against a bank that holds it looks too familiar, and the service would then
    reject far more than promised. So each stand-in is scored against the other folds.
    """

    head: Tensors
    validation: Features
    split: Split
    examples: Examples
    bank_size: int
    backend: Backend

    def fit(self, training: Iterable[LabelledRows]) -> dict[str, Tensors]:
        """Every group of statistics, as it will be served."""
        sums = self._sum(training)
        self.training_rows = sums.count
        self.folds = np.full(len(self.validation), NO_FOLD)
        if not sums.count:
            stand_ins = ~self.split.reserved
            self.folds[stand_ins] = np.arange(stand_ins.sum()) % FOLDS
            sums = self._sum_stand_ins(without=NO_FOLD)
        self._whole = StatisticsFit(sums, self.head, self.examples)
        with threadpool_limits(self.backend.threads, user_api="blas"):
            return {group: self._whole.statistics.load(group) for group in self._whole.groups}

    def score(
        self, sets: Sequence[tuple[Features, Array | int]], names: list[str], parameters: Parameters
    ) -> list[ScoreTable]:
        """A table for each set of rows. With each comes the fold that must not see it."""
        folds = [np.broadcast_to(fold, len(rows)) for rows, fold in sets]
        parts: list[list[Tensors]] = [[] for _ in sets]
        for fold in np.unique(np.concatenate(folds)):
            fit = self._whole
            if fold != NO_FOLD:
                fit = StatisticsFit(self._sum_stand_ins(without=fold), self.head, self.examples)
            scorer = Scorer(fit.statistics, parameters, self.backend)
            for (rows, _), own_folds, own_parts in zip(sets, folds, parts, strict=True):
                if (chosen := own_folds == fold).any():
                    outputs = (rows if chosen.all() else rows.rows(chosen)).outputs
                    own_parts.append(scorer.table(outputs, names))
        return [
            join_tables(own_parts).rows(own_folds.argsort(kind="stable").argsort())
            for own_parts, own_folds in zip(parts, folds, strict=True)
        ]

    def _sum_stand_ins(self, without: int) -> TrainingSums:
        used = (self.folds != NO_FOLD) & (self.folds != without)
        return self._sum([(self.validation.rows(used), self.split.labels[used])])

    def _sum(self, parts: Iterable[LabelledRows]) -> TrainingSums:
        class_count, length = self.head["weight"].shape
        sums = TrainingSums(class_count, length, self.bank_size)
        for rows, labels in parts:
            sums.add(rows.digests, rows.logits, rows.features, labels)
        return sums.finish()
