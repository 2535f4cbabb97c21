"""A threshold under which the error among accepted images is at most E, with 95% confidence.

Learn-then-Test (Angelopoulos et al.): each candidate threshold is the hypothesis "its error
exceeds E", tested by an exact binomial test. The candidates are tested from strict to lenient.
A fifth of the 5% is granted at each of five places; a test that succeeds hands its share on to
the next, and one that fails loses it. This keeps the chance of any false success within 5%.
"""

import math

import numpy as np
from scipy.stats import binom

from sircplus.arrays import Array
from sircplus_calibration.fitting.thresholds import UnreachableTargetError

RISK = 0.05
_COVERAGES = np.arange(10, 101)
_GRANTS = np.isin(_COVERAGES, (10, 30, 50, 70, 90)) / 5
_MOST_MORE_DATA = 1000


def candidate_thresholds(confidences: Array) -> Array:
    """Strict to lenient. They must come from other rows than those that test them."""
    candidates: Array = np.quantile(confidences, 1 - _COVERAGES / 100, method="lower")
    return candidates


def guaranteed_threshold(
    candidates: Array, confidences: Array, wrong: Array, max_error: float, risk: float = RISK
) -> float:
    """The most lenient candidate that passes."""
    accepts = confidences >= candidates[:, None]
    accepted, errors = accepts.sum(axis=1), (accepts & wrong).sum(axis=1)
    passed = _last_to_pass(accepted, errors, max_error, risk)
    if passed is None:
        raise UnreachableTargetError(_refusal(accepted, errors, max_error, risk, len(wrong)))
    return float(candidates[passed])


def _last_to_pass(accepted: Array, errors: Array, max_error: float, risk: float) -> int | None:
    passed, level = None, 0.0
    for index, p_value in enumerate(binom.cdf(errors, accepted, max_error)):
        level += risk * _GRANTS[index]
        if level and p_value <= level:
            passed = index
        else:
            level = 0.0
    return passed


def _refusal(accepted: Array, errors: Array, max_error: float, risk: float, rows: int) -> str:
    def passes(bound: float, more_data: float = 1) -> bool:
        scaled = np.floor(accepted * more_data), np.ceil(errors * more_data)
        return _last_to_pass(*scaled, bound, risk) is not None

    message = (
        f"The data cannot guarantee an error of at most {100 * max_error:g}% among accepted "
        f"images, with the {rows:,} validation images that are reserved for this test."
    )
    bounds = (step / 1000 for step in range(math.ceil(1000 * max_error), 1000))
    if best := next(filter(passes, bounds), None):
        message += f" The best it supports is --max-error {best:g}."
    for factor in np.geomspace(1.1, _MOST_MORE_DATA, 80):
        if passes(max_error, factor):
            return message + (
                f" At the error rates seen so far, it would take about {factor:.1f} times as many "
                f"images: {math.ceil(rows * factor):,} reserved ones."
            )
    return message + " More images are unlikely to help: the surest answers are wrong too often."
