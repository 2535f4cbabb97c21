"""Fitting `Chance` to a bundle's stored scores.

The curve's knots are quantiles of confidence. Its prior is a logistic regression on the logit of
the rank, so a score's scale does not matter, and a few hundred images bend it only a little.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sircplus.arrays import Array, Columns
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant
from sircplus.chance import KNOWN_SHARE, Chance, sigmoid

_KNOTS = np.array([0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99])
# The prior: of the log-odds at the median, and of the logarithm of each segment's slope.
_LEVEL, _LEVEL_SPREAD = 2.5, 2.5
_SLOPE_SPREAD, _BEND_SPREAD, _BEND_WIDTH = 0.5, 0.4, 2.0
_CLASS_SPREADS = np.geomspace(0.2, 2, 12)
# In log-likelihood. Classes that do not differ pass this about once in 40 times.
_CLASS_EVIDENCE = 2.0
_FIRST_TAIL_SHARE, _SHORTEST_FADE = 0.9, 0.5
# Without examples, an unknown image's rank among the known ones is taken to be Beta(0.45, 1.5),
# as was measured for unseen classes from the same camera. Beside examples, that counts as five.
_UNKNOWN_RANKS = 0.45, 1.5
ASSUMED_UNKNOWNS = 5


@dataclass(frozen=True)
class Evidence(Columns):
    """One stage's answers to validation images.

    Each also stands for `unknown` images of no class that are as confident, in units of one image.
    """

    confidence: Array
    predicted: Array
    unfamiliarity: Array
    labels: Array
    unknown: Array

    @classmethod
    def of(cls, stage: ScoredVariant, rows: CalibrationRows, unknown_share: float = 0) -> Self:
        """With unknown images at their share of traffic."""
        columns = stage.scores.validation
        confidence = columns["confidence"]
        examples = stage.scores.unknown.get("confidence", np.empty(0))
        count = len(confidence) * unknown_share / (1 - unknown_share)
        return cls(
            confidence.astype(float),
            columns["predicted"],
            stage.recipe.unfamiliarity(columns),
            rows.labels,
            count * _where_unknowns_fall(confidence, examples),
        )

    @property
    def right(self) -> Array:
        right: Array = self.predicted == self.labels
        return right


def fit_chances(
    stages: Sequence[ScoredVariant],
    rows: CalibrationRows,
    exit_confidence: float | None,
    unknown_share: float = 0,
) -> tuple[Chance, ...] | None:
    """One for each stage; None without labels. The last is fitted on the images that reach it."""
    if not rows.labelled:
        return None
    *first, last = (Evidence.of(stage, rows, unknown_share) for stage in stages)
    reaching = None if exit_confidence is None else first[0].confidence < exit_confidence
    return *map(fit_chance, first), fit_chance(last, reaching)


def fit_chance(every: Evidence, used: Array | None = None, *, classes: bool = True) -> Chance:
    """On the `used` rows, if any. With `classes`, predicted classes that differ get offsets."""
    evidence = every.rows(used) if used is not None and used.any() else every
    right, count = evidence.right, len(evidence.labels)
    chance = _fit_curve(evidence, np.ones(count), np.zeros(count))
    offsets, unseen = np.zeros(0), np.zeros(count)
    if classes:
        pooled = chance.log_odds_of(evidence.confidence, evidence.predicted)
        offsets, unseen = _class_offsets(pooled, right, evidence.predicted)
    if evidence.unknown.any():
        # A class's record says nothing of the part of its wrong answers that is to unknown images.
        known = (~right).sum() / ((~right).sum() + evidence.unknown.sum())
        offsets, unseen = (-np.log(known * np.exp(-o) + 1 - known) for o in (offsets, unseen))
    if len(offsets) or evidence.unknown.any():
        chance = _fit_curve(evidence, 1 + evidence.unknown, unseen)

    # Known images are taken to thin out beyond the limit as quickly as they do before it.
    start, limit = np.quantile(every.unfamiliarity, [_FIRST_TAIL_SHARE, KNOWN_SHARE])
    thinning = np.log((1 - _FIRST_TAIL_SHARE) / (1 - KNOWN_SHARE))
    scale = max(float((limit - start) / thinning), _SHORTEST_FADE)
    seen = np.unique(evidence.predicted).tolist() if len(offsets) else []
    return chance.model_copy(
        update={
            "class_offsets": {index: float(offsets[index]) for index in seen},
            "fades_from": float(limit) + scale,
            "fades_over": scale,
        }
    )


def _fit_curve(evidence: Evidence, images: Array, offsets: Array) -> Chance:
    """The posterior's mode, by Fisher scoring. Each row counts as `images`, at most one right."""
    knots, usual_rises = _knots(evidence.confidence)
    segments = len(usual_rises)
    # How much of each segment lies between the middle knot and each image, and each knot.
    climbed = (evidence.confidence[:, None] - knots[:-1]) / np.diff(knots)
    middle = np.arange(segments) < segments // 2
    climbed = climbed.clip([-np.inf, *[0] * (segments - 1)], [*[1] * (segments - 1), np.inf])
    climbed = climbed.clip(-100, 100) - middle

    apart = np.subtract.outer(*[np.arange(segments)] * 2) / _BEND_WIDTH
    covariance = np.diag([_LEVEL_SPREAD**2, *[0.01] * segments])
    covariance[1:, 1:] += _SLOPE_SPREAD**2 + _BEND_SPREAD**2 * np.exp(-(apart**2) / 2)
    precision, prior = np.linalg.inv(covariance), np.array([_LEVEL, *np.log(usual_rises)])
    fitted, right = prior.copy(), evidence.right
    for _ in range(100):
        gradients = np.column_stack([np.ones(len(right)), climbed * np.exp(fitted[1:])])
        chance = sigmoid(fitted[0] + gradients[:, 1:].sum(axis=1) + offsets)
        information = gradients.T * (images * chance * (1 - chance)) @ gradients + precision
        pull = gradients.T @ (right - images * chance) - precision @ (fitted - prior)
        step = np.linalg.solve(information, pull)
        fitted += step / (1 + np.abs(step).max())
        if np.abs(step).max() < 1e-4:
            break
    heights = np.append(0, np.exp(fitted[1:]).cumsum())
    log_odds = fitted[0] + heights - heights[segments // 2]
    return Chance(confidences=tuple(knots.tolist()), log_odds=tuple(log_odds.tolist()))


def _knots(confidence: Array) -> tuple[Array, Array]:
    """Distinct confidences, and the prior's rise in log-odds between them."""
    knots, first = np.unique(np.quantile(confidence, _KNOTS), return_index=True)
    if len(knots) == 1:
        return np.array([knots[0] - max(1, abs(knots[0])), knots[0]]), np.ones(1)
    return knots, np.diff(np.log(_KNOTS / (1 - _KNOTS))[first])


def _class_offsets(log_odds: Array, right: Array, predicted: Array) -> tuple[Array, Array]:
    """Random intercepts: by class, and for each row as if it had been left out.

    Their spread is estimated too. A class with few rows stays near 0, and so is pooled with the
    rest. There are none at all unless the classes clearly differ.
    """

    def sums(offsets: Array) -> tuple[Array, Array, Array]:
        chance = sigmoid(log_odds + offsets[predicted])
        surprise = right - chance
        pull, information = (np.bincount(predicted, w) for w in (surprise, chance * (1 - chance)))
        return surprise, pull, information

    def mode(spread: float) -> tuple[float, Array, Array]:
        offsets = np.zeros(predicted.max() + 1)
        for _ in range(8):
            _, pull, information = sums(offsets)
            variance = 1 / (information + spread**-2)
            offsets += (variance * (pull - offsets / spread**2)).clip(-1, 1)
        laplace = np.log(variance / spread**2).sum() / 2 - (offsets**2).sum() / spread**2 / 2
        return likelihood(offsets[predicted]) + laplace, offsets, variance

    def likelihood(shifts: Array | float) -> float:
        return -float(np.logaddexp(0, np.where(right, -1, 1) * (log_odds + shifts)).sum())

    modes = {float(spread): mode(spread) for spread in _CLASS_SPREADS}
    spread = max(modes, key=lambda each: modes[each][0])
    evidence, offsets, variance = modes[spread]
    if evidence - likelihood(0) < _CLASS_EVIDENCE:
        return np.zeros(0), np.zeros(len(right))
    left_out = sums(offsets)[0] * variance[predicted]
    # Doubt about an offset raises the expected odds of a mistake, most for a class without rows.
    offsets = offsets + (spread**2 - variance) / 2
    return offsets, offsets[predicted] - left_out


def _where_unknowns_fall(confidence: Array, examples: Array) -> Array:
    """The share of unknown images that is about as confident as each row."""
    order, count = np.argsort(confidence, kind="stable"), len(confidence)
    low, high = _UNKNOWN_RANKS
    edges = np.linspace(0, 1, count + 1)
    assumed = np.diff(edges**low) * (1 - (edges[1:] + edges[:-1]) / 2) ** (high - 1)
    ranks = np.searchsorted(confidence[order], examples).clip(max=count - 1)
    weights = ASSUMED_UNKNOWNS * assumed / assumed.sum() + np.bincount(ranks, minlength=count)
    shares = np.empty(count)
    shares[order] = weights / weights.sum()
    return shares
