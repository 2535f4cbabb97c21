"""The head on a frozen encoder: a kernel ridge regression, whose left-out scores need no refit."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.linalg

from sircplus.arrays import Array, Tensors, unit_rows
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.scores.opinion_scores import (
    OPINION_SCORES,
    VOTE,
    bank_cosines,
    kernel,
    opinion_scores,
)
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.scoring import join_tables

OUTLIER = UNLABELLED

_RIDGE = 0.1
_OUTLIER_TARGET = -0.25
_RARE = 0.5  # of the size of a typical row's class
_ROWS_PER_BATCH = 1024


@dataclass(frozen=True)
class Embedded:
    """Images as an encoder saw them: a hash of its pixels for each, and its embedding."""

    digests: Array
    rows: Array

    @classmethod
    def of(cls, outputs: Features) -> Self:
        """From the encoder's outputs."""
        return cls(outputs.digests, outputs.features)

    def __getitem__(self, selection: Array | slice) -> Self:
        return type(self)(self.digests[selection], self.rows[selection])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.append(self.digests, other.digests), np.vstack([self.rows, other.rows])
        )


@dataclass(frozen=True)
class OpinionHead:
    """`tensors` are served. `own_weights` turn a bank row's vote into its left-out vote."""

    tensors: Tensors
    own_weights: Array

    @classmethod
    def fit(cls, bank: Embedded, labels: Array, classes: int, width: Array | None = None) -> Self:
        """On one-hot labels. A row labelled `OUTLIER` counts against every class."""
        digests, first = np.unique(bank.digests, return_index=True)
        rows, labels = unit_rows(bank.rows[first]).astype(np.float32), labels[first]
        known = labels != OUTLIER
        if width is None:  # the mean of 1 − cosine over pairs of rows
            spread = 1 - np.square(rows[known].mean(axis=0)).sum()
            width = np.array([max(spread, 1e-3)], np.float32)
        gram = kernel(rows @ rows.T, width).astype(np.float64)
        gram[np.diag_indices(len(gram))] += _RIDGE
        inverse = scipy.linalg.inv(gram, overwrite_a=True)
        targets = np.where(known[:, None], labels[:, None] == np.arange(classes), _OUTLIER_TARGET)
        counts = np.bincount(labels[known], minlength=classes)
        tensors = {
            "digests": digests,
            "rows": rows,
            "labels": labels,
            "width": width,
            "coefficients": np.ascontiguousarray((inverse @ targets).T, np.float32),
            "covered": counts > 1,
            "lift": np.zeros((classes, len(OPINION_SCORES))),
        }
        return cls(tensors, 1 + _RIDGE - 1 / inverse.diagonal())._fair_to_rare_classes(counts)

    @property
    def covered(self) -> Array:
        """For each class, whether the bank has enough of it to give an opinion."""
        return self.tensors["covered"]

    @property
    def bank(self) -> Embedded:
        """In the order of the hashes."""
        return Embedded(self.tensors["digests"], self.tensors["rows"])

    def scores(self, images: Embedded, predicted: Array) -> ScoreTable:
        """As they are served; but an image of the bank is scored as if it had not been given."""
        starts = range(0, max(1, len(predicted)), _ROWS_PER_BATCH)
        parts = (slice(start, start + _ROWS_PER_BATCH) for start in starts)
        return join_tables([self._scores(images[part], predicted[part]) for part in parts])

    def own_answers(self, images: Embedded) -> Array:
        """The class that the head itself would predict for each image."""
        answers: Array = self.votes(images).argmax(axis=1)
        return answers

    def votes(self, images: Embedded) -> Array:
        """For every class, with an image of the bank left out."""
        votes = []
        for start in range(0, max(1, len(images.rows)), _ROWS_PER_BATCH):
            part = images[start : start + _ROWS_PER_BATCH]
            cosines, members, places = self._left_out_cosines(part)
            weights = kernel(cosines, self.tensors["width"])
            weights[members, places] = self.own_weights[places]
            votes.append(weights @ self.tensors["coefficients"].T)
        return np.vstack(votes)

    def without(self, classes: Array) -> Self:
        """Refitted as if the classes that this mask marks had never been seen."""
        labels = self.tensors["labels"]
        kept = (labels == OUTLIER) | ~classes[labels]
        return self.fit(self.bank[kept], labels[kept], len(classes), self.tensors["width"])

    def lifted(self, classes: Array, lift: Array) -> Self:
        """With this added to both scores of those classes."""
        lifts = self.tensors["lift"].copy()
        lifts[classes] = lift
        return replace(self, tensors=self.tensors | {"lift": lifts})

    def _scores(self, images: Embedded, predicted: Array) -> Tensors:
        cosines, members, places = self._left_out_cosines(images)
        scores, answers = opinion_scores(self.tensors, cosines, predicted), predicted[members]
        own = self.own_weights[places] * self.tensors["coefficients"][answers, places]
        scores[VOTE][members] += own * self.covered[answers]
        return scores

    def _left_out_cosines(self, images: Embedded) -> tuple[Array, Array, Array]:
        """Also which images are in the bank, and where."""
        cosines, digests = bank_cosines(self.tensors, images.rows), self.tensors["digests"]
        members = np.flatnonzero(np.isin(images.digests, digests))
        places = np.searchsorted(digests, images.digests[members])
        cosines[members, places] = -np.inf
        return cosines, members, places

    def _fair_to_rare_classes(self, counts: Array) -> Self:
        """A class with few rows has low, scattered scores for that alone.

        Raise them until their low side meets that of all rows, and by one standard error more.
        """
        labels = self.tensors["labels"]
        used = (labels != OUTLIER) & self.covered[labels]
        rare = np.flatnonzero(self.covered & (counts < _RARE * (counts @ counts) / counts.sum()))
        if not len(rare):
            return self
        scores = np.column_stack(list(self.scores(self.bank[used], labels[used]).values()))
        lifts = []
        for each in rare:
            theirs = scores[labels[used] == each]
            spread = np.maximum(theirs.std(axis=0), scores.std(axis=0))
            low = theirs.mean(axis=0) - spread * (1 + len(theirs) ** -0.5)
            lifts.append(np.maximum(scores.mean(axis=0) - scores.std(axis=0) - low, 0))
        return self.lifted(rare, np.array(lifts))
