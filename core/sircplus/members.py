"""The two kinds of member, which turn a graph's outputs into columns of scores.

Serving, evaluation and calibration all score through this module.
"""

from collections.abc import Callable, Iterable

import numpy as np

from sircplus.arrays import Array, Statistics, Tensors, unit_rows
from sircplus.backends.base import Backend, Outputs
from sircplus.parallel import threaded_map
from sircplus.scores import SCORES, Batch, Parameters
from sircplus.scores.recipe import OPINION_SCORES, Recipe, ScoreTable

_ROWS_PER_BATCH = 512


class Classifier:
    """Scores a network's logits and features against the statistics of its training images."""

    def __init__(self, statistics: Statistics, parameters: Parameters, backend: Backend) -> None:
        self._statistics, self._parameters = statistics, parameters
        self._algebra, self._threads = backend.algebra(statistics), backend.threads

    def batch(self, outputs: Outputs) -> Batch:
        """Scores for a few images, each computed when it is first read."""
        return Batch(*outputs, self._statistics, self._algebra, self._parameters)

    def scores(self, outputs: Outputs, names: Iterable[str]) -> ScoreTable:
        """For any number of images: the named scores, their log gaps if any, and `predicted`."""
        names = list(dict.fromkeys(names))
        bounded = [name for name in names if SCORES[name].upper_bound is not None]

        def score(rows: slice) -> Tensors:
            batch = self.batch(outputs.rows(rows))
            gaps = {f"log_gap.{name}": batch.log_gap(name) for name in bounded}
            return {name: batch[name] for name in names} | gaps

        table = in_batches(score, len(outputs.logits), threads=self._threads)
        return ScoreTable(table | {"predicted": outputs.predicted})


class KernelHead:
    """A kernel ridge regression from unit features to the classes, over a bank of images."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def similarities(self, features: Array) -> tuple[Array, Array]:
        """Each image's cosines to the bank's rows, and the kernel's weights for them."""
        cosines = unit_rows(features) @ self.tensors["rows"].T
        return cosines, kernel(cosines, self.tensors["width"])

    def scores(self, cosines: Array, weights: Array, predicted: Array) -> Tensors:
        """The vote for each predicted class, and the cosine to that class's nearest row.

        `lift` makes up for what a class loses by being rare. A class that is not `covered` has too
        few rows to say anything, so its scores are its `lift` alone.
        """
        head = self.tensors
        vote = np.vecdot(weights, head["coefficients"][predicted], dtype=np.float64)
        nearness = cosines.max(axis=1, where=head["labels"] == predicted[:, None], initial=-1)
        scores = np.array([vote, nearness]) * head["covered"][predicted] + head["lift"][predicted].T
        return dict(zip(OPINION_SCORES, scores, strict=True))


def kernel(cosines: Array, width: Array) -> Array:
    """exp((cosine − 1) / width)"""
    weights: Array = np.exp((cosines - 1) / width)
    return weights


def combine(recipe: Recipe, classifier: Tensors, opinion: Tensors) -> ScoreTable:
    """Join the members' columns into `predicted` and `confidence`, which the rule decides on.

    The prediction is the classifier's. A second opinion's head only lowers the confidence.
    """
    return recipe.reapply(classifier | opinion)


def in_batches(
    columns: Callable[[slice], Tensors], count: int, size: int = _ROWS_PER_BATCH, threads: int = 1
) -> ScoreTable:
    """The columns of `count` rows, computed `size` rows at a time to bound memory."""
    first = columns(slice(size))  # alone, since it loads what the others share
    others = (slice(start, start + size) for start in range(size, count, size))
    return ScoreTable.join([first, *threaded_map(columns, others, threads)])
