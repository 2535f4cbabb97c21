"""Fitting a kernel head on an encoder's features, for a second opinion or a first stage.

It is a ridge regression, so a row of its bank can be scored leave-one-out without a refit.
"""

import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.linalg

from sircplus.arrays import Array, Columns, Tensors, unit_rows
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.members import KernelHead, in_batches, kernel
from sircplus.scores.recipe import OPINION_SCORES, ScoreTable
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.table import Table
from sircplus_calibration.inputs import Images

# Every request is compared with each row, and fitting takes the cube of their number.
MAX_BANK = 4096

_RIDGE = 0.1
_OUTLIER_TARGET = -0.25
_RARE = 0.5  # of the size of a typical row's class
_CLASS_FOLDS = 4
_ROWS_PER_BATCH = 1024


@dataclass(frozen=True)
class Embedded(Columns):
    """Images as an encoder saw them: a hash of its pixels, its features, and the label."""

    digests: Array
    features: Array
    labels: Array

    @classmethod
    def of(cls, outputs: Features, labels: Array) -> Self:
        return cls(outputs.digests, outputs.features, labels)


class FittedHead(KernelHead):
    """A head that scores an image of its own bank as if that image had not been given."""

    def __init__(self, bank: Embedded, classes: int, width: Array | None = None) -> None:
        """Fit it on one-hot labels. A row without a label is an outlier, against every class."""
        distinct = bank.rows(np.unique(bank.digests, return_index=True)[1])
        rows, labels = unit_rows(distinct.features).astype(np.float32), distinct.labels
        known = labels != UNLABELLED
        if width is None:  # the mean of 1 − cosine over pairs of rows
            spread = 1 - np.square(rows[known].mean(axis=0)).sum()
            width = np.array([max(spread, 1e-3)], np.float32)
        gram = kernel(rows @ rows.T, width).astype(np.float64)
        gram[np.diag_indices(len(gram))] += _RIDGE
        inverse = scipy.linalg.inv(gram, overwrite_a=True)
        targets = np.where(known[:, None], labels[:, None] == np.arange(classes), _OUTLIER_TARGET)

        self.bank = Embedded(distinct.digests, rows, labels)
        self.counts = np.bincount(labels[known], minlength=classes)
        self.covered = self.counts > 1  # the classes of which it has enough to give an opinion
        self.tensors = {
            "digests": distinct.digests,
            "rows": rows,
            "labels": labels,
            "width": width,
            "coefficients": np.ascontiguousarray((inverse @ targets).T, np.float32),
            "covered": self.covered,
            "lift": np.zeros((classes, len(OPINION_SCORES))),
        }
        # In place of a row's kernel weight for itself, this gives its leave-one-out vote.
        self._own_weights = 1 + _RIDGE - 1 / inverse.diagonal()
        self._lift_rare_classes()

    def opinion(self, images: Embedded, predicted: Array) -> ScoreTable:
        """The served scores for each image's predicted class."""
        return in_batches(
            lambda at: self.scores(*self._left_out(images.rows(at)), predicted[at]),
            len(images),
            _ROWS_PER_BATCH,
        )

    def votes(self, images: Embedded) -> Array:
        """Each image's vote for every class."""

        def vote(rows: slice) -> Tensors:
            weights = self._left_out(images.rows(rows))[1].astype(np.float32)
            return {"votes": weights @ self.tensors["coefficients"].T}

        return in_batches(vote, len(images), _ROWS_PER_BATCH)["votes"]

    def is_right(self, images: Embedded) -> Array:
        """Whether the head's own answer for each image is its label."""
        right: Array = self.votes(images).argmax(axis=1) == images.labels
        return right

    def class_folds(self) -> Iterator[tuple[Array, "FittedHead"]]:
        """A few heads that each lack some classes, with the mask of those classes.

        To such a head on a frozen encoder, an image of a held-out class is truly OOD.
        """
        count, labels = min(_CLASS_FOLDS, int(self.covered.sum())), self.bank.labels
        for fold in range(count if count > 1 else 0):
            hidden = ~self.covered | (np.cumsum(self.covered) % count == fold)
            kept = self.bank.rows((labels == UNLABELLED) | ~hidden[labels])
            yield hidden, FittedHead(kept, len(hidden), self.tensors["width"])

    def _left_out(self, images: Embedded) -> tuple[Array, Array]:
        cosines, weights = self.similarities(images.features)
        members = np.flatnonzero(np.isin(images.digests, self.bank.digests))
        places = np.searchsorted(self.bank.digests, images.digests[members])
        weights = weights.astype(np.float64)
        cosines[members, places], weights[members, places] = -np.inf, self._own_weights[places]
        return cosines, weights

    def _lift_rare_classes(self) -> None:
        """A class with few rows has low, scattered scores for that alone.

        Raise them until their low side meets that of all rows, and by one standard error more.
        """
        counts, labels = self.counts, self.bank.labels
        rare = np.flatnonzero(self.covered & (counts < _RARE * (counts @ counts) / counts.sum()))
        if not len(rare):
            return
        used = self.bank.rows((labels != UNLABELLED) & self.covered[labels])
        scores = np.column_stack(list(self.opinion(used, used.labels).values()))
        usual_low = scores.mean(axis=0) - scores.std(axis=0)
        for each in rare:
            theirs = scores[used.labels == each]
            spread = np.maximum(theirs.std(axis=0), scores.std(axis=0))
            low = theirs.mean(axis=0) - spread * (1 + len(theirs) ** -0.5)
            self.tensors["lift"][each] = np.maximum(usual_low - low, 0)


@dataclass(frozen=True)
class HeadMember:
    """An encoder in one precision, its head, and its features for each row of the table."""

    graph: Graph
    head: FittedHead
    embedded: Embedded

    @classmethod
    def fit(
        cls,
        graph: Graph,
        table: Table,
        outputs: Features,
        bank: Embedded,
        classes: int,
        width: Array | None = None,
    ) -> Self:
        """Fit the head on the bank and on the table's outliers. `outputs` are for its new rows."""
        embedded = Embedded.of(outputs, table.labels[table.new])
        rows = Embedded.join([bank, embedded.rows(table.outliers[table.new])])
        return cls(graph, FittedHead(rows, classes, width), embedded)


def read_bank(graph: Graph, train: Images, extraction: Extraction) -> Embedded:
    """Run the encoder on the training images that `bank_images` drew."""
    title = f"{graph.title}: training"
    outputs = graph.viewing(extraction).collect(graph.content, train.paths, title)
    return Embedded.of(outputs, train.labels[outputs.positions])


def bank_images(train: Images, limit: int = MAX_BANK) -> Images:
    """Draw a bank, evenly by class if there are labels. By name, so that more images change few."""
    lots = [zlib.crc32(os.fsencode(path.name)) for path in train.paths]
    order, labelled = np.argsort(lots, kind="stable"), (train.labels != UNLABELLED).any()
    drawn = order[evenly_by_class(train.labels[order], limit)] if labelled else order[:limit]
    chosen = np.sort(drawn)
    return Images([train.paths[at] for at in chosen], train.labels[chosen])


def evenly_by_class(labels: Array, limit: int = MAX_BANK) -> Array:
    """The places of up to `limit` labelled rows: a small class whole, a large one's first."""
    classes, counts = np.unique(labels[labels != UNLABELLED], return_counts=True)
    most = max((n for n in range(1, limit + 1) if np.minimum(counts, n).sum() <= limit), default=1)
    chosen = [np.flatnonzero(labels == label)[:most] for label in classes]
    return np.sort(np.concatenate(chosen))[:limit]
