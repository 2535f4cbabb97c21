"""Thresholds that keep a promise on new images: an accepted share, or a bound on the error."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy.stats import binom

from sircplus.arrays import Array
from sircplus.errors import UsageError

RISK = 0.05
_COVERAGES = np.arange(5, 101)
_FIXED_GRANTS = 0.1 * np.isin(_COVERAGES, (30, 50, 70, 90))
_MOST_MORE_DATA = 1000


class UnreachableTargetError(UsageError):
    """The validation data cannot support the target."""


def rows_needed(share: float) -> int:
    """The fewest rows from which `share_threshold` can promise this share."""
    return math.ceil(1 / (1 - Fraction(str(share)))) - 1


def share_threshold(confidences: Array, share: float, what: str = "images") -> float:
    """The ⌊(1 − share)(n + 1)⌋-th smallest value: a new one reaches it with probability ≥ share."""
    # In exact fractions: in floating point ⌊(1 − 0.9)·100⌋ is 9.
    rank = math.floor((1 - Fraction(str(share))) * (len(confidences) + 1))
    if rank < 1:
        most = 100 * len(confidences) // (len(confidences) + 1) / 100
        raise UnreachableTargetError(
            f"A threshold that accepts {100 * share:g}% needs at least {rows_needed(share)} {what} "
            f"in --val, and there are {len(confidences)}. Add images (a few hundred give a steady "
            f"threshold), or ask for at most {most:g}."
        )
    return float(np.partition(confidences, rank - 1)[rank - 1])


@dataclass(frozen=True)
class _Tally:
    """How many rows each candidate accepts, and how many of those are wrong."""

    accepted: Array
    errors: Array

    def p_values(self, max_error: float, more_data: float = 1) -> Array:
        errors, accepted = np.ceil(self.errors * more_data), np.floor(self.accepted * more_data)
        values: Array = binom.cdf(errors, accepted, max_error)
        return values


def guaranteed_threshold(
    confidence: Array,
    wrong: Array,
    held_out: Array,
    max_error: float,
    risk: float = RISK,
    *,
    advice: bool = True,
) -> float:
    """The threshold under which at most `max_error` of answers are wrong, but for that `risk`.

    Learn-then-Test (Angelopoulos et al.): each candidate threshold is the hypothesis "its error
    exceeds the bound", tested by an exact binomial test on the hold-out. The other rows propose the
    candidates, and the one most likely to pass. They are tested from strict to lenient. Most of the
    risk is granted at that likeliest one and the rest at four fixed places. A test that succeeds
    hands its share on to the next, and one that fails loses it. +∞ is always accepted, −∞ never.
    """
    proposers = confidence[~held_out & np.isfinite(confidence)]
    if not len(proposers):
        raise UnreachableTargetError("No validation image is left for a threshold to decide.")
    candidates = np.quantile(proposers, 1 - _COVERAGES / 100, method="lower")
    accepts = confidence >= candidates[:, None]
    guide, test = (
        _Tally((accepts & rows).sum(axis=1), (accepts & rows & wrong).sum(axis=1))
        for rows in (~held_out, held_out)
    )

    def last_to_pass(bound: float, more_data: float = 1) -> int | None:
        grants = _FIXED_GRANTS.copy()
        grants[guide.p_values(bound, more_data).argmin()] += 1 - _FIXED_GRANTS.sum()
        passed, level = None, 0.0
        for index, p_value in enumerate(test.p_values(bound, more_data)):
            level += risk * grants[index]
            if level and p_value <= level:
                passed = index
            else:
                level = 0.0
        return passed

    if (passed := last_to_pass(max_error)) is not None:
        return float(candidates[passed])

    message = (
        f"The data cannot guarantee an error of at most {100 * max_error:g}% among accepted "
        f"images: {held_out.sum():,} of the {len(held_out):,} validation images test it."
    )
    if not advice:
        raise UnreachableTargetError(message)
    bounds = (step / 1000 for step in range(math.ceil(1000 * max_error), 1000))
    if best := next((bound for bound in bounds if last_to_pass(bound) is not None), None):
        message += f" The best it supports is --max-error {best:g}."
    for factor in np.geomspace(1.1, _MOST_MORE_DATA, 80):
        if last_to_pass(max_error, factor) is not None:
            raise UnreachableTargetError(
                f"{message} At the error rates seen so far, it would take about "
                f"{math.ceil(len(held_out) * factor):,} validation images."
            )
    raise UnreachableTargetError(
        f"{message} More images are unlikely to help: the surest answers are wrong too often."
    )
