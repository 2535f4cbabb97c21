"""What is kept of the training rows as they stream by. Its size does not depend on their number."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sircplus.arrays import Array, unit_rows
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.scores.softmax import Softmax
from sircplus_calibration.options import CalibrateOptions

BANK_SIZE = CalibrateOptions.bank_size
# KL matching keeps classes × classes numbers, which is too many beyond this.
MAX_TEMPLATE_CLASSES = 5_000
_ROWS_PER_UPDATE = 512


@dataclass
class Sample:
    """The rows with the lowest hashes: a uniform sample, the same in whatever order they come."""

    digests: Array
    features: Array

    def offer(self, digests: Array, features: Array, capacity: int) -> None:
        """Rows are replaced in place, so that a full sample is never copied."""
        everything = np.concatenate([self.digests, digests])
        kept = np.unique(everything, return_index=True)[1][:capacity]
        held = len(self.digests)
        arriving = kept[kept >= held] - held
        slots = np.setdiff1d(np.arange(len(kept)), kept[kept < held])
        self.digests = np.resize(self.digests, len(kept))
        self.digests[slots] = digests[arriving]
        self.features[slots] = features[arriving]

    @property
    def rows(self) -> Array:
        return self.features[np.argsort(self.digests)]


class TrainingSums:
    def __init__(self, class_count: int, length: int, bank_size: int = BANK_SIZE) -> None:
        self.count = 0
        self.outer = np.zeros((length, length))
        self.unit_outer = np.zeros((length, length))
        self.unit_sum = np.zeros(length)
        self.class_counts = np.zeros(class_count)
        self.class_sums = np.zeros((class_count, length))
        self.max_logit_sum = 0.0
        templates = class_count if class_count <= MAX_TEMPLATE_CLASSES else 0
        self.softmax_sums = np.zeros((templates, templates))
        self.sample = Sample(np.empty(0, np.int64), np.empty((bank_size, length), np.float32))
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

    def _update(self, digests: Array, logits: Array, features: Array, labels: Array) -> None:
        rows = features.astype(np.float64)
        directions = unit_rows(rows)
        predicted = logits.argmax(axis=1)
        classes = np.where(labels == UNLABELLED, predicted, labels)
        self.count += len(rows)
        self.outer += rows.T @ rows
        self.unit_outer += directions.T @ directions
        self.unit_sum += directions.sum(axis=0)
        np.add.at(self.class_counts, classes, 1)
        np.add.at(self.class_sums, classes, rows)
        self.max_logit_sum += float(logits.max(axis=1).sum(dtype=np.float64))
        if self.softmax_sums.size:
            np.add.at(self.softmax_sums, predicted, Softmax(logits).probabilities)
        self.sample.offer(digests, features, len(self.sample.features))
