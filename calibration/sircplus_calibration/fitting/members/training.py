"""One graph's pass over --train, and what is kept of the rows as they stream by."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import softmax

from sircplus.arrays import Array, Columns, unit_rows
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus.scores.softmax import Softmax
from sircplus_calibration.execution import sketches
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.inputs import Images
from sircplus_calibration.options import CalibrateOptions

# The largest matrix that is decomposed has this many numbers on each side, or as many in all.
_WIDEST = 8_192
# Features are float32: directions with less than this share of the largest variance are rounding.
_VARIANCE_CUTOFF = 1e-10

BANK_SIZE = CalibrateOptions.bank_size
# KL matching keeps classes × classes numbers, which is too many beyond this.
MAX_TEMPLATE_CLASSES = 5_000
_ROWS_PER_UPDATE = 512

_TOP = 5


def check_width(name: str, length: int, images: int) -> None:
    """Refuse a network whose statistics would take too much memory and time."""
    most = _WIDEST**2 // length
    if length > _WIDEST and images > most:
        raise UsageError(
            f"{name} passes {length:,} features to its last layer. With more than {_WIDEST:,}, "
            f"features × images is limited to {_WIDEST**2:,}: give at most {most:,} images in "
            f"each of --train and --val, not {images:,}, or pool before the last layer."
        )


class Scatter:
    """Holds the rows themselves while they are few, and then the matrix."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._rows = [np.empty((0, length))]
        self._matrix: Array | None = None
        self.trace = 0.0

    def add(self, rows: Array) -> None:
        """`rows` are float64."""
        self.trace += float(np.vdot(rows, rows))
        if self._matrix is not None:
            self._matrix += rows.T @ rows
            return
        self._rows.append(rows)
        if self._length <= min(_WIDEST, 2 * sum(map(len, self._rows))):
            held, self._rows = np.concatenate(self._rows), []
            self._matrix = held.T @ held

    def spectrum(
        self, plus: Sequence[Array] = (), minus: Sequence[Array] = (), floor: float = 0.0
    ) -> tuple[Array, Array]:
        """Eigenvalues above rounding, largest first, and their eigenvectors as rows.

        They are those of the sum with the rows in `plus` added and those in `minus` taken away.
        """
        rows = np.vstack([np.empty((0, self._length)), *self._rows, *plus, *minus])
        signs = np.ones(len(rows))
        signs[len(rows) - sum(len(np.atleast_2d(part)) for part in minus) :] = -1
        if self._matrix is None:
            basis, coordinates = np.linalg.qr(rows.T)
            values, vectors = np.linalg.eigh(coordinates * signs @ coordinates.T)
            vectors = basis @ vectors
        else:
            values, vectors = np.linalg.eigh(self._matrix + rows.T * signs @ rows)
        kept = np.flatnonzero(values > max(floor, _VARIANCE_CUTOFF * values[-1], 0))[::-1]
        return values[kept], vectors.T[kept]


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


@dataclass(frozen=True)
class TopClasses(Columns):
    """Each image's likeliest classes, best first. Small enough to keep for millions of images."""

    digests: Array
    classes: Array
    probabilities: Array

    @classmethod
    def of(cls, rows: Features) -> Self:
        count = min(_TOP, rows.logits.shape[1])
        classes = np.argpartition(-rows.logits, np.arange(count), axis=1)[:, :count].copy()
        return cls(rows.digests, classes, np.take_along_axis(softmax(rows.logits, 1), classes, 1))

    def regret(self, other: Self) -> Array:
        """For each image of both, the accuracy that the other's answer loses by these odds.

        A changed answer between two classes that were nearly tied thus costs nearly nothing.
        """
        _, mine, theirs = np.intersect1d(self.digests, other.digests, return_indices=True)
        own = self.rows(mine)
        chosen = own.classes == other.classes[theirs, :1]
        regret: Array = own.probabilities[:, 0] - (own.probabilities * chosen).sum(axis=1)
        return regret

    def drift(self, logits: Array) -> float:
        """The mean squared change of the probabilities: about the regret, but far less noisy."""
        theirs = np.take_along_axis(softmax(logits, axis=1), self.classes, axis=1)
        return float(np.square(theirs - self.probabilities).sum(axis=1).mean())


@dataclass(frozen=True)
class Seen(Columns):
    """Images that training saw: each one's hash, sketch and `agreed_classes`, ordered by hash."""

    digests: Array
    sketches: Array
    classes: Array

    @classmethod
    def of_digests(cls, digests: Array) -> Self:
        """Images without sketches, of which only exact copies can be found."""
        return cls(digests, np.empty((0, sketches.LENGTH), np.float16), np.arange(0))


@dataclass(frozen=True)
class Training:
    sums: TrainingSums
    seen: Seen
    top: list[TopClasses]


def agreed_classes(predicted: Array, labels: Array) -> Array:
    """The model's answers, where a label agrees. The others are `UNLABELLED`."""
    return np.where(labels == predicted, labels, UNLABELLED)


def read_training(
    graph: Graph, images: Images | None, bank_size: int, extraction: Extraction
) -> Training:
    """Run the graph on the training images, and sum their features as they stream by."""
    class_count, length = graph.network.head["weight"].shape
    sums = TrainingSums(class_count, length, bank_size)
    parts, top = [Seen.of_digests(np.empty(0, np.int64))], []
    if images:
        for rows in extraction.stream(graph.content, images.paths, f"{graph.title}: training"):
            labels = images.labels[rows.positions]
            sums.add(rows.digests, rows.logits, rows.features, labels)
            parts.append(Seen(rows.digests, rows.sketches, agreed_classes(rows.predicted, labels)))
            top.append(TopClasses.of(rows))
    seen = Seen.join(parts)
    return Training(sums.finish(), seen.rows(np.unique(seen.digests, return_index=True)[1]), top)
