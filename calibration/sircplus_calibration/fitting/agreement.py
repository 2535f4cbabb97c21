"""How far two graphs of one model differ, image by image. None of it needs labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from sircplus.arrays import Array
from sircplus_calibration.execution.extraction import Features

MAX_LOSS = 0.01
_LEADING = 5
# A sound variant meets several checks, each of which should fail it far less than once in 100.
_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class Leaders:
    """Each image's likeliest classes, best first, and their probabilities."""

    digests: Array
    classes: Array
    chances: Array

    @classmethod
    def of(cls, rows: Features) -> Self:
        """Small enough to keep for millions of images."""
        count = min(_LEADING, rows.logits.shape[1])
        classes = np.argpartition(-rows.logits, np.arange(count), axis=1)[:, :count].copy()
        return cls(rows.digests, classes, np.take_along_axis(softmax(rows.logits, 1), classes, 1))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The rows of each, one after another."""
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    def rows(self, selection: Array | slice) -> Self:
        """Some of the images."""
        return type(self)(*(column[selection] for column in vars(self).values()))

    def regret(self, other: Self) -> Array:
        """For each image of both, the accuracy that the other's answer loses by these chances.

        A changed answer between two classes that were nearly tied thus costs nearly nothing.
        """
        _, mine, theirs = np.intersect1d(self.digests, other.digests, return_indices=True)
        chosen = self.classes[mine] == other.classes[theirs, :1]
        regret: Array = self.chances[mine, 0] - (self.chances[mine] * chosen).sum(axis=1)
        return regret

    def drift(self, logits: Array) -> float:
        """The mean squared change of the probabilities: about the regret, but far less noisy."""
        theirs = np.take_along_axis(softmax(logits, axis=1), self.classes, axis=1)
        return float(np.square(theirs - self.chances).sum(axis=1).mean())


def is_harm(losses: Array, limit: float = MAX_LOSS) -> bool:
    """Whether the images' mean loss is over the limit, and over half of it beyond doubt."""
    doubt = _STANDARD_ERRORS * losses.std() / np.sqrt(len(losses))
    return bool(losses.mean() > max(limit, limit / 2 + doubt))
