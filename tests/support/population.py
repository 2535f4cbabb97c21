"""Validation sets drawn from a population in which the chance of every mistake is known."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from sircplus.bundle.manifest import Target
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant, StoredScores
from sircplus.decision import Rule
from sircplus.scores.recipe import Recipe
from sircplus_calibration.fitting.thresholds.guarantee import UnreachableTargetError
from sircplus_calibration.fitting.thresholds.operating_point import fit_operating_point
from sircplus_calibration.fitting.thresholds.rules import RuleFit

RECIPE = Recipe(primary="energy")


@dataclass(frozen=True)
class Population:
    """Log-odds of being right are linear in confidence, plus an offset for the predicted class.

    `noise` is the share of labels that are wrong whatever the confidence, which no logistic curve
    can follow. A wrong answer's true class is the next one.
    """

    level: float = 2.5
    offsets: tuple[float, ...] = (0, 0, 0, 0)
    noise: float = 0

    def images(self, random, count):
        """Their columns, and the true chance that each is right."""
        confidence, predicted = (
            random.normal(0, 2, count),
            random.integers(0, len(self.offsets), count),
        )
        chance = (1 - self.noise) * expit(
            self.level + confidence + np.take(self.offsets, predicted)
        )
        columns = {"confidence": confidence, "predicted": predicted, "penalty": np.zeros(count)}
        return columns, chance

    @cached_property
    def _many(self):
        return self.images(np.random.default_rng(0), 20_000)

    def calibration(self, random, count, unknown=None):
        """The stages and rows that `fit_operating_point` takes."""
        columns, chance = self.images(random, count)
        labels = (columns["predicted"] + (random.random(count) > chance)) % len(self.offsets)
        return as_calibration(columns, labels, unknown)

    def fit(self, random, count, target):
        return fit_operating_point(*self.calibration(random, count), target)

    def truth(self, rule):
        """The shares of all images that are rejected, and that are accepted and wrong."""
        columns, chance = self._many
        accepted = rule.decide([columns]).accepted
        return (~accepted).mean(), (accepted * (1 - chance)).mean()

    def guaranteed_errors(self, random, count, max_error, draws, by_class=True):
        """The true error among accepted images, for each draw in which a guarantee was granted."""
        target, errors = Target(kind="max_error", value=max_error, by_class=by_class), []
        for _ in range(draws):
            with suppress(UnreachableTargetError):
                rule = RuleFit(*self.calibration(random, count), target).rule(advice=False)
                rejected, wrong = self.truth(rule)
                errors.append(wrong / (1 - rejected))
        return np.array(errors)

    def cost(self, point, prices):
        return np.dot(self.truth(Rule.of(point)), [prices.review, prices.wrong])


def as_calibration(columns, labels, unknown=None, recipe=RECIPE):
    """Every other row is held out."""
    numbers = np.arange(len(labels))
    scores = StoredScores(columns, {}, {}, {} if unknown is None else {"confidence": unknown})
    rows = CalibrationRows(numbers, labels, numbers % 2 == 1, numbers[:0])
    return [ScoredVariant("fp32", recipe, scores)], rows
