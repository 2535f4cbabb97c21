"""The decision rule. Live answers, fitting, evaluation and the reports all apply this one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import OperatingPoint


class Decisions(NamedTuple):
    """For each image: which stage answers, with what, and the threshold that applies to it."""

    stage: Array
    predicted: Array
    confidence: Array
    threshold: Array

    @property
    def accepted(self) -> Array:
        return self.confidence >= self.threshold


@dataclass(frozen=True)
class Rule:
    """Works on a stage's columns, of which it reads `confidence` and `predicted`."""

    threshold: float
    exit_confidence: float | None = None

    @classmethod
    def of(cls, point: OperatingPoint) -> Self:
        """The rule that a bundle stores."""
        return cls(point.threshold, point.exit_confidence)

    def exits_early(self, first: Tensors) -> Array:
        """Where a cascade's first stage answers."""
        lowest = np.inf if self.exit_confidence is None else self.exit_confidence
        return first["confidence"] >= lowest

    def decide_at(self, stage: int, columns: Tensors, *, last: bool) -> Decisions:
        """For images that this stage answers."""
        confidence = columns["confidence"]
        threshold = np.full(len(confidence), self.threshold)
        if not last and self.exit_confidence is not None:
            # On the last stage's scale: in order, and never rejected.
            confidence = threshold + (confidence - self.exit_confidence)
        stages = np.full(len(confidence), stage)
        return Decisions(stages, columns["predicted"], confidence, threshold)

    def decide(self, stages: Sequence[Tensors]) -> Decisions:
        """For images that every stage has scored."""
        first = self.decide_at(0, stages[0], last=len(stages) == 1)
        last = self.decide_at(len(stages) - 1, stages[-1], last=True)
        early = self.exits_early(stages[0])
        return Decisions(*(np.where(early, *both) for both in zip(first, last, strict=True)))


def before_threshold(stages: Sequence[Tensors], exit_confidence: float | None) -> Decisions:
    """What a threshold is fitted on. An early exit passes any, so its confidence is infinite."""
    return Rule(np.inf, exit_confidence).decide(stages)
