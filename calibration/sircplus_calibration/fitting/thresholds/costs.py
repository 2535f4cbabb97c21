"""What answers cost, and the thresholds that make that least."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import betaincinv, logit

from sircplus.arrays import Array
from sircplus.bundle.chance_fit import Evidence, fit_chance
from sircplus.bundle.manifest import Prices, Rate, Target
from sircplus.chance import Chance, by_class

_FOLDS = 5
# Until a class has been said wrongly about this often, what it hides is guessed from the shares.
_CONFUSION_PRIOR = 4
_TINY = 1e-9


def mistake_costs(prices: Prices, predicted: Array, labels: Array) -> Array:
    """If each answer were wrong. Where costs for saying and for missing both apply, the larger."""
    special = np.fmax(
        by_class(prices.saying, predicted, np.nan), by_class(prices.missing, labels, np.nan)
    )
    return np.where(np.isnan(special), prices.wrong, special)


def image_costs(prices: Prices, accepted: Array, predicted: Array, labels: Array) -> Array:
    """A review is taken to end in the right answer. An image of no class has a negative label."""
    mistakes = mistake_costs(prices, predicted, labels) * (predicted != labels)
    return np.where(accepted, mistakes, prices.review)


def cost_thresholds(
    evidence: Evidence, used: Array, target: Target, class_count: int
) -> tuple[float, dict[int, float]]:
    """Accept where a mistake's cost times its chance is below a review's."""
    assert target.prices
    chance = fit_chance(evidence, used, classes=target.by_class)
    stakes = _stakes(evidence.rows(used), target.prices, class_count)
    needed = 1 - target.prices.review / np.maximum(stakes, _TINY)
    log_odds = logit(np.append(needed, target.value).clip(_TINY, 1 - _TINY))
    return thresholds_at(chance, log_odds)


def thresholds_at(chance: Chance, log_odds: Array) -> tuple[float, dict[int, float]]:
    """From the log-odds that each class needs, and last those for a class like any other: the
    common threshold, and those of the classes that differ from it."""
    *own, common = chance.confidence_for(log_odds, np.arange(len(log_odds))).tolist()
    return common, {index: value for index, value in enumerate(own) if value != common}


def folds(count: int) -> Iterator[Array]:
    """Masks of held-out rows. Rows are in the order of their hashes, which is random."""
    return (np.arange(count) % _FOLDS == fold for fold in range(min(_FOLDS, count)))


def mean_cost(costs: Array, prices: Prices, weights: Array | None = None, count: int = 0) -> Rate:
    """With a 95% interval that allows for mistakes too rare to have been seen.

    Its ends are those of the Bayesian bootstrap with one more image, of the highest cost or of
    none (Gaffke's bound), each by a Beta of the same two moments. For two possible costs this is
    Clopper and Pearson's interval. Weighted rows are worth `count` images.
    """
    count, scaled = count or len(costs), costs / prices.highest
    mean, square = (float(np.average(scaled**power, weights=weights)) for power in (1, 2))

    def end(extra: float, level: float) -> float:
        centre, second = ((count * moment + extra) / (count + 1) for moment in (mean, square))
        variance = (second - centre**2) / (count + 2)
        if variance < _TINY**2:
            return centre
        size = centre * (1 - centre) / variance - 1
        return float(betaincinv(centre * size, (1 - centre) * size, level))

    value, low, high = (prices.highest * each for each in (mean, end(0, 0.025), end(1, 0.975)))
    return Rate(value=value, low=min(low, value), high=max(high, value))


def mixed(parts: Sequence[Rate], shares: Sequence[float]) -> Rate:
    """A weighted sum of independent figures. Distances to the ends add in squares."""
    values, lows, highs = np.array([[p.value, p.low, p.high] for p in parts]).T * shares
    value = float(values.sum())
    below, above = (float(np.linalg.norm(ends - values)) for ends in (lows, highs))
    return Rate(value=value, low=value - below, high=value + above)


def _stakes(evidence: Evidence, prices: Prices, class_count: int) -> Array:
    """What a wrong answer costs on average, for each class that may be said."""
    classes, wrong = np.arange(class_count), ~evidence.right
    plain = by_class(prices.saying, classes, prices.wrong)
    said_wrongly = np.bincount(evidence.predicted[wrong], minlength=class_count)
    images = np.bincount(evidence.labels, minlength=class_count) + 1
    known = (wrong.sum() + 1) / (wrong.sum() + 1 + evidence.unknown.sum())
    stakes = plain.copy()
    for missed in prices.missing:
        hidden = evidence.predicted[wrong & (evidence.labels == missed)]
        prior = _CONFUSION_PRIOR * images[missed] / (images.sum() - images)
        share = (np.bincount(hidden, minlength=class_count) + prior) * (classes != missed)
        extra = mistake_costs(prices, classes, np.full(class_count, missed)) - plain
        stakes += known * extra * share / (said_wrongly + _CONFUSION_PRIOR)
    return stakes
