"""What is kept of the training rows as they stream by. Its size is bounded, however many."""

from functools import cached_property
from typing import Self

import numpy as np

from sircplus.arrays import Array, unit_rows
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.scores.softmax import Softmax
from sircplus_calibration.fitting.members.scatter import Scatter
from sircplus_calibration.options import CalibrateOptions

BANK_SIZE = CalibrateOptions.bank_size
# KL matching keeps classes × classes numbers, which is too many beyond this.
MAX_TEMPLATE_CLASSES = 5_000
_ROWS_PER_UPDATE = 512


class Sample:
    """The rows with the lowest hashes: a uniform sample, the same in whatever order they come.

    Each class's first `quota` come before all others, so that a rare class keeps its few rows.
    """

    def __init__(self, length: int, capacity: int, quota: int) -> None:
        self._capacity, self._quota = capacity, quota
        self._digests, self._classes = np.empty(0, np.int64), np.empty(0, np.int64)
        self._features = np.empty((0, length), np.float32)

    def offer(self, digests: Array, classes: Array, features: Array) -> None:
        """Rows are replaced in place, so that a full sample is never copied."""
        held = len(self._digests)
        all_digests, all_classes = np.r_[self._digests, digests], np.r_[self._classes, classes]
        distinct = np.unique(all_digests, return_index=True)[1]
        late = _ranks(all_classes[distinct]) >= self._quota
        kept = distinct[np.argsort(late, kind="stable")[: self._capacity]]
        arriving = kept[kept >= held] - held
        slots = np.setdiff1d(np.arange(len(kept)), kept[kept < held])
        if len(kept) > len(self._features):
            room = min(self._capacity, 2 * len(kept)) - len(self._features)
            self._features = np.pad(self._features, ((0, room), (0, 0)))
        self._digests, self._classes = all_digests[: len(kept)], all_classes[: len(kept)]
        self._digests[slots], self._classes[slots] = digests[arriving], classes[arriving]
        self._features[slots] = features[arriving]

    @property
    def rows(self) -> Array:
        return self._features[np.argsort(self._digests)]

    @property
    def classes(self) -> Array:
        return self._classes[np.argsort(self._digests)]


def _ranks(classes: Array) -> Array:
    """For each entry, how many of its class come before it."""
    order = np.argsort(classes, kind="stable")
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return ranks


class TrainingSums:
    """The sums and the sample from which every group of statistics is fitted."""

    def __init__(self, class_count: int, length: int, bank_size: int = BANK_SIZE) -> None:
        self.count = 0
        self.outer = Scatter(length)
        self.unit_outer = Scatter(length)
        self.unit_sum = np.zeros(length)
        self.class_counts = np.zeros(class_count)
        self.class_sums = np.zeros((class_count, length))
        self.max_logit_sum = 0.0
        templates = class_count if class_count <= MAX_TEMPLATE_CLASSES else 0
        self.softmax_sums = np.zeros((templates, templates))
        self.sample = Sample(length, bank_size, bank_size // (2 * class_count))
        self._waiting: list[tuple[Array, ...]] = []

    def add(self, digests: Array, logits: Array, features: Array, labels: Array) -> None:
        """An unlabelled row counts for its predicted class. Call `finish` after the last."""
        for start in range(0, len(digests), _ROWS_PER_UPDATE):
            part = slice(start, start + _ROWS_PER_UPDATE)
            self._waiting.append((digests[part], logits[part], features[part], labels[part]))
            if sum(len(waiting[0]) for waiting in self._waiting) >= _ROWS_PER_UPDATE:
                self.finish()

    def finish(self) -> Self:
        if self._waiting:
            self._update(*(np.concatenate(arrays) for arrays in zip(*self._waiting, strict=True)))
            self._waiting = []
        return self

    @property
    def mean(self) -> Array:
        mean: Array = self.class_sums.sum(axis=0) / self.count
        return mean

    @cached_property
    def unit_spectrum(self) -> tuple[Array, Array]:
        """The eigenvalues and axes of Σẑẑᵀ, once every row has been added."""
        return self.unit_outer.spectrum()

    def _update(self, digests: Array, logits: Array, features: Array, labels: Array) -> None:
        rows = features.astype(np.float64)
        directions = unit_rows(rows)
        predicted = logits.argmax(axis=1)
        classes = np.where(labels == UNLABELLED, predicted, labels)
        self.count += len(rows)
        self.outer.add(rows)
        self.unit_outer.add(directions)
        self.unit_sum += directions.sum(axis=0)
        np.add.at(self.class_counts, classes, 1)
        np.add.at(self.class_sums, classes, rows)
        self.max_logit_sum += float(logits.max(axis=1).sum(dtype=np.float64))
        if self.softmax_sums.size:
            np.add.at(self.softmax_sums, predicted, Softmax(logits).probabilities)
        self.sample.offer(digests, classes, features)
