"""The decision rule. Live answers, fitting, evaluation and the reports all apply this one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import OperatingPoint
from sircplus.chance import by_class


class Decisions(NamedTuple):
    """For each image: which stage answers, with what, and the threshold that applies to it.

    A `withheld` image is of a predicted class that is always reviewed.
    """

    stage: Array
    predicted: Array
    confidence: Array
    threshold: Array
    withheld: Array

    @property
    def accepted(self) -> Array:
        accepted: Array = (self.confidence >= self.threshold) & ~self.withheld
        return accepted


@dataclass(frozen=True)
class Rule:
    """Works on a stage's columns, of which it reads `confidence` and `predicted`."""

    threshold: float
    exit_confidence: float | None = None
    class_thresholds: dict[int, float] = field(default_factory=dict)
    always_review: tuple[int, ...] = ()

    @classmethod
    def of(cls, point: OperatingPoint) -> Self:
        """The rule that a bundle stores."""
        return cls(
            point.threshold, point.exit_confidence, point.class_thresholds, point.always_review
        )

    def exits_early(self, first: Tensors) -> Array:
        """Where a cascade's first stage answers."""
        lowest = np.inf if self.exit_confidence is None else self.exit_confidence
        return first["confidence"] >= lowest

    def decide_at(self, stage: int, columns: Tensors, *, last: bool) -> Decisions:
        """For images that this stage answers."""
        confidence, predicted = columns["confidence"], columns["predicted"]
        threshold = by_class(self.class_thresholds if last else {}, predicted, self.threshold)
        if not last and self.exit_confidence is not None:
            # On the last stage's scale: in order, and never below the threshold.
            confidence = threshold + (confidence - self.exit_confidence)
        stages = np.full(len(confidence), stage)
        withheld = (predicted[:, None] == self.always_review).any(axis=1)
        return Decisions(stages, predicted, confidence, threshold, withheld)

    def decide(self, stages: Sequence[Tensors]) -> Decisions:
        """For images that every stage has scored."""
        first = self.decide_at(0, stages[0], last=len(stages) == 1)
        last = self.decide_at(len(stages) - 1, stages[-1], last=True)
        early = self.exits_early(stages[0])
        return Decisions(*(np.where(early, *both) for both in zip(first, last, strict=True)))
