"""Shares of all traffic, from the labels of a sample of it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Rate
from sircplus.review.folder import StoredImage
from sircplus.review.layout import Missed

_Z = 1.959964
_LABELS_PER_PERIOD, _MOST_PERIODS = 10, 20
# In random order, one run in a thousand leaves a gap this many times the usual one at the end.
_LONGEST_GAP = 7
_MOST_LABELS = 100_000
_BETS = 0.75 / 2.0 ** np.arange(12)

Trait = Callable[[StoredImage], bool]


def is_wrong(image: StoredImage) -> bool:
    """Whether its label differs from its prediction, as "none of the classes" always does."""
    return image.label is not None and image.label.name != image.predicted


def is_unknown(image: StoredImage) -> bool:
    """Whether its label is none of the classes."""
    return image.label is not None and image.label.name is None


@dataclass(frozen=True)
class Sample:
    """The reviewed images, and how many answers each stands for.

    No label stands for the `unseen` answers: the folder missed them, or nobody has labelled their
    period.
    """

    images: list[StoredImage]
    weights: Array
    unseen: float

    @classmethod
    def of(cls, stored: Iterable[StoredImage], missed: Iterable[Missed] = ()) -> Self:
        """Weight the reviewed images among `stored`, which is sorted by time."""
        groups = defaultdict(list)
        for image in stored:
            groups[image.bundle_id, image.decision].append(image)
        images, weights, unseen = [], [np.zeros(0)], sum(gap.answers for gap in missed)
        for group in groups.values():
            reviewed = [place for place, image in enumerate(group) if image.reviewed]
            spread, left = _spread_weights(np.array([i.weight for i in group]), np.array(reviewed))
            images += [group[place] for place in reviewed]
            weights.append(spread)
            unseen += left
        return cls(images, np.concatenate(weights), unseen)

    @property
    def answers(self) -> float:
        """The estimated number of answers in all."""
        return float(self.weights.sum()) + self.unseen

    @property
    def unseen_share(self) -> float:
        return self.unseen / self.answers if self.unseen else 0.0

    def share_seen(self, trait: Trait) -> Rate | None:
        """Hájek's estimate among the answers that the labels stand for. None without labels."""
        return _wilson(*self._estimate(trait)) if self.images else None

    def share(self, trait: Trait) -> Rate | None:
        """The trait's share of all answers. The interval lets none or all unseen ones have it."""
        if (seen := self.share_seen(trait)) is None:
            return None
        rest = 1 - self.unseen_share
        return Rate(value=seen.value, low=rest * seen.low, high=1 - rest * (1 - seen.high))

    def labels_to_settle(self, trait: Trait, limit: float) -> int | None:
        """How many more would put `share_seen` on one side of the limit, if its value stays.

        None if there is no value yet, or it is too near the limit.
        """
        if not self.images:
            return None
        value, size = self._estimate(trait)
        count = have = len(self.images)
        while count <= have + _MOST_LABELS:
            rate = _wilson(value, size * count / have)
            if not rate.low <= limit < rate.high:
                return count - have
            count = math.ceil(1.02 * count)
        return None

    def _estimate(self, trait: Trait) -> tuple[float, float]:
        """The weighted share, and the effective sample size."""
        shares = self.weights / self.weights.sum()
        has = np.array([trait(image) for image in self.images])
        value, size = min(float(shares @ has), 1.0), 1 / float(shares @ shares)
        if has.any() and not has.all():  # it is less precise if the heavy images have the trait
            size = min(size, value * (1 - value) / float(np.sum((shares * (has - value)) ** 2)))
        return value, size


def expected_error(images: Sequence[StoredImage]) -> float | None:
    """The mean of 1 − `chance_right`. It needs no labels, and is blind to new classes."""
    rows = [(1 - i.chance_right, i.weight) for i in images if i.chance_right is not None]
    if not rows:
        return None
    errors, weights = np.array(rows).T
    return float(np.average(errors, weights=weights))


def error_floor(images: Sequence[StoredImage]) -> float:
    """A lower bound on the error that holds with 95% confidence however often it is computed.

    To rule out an error of p, bet on each label being wrong at the odds of p. If the error never
    exceeds p, a stake grows twentyfold in at most 5% of histories (Ville's inequality). The stake
    is split over sizes of bet, and over the days from which to bet, so that a long good past
    cannot hide a bad present. `images` is in the order of time.
    """
    if not (reviewed := [image for image in images if image.reviewed]):
        return 0.0
    days = {day: n for n, day in enumerate(dict.fromkeys(i.prediction_id[:8] for i in images))}
    rows = [(days[i.prediction_id[:8]], i.weight, is_wrong(i)) for i in reviewed]
    kinds, counts = np.unique(rows, axis=0, return_counts=True)
    day, weight, wrong = kinds.T
    bets = np.outer(weight / max(image.weight for image in images), _BETS)
    starts = np.arange(len(days))
    log_stakes = -np.log((starts + 1) * (starts + 2) * len(_BETS))[:, None]

    def is_ruled_out(error: float) -> bool:
        gains = np.zeros((len(days), len(_BETS)))
        returns = np.log1p(bets * (wrong[:, None] / error - 1))
        np.add.at(gains, day.astype(int), counts[:, None] * returns)
        since = np.cumsum(gains[::-1], axis=0)[::-1]
        return bool(np.logaddexp.reduce(since + log_stakes, axis=None) >= math.log(20))

    low, high = 0.0, 1.0
    for _ in range(17):
        middle = (low + high) / 2
        low, high = (middle, high) if is_ruled_out(middle) else (low, middle)
    return low


def _spread_weights(weights: Array, reviewed: Array) -> tuple[Array, float]:
    """New weights for the images at the places `reviewed`, and the weight that is left over.

    Older images have had longer to be labelled, and the error drifts. So the images are cut into
    periods of equal traffic, and a period's labels stand for that period alone.
    """
    if not len(reviewed):
        return np.zeros(0), float(weights.sum())
    end, newer = reviewed[-1] + 1, 0.0
    if len(weights) - end > _LONGEST_GAP * end / len(reviewed):  # stored since the last labelling
        weights, newer = weights[:end], weights[end:].sum()
    count = min(max(len(reviewed) // _LABELS_PER_PERIOD, 1), _MOST_PERIODS)
    period = (count * (np.cumsum(weights) - weights / 2) / weights.sum()).astype(int)
    traffic = np.bincount(period, weights, count)
    labelled = np.bincount(period[reviewed], weights[reviewed], count)
    spread = weights[reviewed] * traffic[period[reviewed]] / labelled[period[reviewed]]
    return spread, float(newer + traffic[labelled == 0].sum())


def _wilson(value: float, size: float) -> Rate:
    """Wilson's interval, with the continuity correction, without which rare events undercover."""

    def end(side: int) -> float:
        share = value + side / (2 * size)
        if not 0 < share < 1:
            return float(side > 0)
        margin = _Z * math.sqrt(share * (1 - share) / size + (_Z / (2 * size)) ** 2)
        return (share + _Z**2 / (2 * size) + side * margin) / (1 + _Z**2 / size)

    return Rate(value=value, low=end(-1), high=end(1))
