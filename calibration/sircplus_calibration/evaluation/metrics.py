"""Selective-classification metrics. Correctly classified ID images are the positive class.

Every metric reads a `Curve` along its last axis, so many bootstrap draws cost one call. A figure
that has no definition, such as an AUROC without negatives, is NaN here and null in the results.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sircplus.arrays import Array

ID = 0  # the set number of in-distribution images; OOD sets count from 1
_RECALL = 0.95 - 1e-12  # 19 of 20 must count as 95%, however the division rounds


@dataclass(frozen=True)
class Costs:
    """α is the ID share of traffic; an ID error costs β, and an answer to an OOD image 1 − β."""

    alpha: float
    beta: float


@dataclass(frozen=True)
class Accepted:
    """The shares of ID accepted and right, of ID accepted and wrong, and of OOD accepted."""

    right: Array
    wrong: Array
    ood: Array

    def coverage(self, costs: Costs) -> Array:
        share: Array = costs.alpha * (self.right + self.wrong) + (1 - costs.alpha) * self.ood
        return share

    def loss(self, costs: Costs) -> Array:
        """The mean cost of an image, answered or not."""
        alpha, beta = costs.alpha, costs.beta
        return alpha * beta * self.wrong + (1 - alpha) * (1 - beta) * self.ood

    def risk(self, costs: Costs) -> Array:
        """The mean cost of an answer."""
        return ratio(self.loss(costs), self.coverage(costs))


@dataclass(frozen=True)
class Curve(Accepted):
    """What is accepted as the threshold falls past each distinct confidence."""

    @cached_property
    def recall(self) -> Array:
        return ratio(self.right, self.right[..., -1:])

    def auroc(self, negatives: Array) -> Array:
        """Return the AUROC against `negatives`, which is `wrong` or `ood`."""
        return ratio(_trapezoids(self.recall, negatives), negatives[..., -1])

    def fpr_at_95(self, negatives: Array) -> Array:
        return ratio(self._at_95(negatives), negatives[..., -1])

    def risk_at_95(self, costs: Costs) -> Array:
        return Accepted(*map(self._at_95, (self.right, self.wrong, self.ood))).risk(costs)

    def aurr(self, costs: Costs) -> Array:
        return _steps(self._risks(costs), self.recall)

    def aurc(self, costs: Costs) -> Array:
        return _steps(self._risks(costs), self.coverage(costs))

    def augrc(self, costs: Costs) -> Array:
        return _trapezoids(self.loss(costs), self.coverage(costs))

    def _risks(self, costs: Costs) -> Array:
        """Return the risks, with 0 where a bootstrap draw has accepted nothing yet."""
        risks: Array = self.loss(costs) / np.maximum(self.coverage(costs), 1e-300)
        return risks

    @cached_property
    def _reaches_95(self) -> Array:
        first: Array = (self.recall >= _RECALL).argmax(axis=-1, keepdims=True)
        return first

    def _at_95(self, values: Array) -> Array:
        found = np.take_along_axis(values, self._reaches_95, axis=-1)[..., 0]
        return np.where(self.right[..., -1] > 0, found, np.nan)


class Sweep:
    """Images in falling order of one confidence. Equal confidences are accepted together."""

    def __init__(self, confidence: Array, correct: Array, sets: Array) -> None:
        self._order = np.argsort(-confidence, kind="stable")
        ordered = confidence[self._order]
        self._ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
        self._correct, self._sets = correct[self._order], sets[self._order]

    def curve(self, counts: Array | None = None) -> Curve:
        """Return the curve, or one for each bootstrap draw if `counts` weights the images."""
        weights = 1 if counts is None else np.take(counts, self._order, axis=-1)
        return Curve(*(self._accumulated(weights * share) for share in self._shares))

    def curve_against(self, ood_set: int) -> Curve:
        """Return the curve with one OOD set as the only OOD images."""
        member = self._sets == ood_set
        return Curve(*map(self._accumulated, (*self._shares[:2], member / member.sum())))

    @cached_property
    def _shares(self) -> tuple[Array, Array, Array]:
        return image_shares(self._correct, self._sets)

    def _accumulated(self, shares: Array) -> Array:
        return np.take(shares.cumsum(axis=-1), self._ends, axis=-1)


def image_shares(correct: Array, sets: Array) -> tuple[Array, Array, Array]:
    """Return what each image adds to the fields of `Accepted`. All OOD sets weigh the same."""
    sizes = np.bincount(sets)
    share, inside = 1 / sizes[sets], sets == ID
    ood_sets = max(1, int(np.count_nonzero(sizes[1:])))
    return share * (inside & correct), share * (inside & ~correct), share * ~inside / ood_sets


def ratio(part: Array, whole: Array) -> Array:
    """Divide, giving NaN for 0/0 without a warning."""
    with np.errstate(invalid="ignore"):
        return np.asarray(part / whole)


def _steps(heights: Array, positions: Array) -> Array:
    """The area under a curve that holds each height back to the position before, or to 0."""
    return np.asarray(np.vecdot(heights, np.diff(positions, prepend=0)))


def _trapezoids(heights: Array, positions: Array) -> Array:
    """The area under straight lines from the origin: the mean over all ways to break ties."""
    return _steps(heights - np.diff(heights, prepend=0) / 2, positions)
