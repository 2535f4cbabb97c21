"""One graph's pass over --train, and what is kept of each image."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from sircplus.arrays import Array, Columns
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus_calibration.execution import sketches
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.sums import TrainingSums
from sircplus_calibration.inputs import Images

_TOP = 5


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
