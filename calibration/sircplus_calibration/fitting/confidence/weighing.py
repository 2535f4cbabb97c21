"""How much a second opinion counts, judged on images that its head has not seen."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.scores.recipe import NEARNESS, OPINION_SCORES, VOTE, ScoreTable, Secondary
from sircplus_calibration.fitting.confidence.recipes import fit_secondary

# (μ − a)/σ. The vote counts for most images. Nearness knows nothing of mistakes, so it acts late.
_OFFSETS = {VOTE: -1.0, NEARNESS: 2.0}
# bσ, in standard deviations of the confidence without the second opinion.
_WEIGHTS = np.array([0.25, 0.5, 1, 2, 4])
# A share measured on this many images is believed by half.
_HALF_TRUST = 20
_MORE_MISTAKES = 0.04
# Nearly the best gain will do for a larger weight, which does more against real unknown classes.
_TOLERANCE = 0.03
_GAIN_TO_KEEP = 0.12
_STAKES = (0.1, 0.9)
_FAR_ABOVE = 40  # where softplus is its argument, in float64


class Accepted(NamedTuple):
    """Shares at about 95% recall."""

    mistakes: float
    unknown: float


@dataclass(frozen=True)
class Trial:
    """Tries weights on tables that have the opinion's scores, and the `confidence` without them.

    `unknown_stake` is the part of what should be refused that is unknown images.
    """

    right: ScoreTable
    wrong: ScoreTable
    unknown: ScoreTable
    unknown_stake: float = 0.5

    def accepted(self, weight: float) -> Accepted:
        """With the second opinion at that weight; without it at 0."""
        added = opinion_secondaries(self.right, weight) if weight else ()
        right, wrong, unknown = (informed(t, added) for t in (self.right, self.wrong, self.unknown))
        return accepted_shares(right, wrong, unknown)

    def gain(self, before: Accepted, after: Accepted) -> float:
        """The fall in both shares, weighed by what is at stake and by how well each is measured."""
        weights = self._trust * (1 - self.unknown_stake, self.unknown_stake)
        return float(np.subtract(before, after) @ weights / max(weights.sum(), 1e-9))

    def best_weight(self) -> float | None:
        """None if no weight gains enough to be worth its time, or to be told from chance."""
        before, gains = self.accepted(0), np.full(len(_WEIGHTS), -np.inf)
        for at, after in enumerate(map(self.accepted, _WEIGHTS)):
            if self._trust[0] * (after.mistakes - before.mistakes) <= _MORE_MISTAKES:
                gains[at] = self.gain(before, after)
        good = (gains > _GAIN_TO_KEEP) & (gains >= gains.max() - _TOLERANCE)
        return float(_WEIGHTS[good][-1]) if good.any() else None

    @property
    def _trust(self) -> Array:
        counts = np.array([len(table["confidence"]) for table in (self.wrong, self.unknown)])
        trust: Array = counts / (counts + _HALF_TRUST)
        return trust


def opinion_secondaries(right: Tensors, weight: float) -> tuple[Secondary, ...]:
    """Fit the opinion's scores on correctly classified images, leaving out a constant one."""
    slope = weight * max(float(right["confidence"].std()), 1e-6)
    fitted = (fit_secondary(n, right[n], _OFFSETS[n], slope) for n in OPINION_SCORES)
    return tuple(
        each.model_copy(update={"measures": "agreement"}) if each.name == VOTE else each
        for each in filter(None, fitted)
    )


def informed(table: Tensors, added: tuple[Secondary, ...]) -> Array:
    """The table's confidence, less those penalties."""
    return table["confidence"] - sum(each.penalty(table[each.name]) for each in added)


def accepted_shares(right: Array, wrong: Array, unknown: Array) -> Accepted:
    """The shares of mistakes and of OOD images that pass, as a mean over 93–97% recall."""
    thresholds = np.quantile(right, np.linspace(0.03, 0.07, 9))[:, None]
    return Accepted(*(float((c >= thresholds).mean()) if len(c) else 0.0 for c in (wrong, unknown)))


def unknown_stake(unknown_share: float | None, error_rate: float) -> float:
    """Equal stakes, unless a cost target says how much of the traffic is unknown."""
    if unknown_share is None:
        return 0.5
    refusable = unknown_share + (1 - unknown_share) * error_rate
    return float(np.clip(unknown_share / max(refusable, 1e-9), *_STAKES))


def neutral_lift(right: Tensors, weight: float) -> Array:
    """The scores for a class that the head does not cover.

    Their penalty equals the amount by which the opinion moves the threshold, so that class's
    answers are decided as they would be without a second opinion.
    """
    added = opinion_secondaries(right, weight)
    before, after = np.quantile([right["confidence"], informed(right, added)], 0.05, axis=1).T
    share = np.clip((before - after) / len(added), 1e-9, None)
    exponent = share if share > _FAR_ABOVE else np.log(np.expm1(share))
    lift = {each.name: each.a - exponent / each.b for each in added}
    return np.array([lift.get(name, 0) for name in OPINION_SCORES])
